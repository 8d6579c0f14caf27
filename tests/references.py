"""Judges a compiled function by float64: it may be about as far from that as eager mode is."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import firesteel
from firesteel.runtime.interpreter import interpret
from tests.lowered import plain_graphs, scheduled

# Two honest roundings differ by about this factor, on a few hundred numbers.
SLACK = 3


def observed(function, inputs, widened=False):
    """The results, and the gradients for seeded upstream ones."""

    def copy(x):
        if widened and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        return x.detach().requires_grad_(x.requires_grad)

    inputs = tree_map_only(torch.Tensor, copy, inputs)
    results = tree_leaves(function(*inputs))
    leaves = [x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.requires_grad]
    ends, generator = [y for y in results if y.requires_grad], torch.Generator().manual_seed(1)
    # Eighths, so that every type holds them.
    upstream = [(torch.randn(y.shape, generator=generator) * 8).round().div(8).to(y) for y in ends]
    gradients = torch.autograd.grad(ends, leaves, upstream) if ends else ()
    return [each.detach() for each in (*results, *gradients)]


def assert_as_close_as_eager(found, eager, exact):
    for got, usual, truth in zip(found, eager, exact, strict=True):
        assert (got.dtype, got.shape) == (usual.dtype, usual.shape)
        is_finite = usual.isfinite()
        torch.testing.assert_close(got[~is_finite], usual[~is_finite], equal_nan=True)
        ours, eagers = ((each.double() - truth)[is_finite].norm() for each in (got, usual))
        rounding = torch.finfo(got.dtype).eps / 2 * truth[is_finite].norm()
        assert ours <= SLACK * max(eagers, rounding), f"{ours:.2e} against eager's {eagers:.2e}"


def check_by_float64(function, *inputs, then=(), library=(), dynamic=False):
    """`library` names the ops that may be library calls. Returns the report."""
    firesteel.reset()
    compiled = firesteel.compile(function, strict=True, fullgraph=True, dynamic=dynamic)
    for arguments in (inputs, *then):
        eager, exact = observed(function, arguments), observed(function, arguments, widened=True)
        assert_as_close_as_eager(observed(compiled, arguments), eager, exact)
    report = firesteel.report().to_dict()
    called = {op.removeprefix("aten.").partition(".")[0] for op in report["library_calls"]}
    assert called <= set(library), f"{called - set(library)} were not generated"
    return report


def interpreted(function, *inputs, device, **tolerance):
    """Each graph's program for a device, once the interpreter has agreed with ATen on it."""
    programs = []
    for graph, arguments, results in plain_graphs(function, *inputs, device=device):
        programs.append(scheduled(graph, device))
        found = zip(interpret(programs[-1], arguments), results, strict=True)
        for got, expected in ((a, b) for a, b in found if torch.is_tensor(b)):
            torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)
    return programs
