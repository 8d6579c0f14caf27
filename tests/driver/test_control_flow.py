import pytest
import torch
from torch._higher_order_ops import while_loop

import firesteel
from tests.eager import assert_same


def branching(x, y):
    return torch.cond(x.sum() > 0, lambda x: (x * y).sin().t(), lambda x: (x + y).cos().t(), (x,))


def looping(x, y):
    def body(count, x):
        return count + 1, torch.cond(count % 2 == 0, torch.sin, lambda x: (x * y).cos(), (x,))

    return while_loop(lambda count, x: count < y[0].abs() * 3, body, (x.new_zeros(()), x))[1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [branching, looping])
def test_the_bodies_are_compiled(function, dynamic, randn):
    cases = [
        (randn(n, 8) + shift, randn(8) * (shift > 0)) for n, shift in [(5, 9), (5, -9), (7, 1)]
    ]
    expected = [function(*inputs) for inputs in cases]
    firesteel.reset()
    compiled = firesteel.compile(function, strict=True, fullgraph=True, dynamic=dynamic)
    compiled(*cases[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = [compiled(*inputs) for inputs in cases[:2]]
    assert_same([*found, compiled(*cases[2])], expected)
    assert not {"aten::sin", "aten::cos"} & {event.name for event in profile.events()}


def test_gradients_go_through_a_branch(randn):
    x, y = randn(5, 8, grad=True), randn(8, grad=True)
    results = [f(x, y) for f in (firesteel.compile(branching, strict=True), branching)]
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), (x, y)) for each in results)
    )
