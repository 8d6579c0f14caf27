"""What a `__torch_function__` does, it does once."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.marks import since
from tests.programs import compare, leaf, matches_eager, until

PRODUCTS = (torch.mm, torch.ops.aten.mm.default)


class Quartering(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result / 4 if function in PRODUCTS else result


class Quartered(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result / 4 if function is torch.mm else result


def project(x, weight):
    return torch.mm(x, weight).tanh()


@matches_eager
def test_mode_around_some_calls_and_their_backward(compile):
    compiled, inputs = compile(project), (leaf(3, 4), leaf(4, 2))
    with Quartering():
        inside = compiled(*inputs)
        gradients = torch.autograd.grad(inside.sum(), inputs)
        afterwards = project(*inputs)
    return inside, gradients, afterwards, compiled(*inputs)


@matches_eager
def test_mode_that_spans_a_graph_break(compile):
    def twice(x, weight):
        with Quartering():
            x = project(x, weight)
            torch._dynamo.graph_break()
            return project(x, weight)

    return compile(twice)(torch.randn(3, 4), torch.randn(4, 4))


@matches_eager(rules=["overlapping_inputs"])
def test_mode_around_ops_that_run_eagerly(compile):
    def update(whole, part):
        whole += 1
        return torch.mm(part, part).tanh()

    compiled, whole = compile(update), torch.randn(4, 2)
    part = whole[:2]
    with Quartering():
        return compiled(whole, part)


@since(2, 8, lacking="a way to trace any subclass")
@pytest.mark.parametrize("trains", [False, True])
def test_subclass_in_forward_and_backward(trains):
    def program(compile):
        compiled, weight = compile(project), torch.randn(4, 2, requires_grad=trains)
        results = [compiled(torch.randn(3, 4).as_subclass(Quartered), weight) for _ in range(2)]
        gradients = [torch.autograd.grad(y.sum(), weight)[0] for y in results if trains]
        return [each.as_subclass(torch.Tensor) for each in results + gradients]

    compare(program, needs=until((2, 14), "leave_first_call_unwatched") * trains)
