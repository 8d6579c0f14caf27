"""Runs a function in eager mode and compiled, and compares all that a user could see."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import firesteel


def copies(inputs):
    """Deep copies keep strides, offsets and shared storage."""
    return copy.deepcopy(inputs)


def assert_same(actual, expected, exact=False, **tolerance):
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not torch.is_tensor(want):
            assert got == want
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        dims = [dim for dim, size in enumerate(want.shape) if size > 1 and want.numel()]
        assert [got.stride(d) for d in dims] == [want.stride(d) for d in dims]
        if want.is_floating_point() and want.element_size() == 1:
            got, want, exact = got.float(), want.float(), True
        if exact:
            tolerance = {"rtol": 0, "atol": 0}
        torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
        if exact and want.is_floating_point():
            assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())


def _observe(function, inputs):
    inputs = copies(inputs)
    torch.manual_seed(0)
    outputs = function(*inputs)
    leaves = [x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.requires_grad]
    ends = [y for y in tree_leaves(outputs) if torch.is_tensor(y) and y.requires_grad]
    gradients = []
    if leaves and ends:
        upstream = [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in ends]
        found = torch.autograd.grad(ends, leaves, upstream, allow_unused=True)
        gradients = tree_map_only(torch.Tensor, torch.Tensor.contiguous, found)
    return outputs, inputs, gradients


def check(
    function, *inputs, then=(), library=(), dynamic=False, exact=False, kernels=True, **tolerance
):
    """Compare results, mutated inputs and gradients, for `inputs` and each tuple in `then`.

    `library` names the ATen ops that may be library calls; None allows any. `kernels=False`
    expects that none is generated. Returns the report.
    """
    firesteel.reset()
    compiled = firesteel.compile(function, strict=True, fullgraph=True, dynamic=dynamic)
    for arguments in (inputs, *then):
        expected = _observe(function, arguments)
        assert_same(_observe(compiled, arguments), expected, exact, **tolerance)
    report = firesteel.report().to_dict()
    assert report["graphs"] and not report["fallbacks"]
    assert bool(report["kernels"]) == kernels
    if library is not None:
        called = {op.split(".")[1] for op in report["library_calls"]}
        assert called <= set(library), f"{called - set(library)} were not generated"
    return report


def special_values(dtype, device):
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny / 4, limits.tiny, 1e-3, 0.5, 1.0, 1.5, 2.5, 7.0, 100.0, limits.max]
    values = [sign * size for size in [*sizes, float("inf")] for sign in (1, -1)]
    return torch.tensor([*values, float("nan")], dtype=dtype, device=device)
