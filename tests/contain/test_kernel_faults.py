"""A fault planted in each stage of our own compiler costs only the kernels that it lies in."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel.ir.origin import CompilerError
from tests import planting
from tests.marks import one_in
from tests.programs import compare, leaf, stages


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)))


class TinyUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = Block(4, 4), Block(4, 4), Block(8, 4)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.avg_pool2d(skip, 2)).tanh()
        return self.up(torch.cat([F.interpolate(low, scale_factor=2.0), skip], 1))


def train(compile):
    model = TinyUNet()
    compiled, optimizer = compile(model), torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(F.mse_loss(compiled(torch.randn(2, 4, 8, 8)), torch.randn(2, 4, 8, 8)))
        losses[-1].backward()
        optimizer.step()
    return losses, model.state_dict()


@functools.cache
def kernels_without_a_fault():
    return compare(train)[0]["kernels"]


@pytest.mark.parametrize("stage", one_in(3, planting.BY_STAGE))
def test_training_goes_on_past_faults_in_forward_and_backward(monkeypatch, stage):
    planting.BY_STAGE[stage](monkeypatch, ["tanh", "tanh_backward"])
    report, warned = compare(train, faults=[stage, stage], verify=stage == "verify")
    monkeypatch.undo()
    assert stages(report) == [stage, stage] and len(warned) == 2
    forward, backward = report["fallbacks"]
    assert "aten.tanh.default" in forward["op"] and "aten.tanh_backward" in backward["op"]
    assert forward["file"] == backward["file"] == __file__
    assert report["graphs"] == 2
    assert report["kernels"] >= 0.8 * kernels_without_a_fault()


@pytest.mark.parametrize("stage", planting.BY_STAGE)
def test_strict_raises(monkeypatch, stage):
    planting.BY_STAGE[stage](monkeypatch, ["tanh"])
    compiled = firesteel.compile(lambda x, f: f(x), strict=True, verify=stage == "verify")
    assert compiled(torch.zeros(8), torch.cos).sum() == 8
    with pytest.raises(CompilerError) as caught:
        compiled(torch.randn(8), torch.tanh)
    assert caught.value.stage == stage


def test_op_that_fails_in_every_layer_gives_one_warning(monkeypatch):
    def deep(x):
        for _ in range(40):
            x = x.tanh() + 1
        return x

    planting.in_lowering(monkeypatch, ["tanh"])
    report, [warning] = compare(lambda compile: compile(deep)(torch.randn(8)), faults=["lowering"])
    assert report["library_calls"] == {"aten.tanh.default": 40} and report["kernels"] == 40
    assert f"{__file__}:{deep.__code__.co_firstlineno + 2}" in warning


def test_writes_and_draws_before_a_failed_launch_happen_once(monkeypatch):
    def program(compile):
        def step(total, weight):
            total += torch.rand(4, 4)
            return (total @ weight).tanh()

        total = torch.zeros(4, 4)
        return compile(step)(total, torch.eye(4)), total, torch.rand(1)

    planting.in_launching(monkeypatch, ["tanh"])
    report, _ = compare(program, faults=["launching"])
    assert stages(report) == ["launching"]


@pytest.mark.parametrize("op", ["tanh", "tanh_backward"])
def test_launch_that_fails_only_on_a_later_call(monkeypatch, op):
    def failing_later(launch):
        launches = iter([launch, launch])
        return lambda *arguments: next(launches, planting.fail)(*arguments)

    def program(compile):
        weight, compiled = leaf(4, 4), compile(lambda w: ((w @ w).tanh() @ w).sum())
        for _ in range(5):
            compiled(weight).backward()
        return weight.grad

    planting.change_loading(monkeypatch, [op], failing_later)
    report, _ = compare(program, faults=["launching"])
    assert stages(report) == ["launching"]


@pytest.mark.no_kernels("nothing compiles")
def test_graph_runs_in_aten_when_nothing_compiles(monkeypatch):
    monkeypatch.setattr("firesteel.contain.op.read_graph", planting.fail)
    report, warned = compare(train, faults=["lowering"], kernels=False)
    assert report["kernels"] == 0 and report["graphs"] == 2
    assert "now runs in ATen" in warned[0]


@pytest.mark.no_kernels("the warning is raised first")
def test_warning_can_be_made_an_error(monkeypatch, recwarn):
    planting.in_lowering(monkeypatch, ["tanh"])
    warnings.filterwarnings("error", message="Firesteel")
    with pytest.raises(UserWarning, match="lowering failed"):
        firesteel.compile(lambda x: x.tanh())(torch.ones(2))


def test_fault_that_does_not_come_again_blames_no_op(monkeypatch):
    failures = []

    def failing_once(launch):
        return lambda *arguments: (failures.pop() if failures else launch)(*arguments)

    def program(compile):
        failures[:] = [planting.fail]
        return compile(lambda x: x.tanh().logcumsumexp(0).cos())(torch.randn(4))

    planting.change_loading(monkeypatch, ["tanh"], failing_once)
    report, [warning] = compare(program, faults=["launching"])
    assert report["fallbacks"][0]["op"] is None and report["kernels"] == 2
    assert "compiled anew" in warning
