"""A compiled method can stand where the bound one stood."""

import pytest
import torch

from firesteel.api.backend import Backend
from firesteel.settings import Settings
from tests.programs import TORCH_ALONE, compare, leaf, matches_eager


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_drives_a_compiled_step(scheduler_first):
    def program(compile):
        weight = leaf(6)
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        if not scheduler_first:
            optimizer.step = compile(optimizer.step)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        if scheduler_first:
            optimizer.step = compile(optimizer.step)
        for _ in range(3):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
            scheduler.step()
        return weight.detach()

    compare(program, needs=[] if scheduler_first else [TORCH_ALONE])  # for "keep_parts"


class Stages:
    def sharpen(self, picture):
        return picture * picture.abs()


@matches_eager
def test_compiled_code_calls_a_compiled_method(compile):
    stage = compile(Stages().sharpen)
    pipeline = compile(lambda x: stage(x) + 1)
    return pipeline(torch.randn(5)), type(stage.__self__)


@pytest.mark.no_kernels("the modules are never called")
def test_torchs_wrapper_is_as_true_as_its_module():
    """By "truth_of_original", which cannot be switched off."""
    wrapper = torch.compile(torch.nn.ReLU(), backend=Backend("firesteel", Settings()))
    assert (wrapper or None) is wrapper
