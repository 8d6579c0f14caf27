"""A second start must skip tracing where it may, and never where it may not."""

import contextlib
import functools
import os
import subprocess
import sys
from dataclasses import replace

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.api.process import JOURNAL
from firesteel.cache import aot_wrappers, surroundings
from firesteel.capture.reader import read_graph
from firesteel.contain.faults import FallbackWarning
from firesteel.driver.pipeline import Pipeline
from firesteel.runtime.launcher import Printer
from firesteel.schedule import heuristics
from firesteel.targets.cpu.target import CpuTarget
from tests import planting


class Start:
    """One start of a program: Dynamo has forgotten everything, and only the disk remembers."""

    def __init__(self, function, strict=True, **arguments):
        firesteel.reset()
        self.function, self.compiled = (
            function,
            firesteel.compile(function, strict=strict, **arguments),
        )
        self._before = counters["aot_autograd"]["total"], counters["stats"]["unique_graphs"]
        self.captures = self.traces = None

    def check(self, *inputs):
        """Results, gradients and mutations must be eager's."""
        assert_close(observe(self.compiled, inputs), observe(self.function, inputs))
        return self.counted()

    def counted(self):
        self.traces = counters["aot_autograd"]["total"] - self._before[0]
        self.captures = counters["stats"]["unique_graphs"] - self._before[1]
        return self


def observe(function, inputs):
    torch.manual_seed(0)
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    result = function(*copies)
    if result.requires_grad:
        result.square().sum().backward()
    return result, result.stride(), copies, [x.grad for x in copies]


@pytest.fixture
def start(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    return Start


def layer(x, weight):
    return F.gelu(F.layer_norm(x @ weight, (4,))).softmax(-1)


def writes_and_aliases(x, weight):
    x.mul_(2)
    return x[1:].t()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


PROGRAMS = {
    "layer": layer,
    "mutation and alias": writes_and_aliases,
    "constant": lambda x, weight: x * torch.tensor([1.0, 2.0, 3.0, 4.0]) + weight[0],
    "dropout": lambda x, weight: F.dropout(x @ weight, 0.5),
    "checkpoint": lambda x, weight: checkpoint(layer, x, weight, use_reentrant=False),
    "autograd function": lambda x, weight: Doubling.apply(x @ weight),
    "einops": lambda x, weight: einops.rearrange(x @ weight, "a (b c) -> b a c", b=2) * 2,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_second_start_traces_nothing(start, name):
    inputs = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    assert start(PROGRAMS[name]).check(*inputs).traces == 1
    warm = start(PROGRAMS[name]).check(*inputs)
    assert (warm.captures, warm.traces) == (0, 0)


SUBGRAPHS = {  # Each with its meaning, since eager mode would trace these ops too.
    "flex_attention": (
        lambda f: lambda x: flex_attention(x, x, x, lambda score, *_: f(score)),
        lambda f, x: f(x @ x.mT / 4).softmax(-1) @ x,
    ),
    "cond": (
        lambda f: lambda x: torch.cond(x.sum() > 0, f, torch.exp, (x,)),
        lambda f, x: f(x),
    ),
}


@pytest.mark.parametrize("name", SUBGRAPHS)
def test_a_subgraph_hits_and_another_misses(start, name):
    (program, meaning), x, runs = SUBGRAPHS[name], torch.rand(1, 2, 20, 16), []
    for function in (torch.sin, torch.cos, torch.sin):
        run = start(program(function))
        assert_close(run.compiled(x), meaning(function, x))
        runs.append(run.counted())
    assert [(run.captures, run.traces) for run in runs] == [(1, 1), (1, 1), (0, 0)]


def test_numpy_code_hits_and_other_numpy_code_misses(start):
    def waves(function):
        return lambda x: x + torch.from_numpy(function(np.arange(4.0) * 2).reshape(2, 2).T)

    runs = [start(waves(f)).check(torch.randn(2, 2)) for f in (np.sin, np.cos, np.sin)]
    torch_names_them = hasattr(torch._dynamo.utils, "numpy_wrapper_cache_key")
    assert [run.traces for run in runs] == [1, 1, 0 if torch_names_them else 1]


def test_a_cached_graph_is_reported_with_its_new_lines(start):
    def defined_at(file, line):
        scope = {"__name__": "model"}
        exec(compile("\n" * (line - 1) + "def f(x): return x.sin()", file, "exec"), scope)
        return scope["f"]

    start(defined_at("old.py", 3)).check(torch.randn(4))
    assert start(defined_at("new.py", 9)).check(torch.randn(4)).traces == 0
    (record,) = JOURNAL.snapshot().graphs
    (kernel,) = record.kernels
    assert {(origin.file, origin.line) for origin in kernel.origins} == {("new.py", 9)}
    assert record.cache_hits == 1


def test_a_cached_backward_can_be_retained(start):
    inputs = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    start(layer).check(*inputs)
    warm = start(layer)
    loss = warm.compiled(*inputs).square().sum()
    gradients = [torch.autograd.grad(loss, inputs[1], retain_graph=True) for _ in range(2)]
    assert warm.counted().traces == 0
    assert_close(gradients, [torch.autograd.grad(layer(*inputs).square().sum(), inputs[1])] * 2)


def test_a_cached_optimiser_updates_the_state_of_its_own_start(start):
    def train(compile_step, seed):
        torch.manual_seed(seed)
        weights = [torch.nn.Parameter(torch.randn(3)) for _ in range(2)]
        optimiser = torch.optim.AdamW(weights, foreach=True)
        step = compile_step(optimiser.step)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn(3)
            step()
        return weights, [optimiser.state[weight]["exp_avg"] for weight in weights]

    def compile_step(step):
        starts.append(start(step))
        return starts[-1].compiled

    starts = []
    for seed in (1, 2):
        assert_close(train(compile_step, seed), train(lambda step: step, seed))
        starts[-1].counted()
    assert [run.traces for run in starts] == [1, 0]


def test_a_symbolic_graph_serves_other_sizes(start):
    def narrowing(x):
        return x[:6].sin()

    cold = start(narrowing, dynamic=True).check(torch.randn(9, requires_grad=True))
    warm = start(narrowing, dynamic=True).check(torch.randn(12, requires_grad=True))
    assert (cold.traces, warm.traces) == (1, 0)
    warm.check(torch.randn(4, requires_grad=True))


def test_a_guard_that_only_autograd_adds_is_restored(start, monkeypatch):
    def read_and_assume(module, *more):
        (size,) = (node.meta["val"] for node in module.graph.nodes if node.name == "arg0_1")
        bool(size % 2 == 0)
        return read_graph(module, *more)

    def captures_and_traces(*sizes):
        monkeypatch.setattr("firesteel.cache.frames.slot._RUN", repr(sizes))  # another process
        run = start(lambda x: x + 1, dynamic=True)
        for size in sizes:
            run.check(torch.randn(size))
        return run.captures, run.traces

    monkeypatch.setattr("firesteel.contain.op.read_graph", read_and_assume)
    assert captures_and_traces(4) == (1, 1)
    assert captures_and_traces(6, 8) == (0, 0)
    assert captures_and_traces(6, 7) == (1, 1)
    assert captures_and_traces(9, 10) == (0, 0)


def test_what_dynamo_knew_about_sizes_is_in_the_key(start):
    def only_long(x):
        return x[:6] * 2 if x.size(0) > 6 else x

    start(only_long, dynamic=True).check(torch.randn(9))
    start(lambda x: x[:6] * 2, dynamic=True).check(torch.randn(9)).check(torch.randn(4))


def test_floats_that_must_be_constants_are_not_found_out_again(start):
    norm = torch.nn.LayerNorm(4, elementwise_affine=False)
    assert start(lambda x: norm(x), dynamic=True).check(torch.randn(3, 4)).traces >= 1
    assert start(lambda x: norm(x), dynamic=True).check(torch.randn(5, 4)).traces == 0
    norm.eps = 0.5
    start(lambda x: norm(x), dynamic=True).check(torch.randn(5, 4))


def test_another_constant_type_layout_or_need_of_gradients_misses(start):
    x = torch.randn(4, 4)
    cases = [
        (0.0, x),
        (-0.0, x),
        (0, x),
        (0, x.t()),
        (0, x.double()),
        (0, x.clone().requires_grad_()),
    ]
    for number, tensor in cases:
        assert start(lambda x, number=number: x * number).check(tensor).traces == 1


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_global_setting_that_changes_results_misses(start):
    def function(x):
        return x @ x + torch.ones(4)

    settings = [
        contextlib.nullcontext(),
        torch.autocast("cpu", torch.bfloat16),
        torch.autocast("cpu", torch.float16),
        default_dtype(torch.float64),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch._functorch.config.patch(activation_memory_budget=0.5),
    ]
    for setting in settings:
        with setting:
            assert start(function).check(torch.eye(4)).traces == 1


def test_other_options_or_source_of_ours_miss(start, monkeypatch):
    x = torch.randn(4)
    start(lambda x: x + 1).check(x)
    for other in ({"mode": "max-autotune"}, {"verify": True}):
        assert start(lambda x: x + 1, **other).check(x).traces == 1
    monkeypatch.setattr(surroundings, "_OUR_SOURCE", "patched")
    assert start(lambda x: x + 1).check(x).traces == 1


@pytest.mark.parametrize("change", [{"lanes": 2}, {"threads": 99}, {"tuning": heuristics.CUDA}])
def test_another_device_misses(start, monkeypatch, change):
    x, other = torch.randn(4), replace(CpuTarget.describe("cpu"), **change)
    start(lambda x: x + 1).check(x)
    monkeypatch.setattr(CpuTarget, "describe", staticmethod(lambda name: other))
    assert [start(lambda x: x + 1).check(x).traces for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_warm_start_loads_the_very_artifacts_that_a_cold_one_compiled(
    start, monkeypatch, dynamic
):
    loaded, load = [], Pipeline.start_loading
    monkeypatch.setattr(Pipeline, load.__name__, lambda self, a: loaded.append(a) or load(self, a))
    inputs = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    assert [start(layer, dynamic=dynamic).check(*inputs).traces > 0 for _ in range(2)] == [
        True,
        False,
    ]
    assert [artifact.role for artifact in loaded] == ["forward", "backward"] * 2
    # A buffer equals only itself, so host programs are compared as they are printed.
    printed = [replace(a, plan=replace(a.plan, host=Printer(a.plan.host).source)) for a in loaded]
    assert printed[:2] == printed[2:] and loaded[0] is not loaded[2]


def test_code_that_the_graph_only_names_may_change(start, monkeypatch):
    @torch.compiler.allow_in_graph
    def opaque(x):
        return x * factor

    @functools.wraps(F.silu)
    def replacement(x):
        return x * factor

    monkeypatch.setattr(F, "silu", torch.compiler.allow_in_graph(replacement))
    with torch.library._scoped_library("warm_start", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * factor, "CompositeImplicitAutograd")
        for function in (opaque, F.silu, torch.ops.warm_start.scale):
            for factor in (2, 3):  # noqa: B007
                assert start(lambda x, f=function: f(x)).check(torch.randn(4)).traces == 1


def test_an_edited_autograd_function_misses(start, monkeypatch):
    x = torch.randn(4, requires_grad=True)
    start(lambda x: Doubling.apply(x)).check(x)
    monkeypatch.setattr(Doubling, "backward", staticmethod(lambda ctx, gradient: gradient * 3))
    assert start(lambda x: Doubling.apply(x)).check(x).traces == 1


def test_inputs_that_share_memory_do_not_take_the_entry_of_those_that_do_not(start):
    def function(a, b):
        a.add_(1)
        return b * 2

    start(function).compiled(torch.zeros(4)[:], torch.zeros(4)[:])
    for _ in range(2):
        base = torch.zeros(4)
        assert start(function).compiled(base[:], base[:]).tolist() == [2] * 4


def test_a_graph_that_needed_a_second_attempt_is_not_kept(start, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning, match="lowering failed"):
        planting.in_lowering(patch, ["sin"])
        start(lambda x: x.sin() + 1, strict=False).check(torch.randn(4))
    assert start(lambda x: x.sin() + 1).check(torch.randn(4)).traces == 1


def test_flipped_bytes_in_any_file_cost_only_time(start, tmp_path):
    x = torch.randn(4)
    start(lambda x: x.sin()).check(x)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0xFF
        path.write_bytes(data)
        start(lambda x: x.sin()).check(x)
    assert start(lambda x: x.sin()).check(x).traces == 0


def test_a_torch_with_an_unknown_record_traces_as_usual(start, monkeypatch):
    monkeypatch.setattr(aot_wrappers, "_UNUSED_FIELDS", ())
    x = torch.randn(4, requires_grad=True)
    assert [start(lambda x: x.sin(), strict=False).check(x).traces for _ in range(2)] == [1, 1]
    with pytest.warns(UserWarning, match="Firesteel could not (load|look up) a graph"):
        assert start(lambda x: x.sin()).check(x).traces == 1
    assert firesteel.report().to_dict()["graphs"] == 2


def test_a_torch_that_has_moved_a_private_module_traces_as_usual(start, monkeypatch):
    monkeypatch.delitem(sys.modules, "firesteel.cache.entries", raising=False)
    monkeypatch.setitem(sys.modules, "torch._functorch._aot_autograd.frontend_utils", None)
    x = torch.randn(4, requires_grad=True)
    assert [start(lambda x: x.sin(), strict=False).check(x).traces for _ in range(2)] == [1, 1]
    with pytest.warns(UserWarning, match="Firesteel could not (load|look up) a graph"):
        assert start(lambda x: x.sin()).check(x).traces == 1
    assert firesteel.report().to_dict()["graphs"] == 2


def test_another_process_hits_and_inductors_folder_stays_empty(tmp_path):
    program = f"""
import runpy, torch
tests = runpy.run_path({__file__!r})
run = tests["Start"](tests["layer"], dynamic=True)
print(run.check(torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)).traces > 0)
"""
    folders = {"FIRESTEEL_CACHE_DIR": "ours", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    environment = {**os.environ, **{name: str(tmp_path / last) for name, last in folders.items()}}
    traced = [
        subprocess.check_output(
            [sys.executable, "-c", program], env={**environment, "PYTHONHASHSEED": seed}, text=True
        ).strip()
        for seed in ("1", "2")
    ]
    assert traced == ["True", "False"]
    assert not [path for path in (tmp_path / "inductor").rglob("*") if path.is_file()]
