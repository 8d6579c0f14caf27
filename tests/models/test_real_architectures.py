import copy

import pytest
import torch

import firesteel
from firesteel.compat.releases import RELEASE
from tests.models import zoo

# What ATen would show in a profile if we left it arithmetic.
ARITHMETIC = (
    "add sub mul div neg exp pow rsqrt tanh relu silu gelu sum mean where softmax norm loss"
)


def step(model, loss_of):
    torch.manual_seed(1)
    model.zero_grad()
    loss = loss_of(model)
    loss.backward()
    return loss, [p.grad for p in model.parameters()], list(model.buffers())


def called_directly(profile):
    """The ATen ops of a profile, without those that other ops call."""
    ops = [event for event in profile.events() if event.name.startswith("aten::")]
    direct = [op for op in ops if not (op.cpu_parent and op.cpu_parent.name.startswith("aten::"))]
    return {op.name.removeprefix("aten::") for op in direct}


@pytest.mark.parametrize("make", [zoo.bert, zoo.llama, zoo.resnet, zoo.unet])
def test_a_training_step_matches_eager_with_no_arithmetic_left_to_aten(make, device):
    torch.manual_seed(0)
    model, loss_of = make(device)
    model.to(device)
    twin = copy.deepcopy(model)
    whole = firesteel.compile(lambda: loss_of(twin), strict=True)
    expected = step(model, loss_of)
    torch.testing.assert_close(step(twin, lambda _: whole()), expected, rtol=1e-4, atol=1e-5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(twin, lambda _: whole())
    words = {word for op in called_directly(profile) for word in op.split("_")}
    is_in_pieces = RELEASE < (2, 7) and make in (zoo.bert, zoo.llama)  # Its Dynamo breaks them up.
    assert is_in_pieces or not words & set(ARITHMETIC.split())
    assert not firesteel.report().to_dict()["fallbacks"]
