"""A graph from the cache was traced through the code that torch has now."""

import contextlib
import functools
import os
import subprocess
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.cache.test_warm_start import start  # noqa: F401
from tests.programs import compare

aten = torch.ops.aten
ATTEND, SOFTMAX = F.scaled_dot_product_attention, torch.Tensor.softmax
SCALE = 2.0
SETTINGS = {"scale": 2.0}


@pytest.fixture
def run(start, randn):  # noqa: F811
    """Starts a program, compares it with eager, and says whether it was traced."""
    x = randn(5, 2, 8)
    return lambda function: bool(start(function).check(x).traces)


@pytest.fixture
def attend(device):
    """It calls the attention function from inside one of torch's, where Dynamo does not look."""
    layer = torch.nn.MultiheadAttention(8, 2, device=device).requires_grad_(False)
    return lambda x: layer(x, x, x, need_weights=False)[0].sin()


@contextlib.contextmanager
def overriding(name, kernel, key):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch says that a kernel is replaced
            library.impl(name, kernel, key, allow_override=True)
        yield


def softmax(x):
    return F.softmax(x, -1) * 2


def in_closure(scale):
    return lambda *args: ATTEND(*args, scale=scale)


def in_default(scale):
    return lambda *args, scale=scale: ATTEND(*args, scale=scale)


def in_constant(scale):
    return eval(f"lambda *args: ATTEND(*args, scale={scale})")


def in_global(scale):
    def attention(*args):
        return ATTEND(*args, scale=SCALE)

    return types.FunctionType(attention.__code__, {**globals(), "SCALE": scale})


def in_helper(scale):
    helper = in_closure(scale)
    return functools.wraps(ATTEND)(lambda *args: helper(*args))


def in_partial(scale):
    return functools.partial(ATTEND, scale=scale)


@pytest.mark.parametrize(
    "patch", [in_closure, in_default, in_constant, in_global, in_helper, in_partial]
)
def test_a_patch_hits_only_its_own_graph(run, attend, patch):
    def traces(scale):
        with mock.patch.object(F, "scaled_dot_product_attention", patch(scale)):
            return run(attend)

    assert [traces(4.0), run(attend), traces(0.1)] == [True, True, True]
    assert [traces(4.0), run(attend)] == [False, False]


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x, dim):
        return SOFTMAX(x * self.scale, dim)


def test_what_a_patch_reads_may_change_under_it(run, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "softmax", lambda x, d: SOFTMAX(x * SETTINGS["scale"], d))
    assert [run(softmax), run(softmax)] == [True, False]
    monkeypatch.setitem(SETTINGS, "scale", 3.0)
    assert run(softmax)


@pytest.mark.parametrize(
    "patch",
    [
        lambda x, dim: SOFTMAX(x * len(os.environ["FIRESTEEL_CACHE_DIR"]), dim),
        lambda x, dim: SOFTMAX(x * __import__("math").e, dim),
        lambda x, dim, scaled=Scaled(2.0): scaled(x, dim),  # noqa: B008
        lambda x, dim, scale=torch.tensor(2.0): SOFTMAX(x * scale.ndim, dim),  # noqa: B008
    ],
)
def test_a_patch_that_cannot_be_spelt_is_never_cached(run, monkeypatch, patch):
    monkeypatch.setattr(torch.Tensor, "softmax", patch)
    assert [run(softmax), run(softmax)] == [True, True]


@pytest.mark.parametrize("other", [torch.tanh, F.silu, torch.nn.Softsign(), aten.sin.default])
def test_a_function_replaced_by_another_of_torchs(run, monkeypatch, other):
    def rectify(x):
        return F.relu(x) + 1

    assert run(rectify)
    monkeypatch.setattr(torch, "relu", other)
    assert run(rectify)


def test_changed_defaults_and_code_of_torchs_own_function(run, monkeypatch):
    def leak(x):
        return F.leaky_relu(x) + 1

    assert run(leak)
    monkeypatch.setattr(F.leaky_relu, "__defaults__", (0.5, False))
    assert run(leak)
    monkeypatch.setattr(F.leaky_relu, "__code__", (lambda x, slope, _: x * slope).__code__)
    assert run(leak)


def test_a_patch_that_the_graph_cannot_reach_is_harmless(run, monkeypatch):
    assert run(softmax)
    for owner, name in [(torch, "load"), (F, ATTEND.__name__), (torch.Tensor, "__repr__")]:
        monkeypatch.setattr(owner, name, Scaled(2.0))
    assert not run(softmax)


def test_a_registered_decomposition_is_part_of_the_key(run, monkeypatch):
    def swish(x):
        return F.hardswish(x) + 1

    assert run(swish)
    op, key = aten.hardswish.default, torch._C.DispatchKey.CompositeImplicitAutograd
    with mock.patch.dict(op.py_kernels), mock.patch.dict(op._dispatch_cache):
        op.py_impl(key)(lambda x: x * F.relu6(x + 3) / 6)
        assert [run(swish), run(swish)] == [True, False]
    monkeypatch.setitem(torch._decomp.decomposition_table, op, lambda x: x * F.relu6(x + 3) / 6)
    assert run(swish)


@pytest.mark.parametrize(
    ("name", "key", "kernel"),
    [
        ("selu", "CompositeImplicitAutograd", lambda x: x.sin()),
        ("selu", "Autograd", lambda x: x.cos()),
        ("elu", "Meta", lambda x, *_: torch.empty_like(x)),
    ],
)
def test_a_graph_is_traced_anew_while_a_kernel_is_overridden(run, name, key, kernel):
    def activate(x):
        return torch.selu(x) + 1

    assert run(activate)
    with overriding(name, kernel, key):
        assert [run(activate), run(activate)] == [True, True]
    assert not run(activate)


@pytest.mark.parametrize(
    ("name", "function", "kernel"),
    [
        ("tanh", torch.tanh, lambda x: x.sin()),
        ("hardswish", F.hardswish, lambda x: x.sin()),
        ("_log_softmax", lambda x: torch._log_softmax(x, 1, False), lambda x, *_: x.sin()),
        ("selu", torch.selu, lambda x: x.sin()),
        ("tanh_", lambda x: (x * 2).tanh_(), lambda x: x.sin_()),
    ],
)
def test_a_devices_overridden_kernel_is_called(run, device, name, function, kernel):
    def activate(x):
        return function(x).cos() + 1

    assert run(activate)
    with overriding(name, kernel, device.upper()):
        assert [run(activate), run(activate)] == [True, True]
    assert not run(activate)


def test_an_op_that_tracing_would_take_apart_runs_its_own_kernel_in_eager_mode():
    with overriding("selu", lambda x: x.sin(), "CPU"):
        compare(
            lambda compile: compile(lambda x: torch.selu(x).cos() + 1)(torch.randn(4)),
            rules=["overridden_kernel"],
        )


PATCHING_PROGRAM = """
import sys, torch, firesteel
from torch._dynamo.utils import counters
from torch.nn import functional as F

def sharper(*args, attend=F.scaled_dot_product_attention):
    return attend(*args, scale=float(SCALE))

def attend(x):
    x = F.interpolate(x, scale_factor=2).sin()
    torch._dynamo.graph_break()
    return layer(x, x, x, need_weights=False)[0].cos()

layer, x = torch.nn.MultiheadAttention(8, 2).requires_grad_(False), torch.randn(5, 2, 4)
for SCALE in sys.argv[1:]:
    F.scaled_dot_product_attention = sharper
    firesteel.reset()
    torch.testing.assert_close(firesteel.compile(attend, strict=True)(x), attend(x))
    print(counters["aot_autograd"]["total"])
"""


@pytest.mark.slow
def test_another_process_hits_with_the_same_patch_and_misses_with_another(tmp_path):
    def traces_so_far(*scales):
        environment = {**os.environ, "FIRESTEEL_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", PATCHING_PROGRAM, *scales]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert traces_so_far("4") == ["2"]
    assert traces_so_far("4", "0.5") == ["0", "1"]
