"""`verify=True` passes honest rounding, mends what is wrong, and leaves no trace."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.capture import aot
from tests.programs import compare, leaf, stages


def test_no_trace_is_left_in_inputs_gradients_hooks_or_random_state():
    def program(compile):
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.5))
        calls, seen = torch.zeros(()), []
        model[0].weight.register_hook(lambda gradient: seen.append(1))

        def step(x):
            calls.add_(1)
            return model(x.mul_(2)).square().mean()

        x = torch.randn(8, 6)
        compile(step)(x).backward()
        return x, calls, seen, model.state_dict(), model[0].weight.grad, torch.rand(1)

    compare(program, verify=True)


def test_check_inside_a_checkpoint_does_not_upset_it():
    def program(compile):
        x = leaf(4, 4)
        checkpoint(compile(lambda x: (x @ x).sin()), x, use_reentrant=False).sum().backward()
        return x.grad

    compare(program, verify=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_honest_rounding_passes(dtype):
    def block(x, weight):
        hidden = F.layer_norm(F.gelu(x @ weight) + x, (48,))
        scores = (hidden @ hidden.T).softmax(-1)
        return scores @ hidden, (x - x.mean()).sum(), hidden.argmax(1)

    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 48).to(dtype).requires_grad_() for rows in (40, 48))
    firesteel.compile(block, verify=True, strict=True)(x, weight)[0].sum().backward()
    assert firesteel.report().to_dict()["kernels"] > 0


def test_wrong_decomposition_is_found_above_the_aten_graph(monkeypatch):
    table = {**aot.decompositions(), torch.ops.aten.erf.default: lambda x: x.tanh()}
    monkeypatch.setattr(aot, "decompositions", lambda: table)

    def program(compile):
        return compile(lambda x: (x * 2).erf() + 1)(torch.randn(9))

    report, [warning] = compare(program, faults=["verify"], verify=True)
    assert stages(report) == ["verify"] and report["fallbacks"][0]["op"] == "erf"
    assert "where eager has" in warning and report["kernels"] >= 2


def test_users_error_is_raised_as_usual():
    with pytest.raises(IndexError):
        firesteel.compile(lambda x, i: x[i] + 1, verify=True)(torch.ones(2), torch.tensor([5]))
    assert not firesteel.report().to_dict()["fallbacks"]


def test_compiled_optimizer_steps_once():
    def program(compile):
        weight = nn.Parameter(torch.randn(3))
        weight.grad = torch.randn(3)
        compile(torch.optim.SGD([weight], lr=0.1).step)()
        return weight

    compare(program, verify=True)


def test_float32_gradients_under_autocast_are_judged_as_16_bit_ones():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.1))
    with torch.autocast("cpu"):
        firesteel.compile(model, verify=True, strict=True)(torch.randn(4, 8, 10)).sum().backward()
    assert firesteel.report().to_dict()["kernels"] > 0
