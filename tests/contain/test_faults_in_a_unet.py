"""On the demo's UNet, a fault in one op costs under a tenth of the kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F

from examples.unet import UNet, random_inputs
from tests import planting
from tests.programs import assert_close, compare, eagerly, empty_cache, stages, start

pytestmark = pytest.mark.slow


def train(compile):
    model = UNet()
    compiled, optimizer = compile(model), torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        inputs = random_inputs(2, 32, 32)
        optimizer.zero_grad()
        losses.append(F.mse_loss(compiled(*inputs), torch.randn_like(inputs[0])))
        losses[-1].backward()
        optimizer.step()
    return losses


@functools.cache
def kernels_without_a_fault():
    return compare(train)[0]["kernels"]


@pytest.mark.parametrize("stage", planting.BY_STAGE)
def test_training_goes_on_with_most_of_its_kernels(monkeypatch, stage):
    planting.BY_STAGE[stage](monkeypatch, ["gelu", "silu_backward"])
    with empty_cache():
        losses, report, *_ = start(train, verify=stage == "verify")
    assert_close(losses, eagerly(train))
    monkeypatch.undo()
    assert set(stages(report)) == {stage} and len(report["fallbacks"]) >= 2
    print(f"{report['kernels']} of {kernels_without_a_fault()} kernels remain")
    assert report["kernels"] >= 0.9 * kernels_without_a_fault()
