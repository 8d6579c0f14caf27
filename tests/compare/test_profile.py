import pytest
import torch

import firesteel
from firesteel.api.process import JOURNAL
from firesteel.compare.profile import StepMeter
from firesteel.reporting.measured import Spent, Work


def layer(x, weight, bias):
    wide = bias.expand(64, 64)  # It is a view, so its line works in backward only.
    return (x @ weight * wide).sin()


@pytest.mark.parametrize("has_hook", [False, True])
def test_backward_counts_for_the_lines_that_it_differentiates(has_hook, randn):
    inputs = randn(64, 64), randn(64, 64, grad=True), randn(64, grad=True)
    compiled = firesteel.compile(layer, strict=True)
    for _ in range(4):  # By now a GPU replays it.
        compiled(*inputs).sum().backward()
    meter = StepMeter(inputs[0].device if inputs[0].is_cuda else None)
    with meter.tracer.inside_a_call():
        result = compiled(*inputs)
    if has_hook:  # as `compare` adds one itself
        result.register_hook(torch.clone)
    gradients = torch.autograd.grad(result.sum(), inputs[1:])
    spent = meter.stop(JOURNAL.snapshot()).spent
    expected = torch.autograd.grad(layer(*inputs).sum(), inputs[1:])
    torch.testing.assert_close(gradients, expected, rtol=1e-2, atol=1e-1)
    first = layer.__code__.co_firstlineno
    for line in (first + 1, first + 2):
        assert spent[Spent((__file__, line), Work.KERNEL)] > 0
