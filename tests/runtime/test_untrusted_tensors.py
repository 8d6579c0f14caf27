"""Whatever autograd, a hook, a custom op or the caller gives, a kernel gets what it assumes."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

import firesteel
from firesteel.contain.captured import kind_of
from firesteel.contain.faults import FallbackWarning
from firesteel.contain.fitting import first_misfit
from firesteel.ir.origin import CompilerError
from firesteel.targets.tensors import conform
from tests.programs import assert_close, compare

DISGUISES = {
    "negated view": lambda t: torch.complex(t, -t).conj().imag,
    "lazy negation": lambda t: torch._neg_view(-t),
    "zeros without memory": lambda t: torch._efficientzerotensor(t.shape, device=t.device),
    "transposed": lambda t: t.mT.contiguous().mT,
    "expanded": lambda t: t[:1].expand(t.shape),
}
CONVERSIONS = {"wider": torch.Tensor.double, "on the host": torch.Tensor.cpu}


def wave(x):
    return (x * 2).sin() * 3


@torch.library.custom_op("firesteel_tests::disguise", mutates_args=())
def disguise(x: torch.Tensor, how: str) -> torch.Tensor:
    return (DISGUISES | CONVERSIONS)[how](x + 1)


@torch.library.custom_op("firesteel_tests::shorten", mutates_args=())
def shorten(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


disguise.register_fake(lambda x, how: torch.empty_like(x))
shorten.register_fake(torch.empty_like)


@pytest.mark.parametrize("how", DISGUISES)
def test_gradient_in_disguise_at_a_later_call(how, device):
    def program(compile):
        x, compiled = torch.randn(4, 5, device=device, requires_grad=True), compile(wave)
        plain = torch.randn(4, 5, device=device)
        gradients = [*[plain] * 4, DISGUISES[how](plain), plain]
        return [torch.autograd.grad(compiled(x), x, each) for each in gradients]

    compare(program)


def test_the_zero_gradient_that_sgn_sends_back(device):
    def program(compile):
        x, w = (torch.randn(5, 5, device=device, requires_grad=True) for _ in range(2))
        return torch.autograd.grad(compile(lambda: wave(x @ w) @ w)().sgn().sum(), (x, w))

    compare(program)


@pytest.mark.parametrize("how", ["negated view", "lazy negation", "transposed", "wider"])
def test_saved_tensor_that_a_hook_gives_back_in_disguise(how, device):
    def program(compile):
        x = torch.randn(4, 5, device=device, requires_grad=True)
        with saved_tensors_hooks(torch.detach, (DISGUISES | CONVERSIONS)[how]):
            y = compile(wave)(x)
        return torch.autograd.grad(y.sum(), x)

    compare(program)


@pytest.mark.parametrize("how", DISGUISES | CONVERSIONS)
def test_custom_op_whose_result_is_not_as_its_fake_said(how, randn):
    x = randn(4, 5)
    compiled = firesteel.compile(lambda x: wave(disguise(x, how)), strict=True)
    assert_close(compiled(x), wave(disguise(x, how)).to(x))


def test_short_result_that_reaches_a_kernel_through_a_library_call(randn):
    compiled = firesteel.compile(lambda x: wave(torch.mm(shorten(x), x)), strict=True)
    with pytest.raises(CompilerError, match=r"shape \[1, 4\], but was traced as \[4, 4"):
        compiled(randn(4, 4))


class HalvingProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result.half() if op is torch.ops.aten.mm.default else result


@pytest.mark.parametrize("mode", ["autocast", "dispatch mode"])
def test_backward_under_a_mode_that_forward_did_not_have(mode, randn, device):
    def layer(x):
        return (x.tanh() @ w).sum(-1)

    x, w = randn(4, 8, grad=True), randn(8, 8)
    y = firesteel.compile(layer, strict=True)(x).sum()
    with torch.autocast(device) if mode == "autocast" else HalvingProducts():
        gradient = torch.autograd.grad(y, x)
    assert_close(
        gradient, torch.autograd.grad(layer(x).sum(), x), 1e-4 if mode == "autocast" else 2e-3
    )


@pytest.mark.parametrize("left", [0, 60])
def test_input_whose_storage_was_freed_is_refused(left, randn):
    compiled, x = firesteel.compile(wave), randn(2, 10)[1]
    compiled(x)
    x.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=f"storage was resized to {left} bytes"):
        compiled(x)
    assert not firesteel.report().to_dict()["fallbacks"]


@pytest.mark.parametrize("is_first", [True, False])
def test_input_that_is_freed_before_backward(is_first, randn):
    compiled, weight = firesteel.compile(wave), randn(4, 5, grad=True)
    for _ in range(not is_first):
        compiled(weight + 1).sum().backward()
    y = compiled(hidden := weight + 1)
    hidden.untyped_storage().resize_(0)
    refusal = pytest.raises(RuntimeError, match="restore the storage")
    with pytest.warns(FallbackWarning) if is_first else refusal:
        gradient = torch.autograd.grad(y.sum(), weight)
        assert_close(gradient, torch.autograd.grad(wave(weight + 1).sum(), weight))


def test_sparse_tensors_are_made_dense_and_others_are_left_alone(randn):
    x = randn(3, 4)
    traced = x.shape, x.stride(), x.dtype, x.device
    assert conform(x, *traced) is x
    assert torch.equal(conform(x.to_sparse(), *traced), x)


def test_input_that_dynamo_passes_in_another_type_is_noticed():
    traced = kind_of(torch.ones(()))
    assert first_misfit([traced], [torch.ones(())]) is None
    assert "float64" in first_misfit([traced], [torch.ones((), dtype=torch.float64)])
