"""A graph with a custom op is kept until the code that tracing runs for the op changes."""

import functools
import os
import types

import pytest
import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.library import custom_op, register_autocast, register_autograd, register_fake

from tests.cache.test_warm_start import start  # noqa: F401

ops = torch.ops.cached


@pytest.fixture
def traces(start, randn):  # noqa: F811
    """Starts a program once under each definition of its ops, and compares it with eager."""

    def run(definitions, function=lambda x: ops.op(x.sin()) + 1, grad=True):
        counts = []
        for define in definitions:
            with torch.library._scoped_library("cached", "FRAGMENT") as library:
                held = define(library) or ()
                try:
                    counts.append(start(function).check(randn(4, 4, grad=grad)).traces)
                finally:
                    for op in held:
                        OPDEFS.pop(op._qualname)._lib._destroy()
        return counts

    return run


def decorated(kernel=2.0, backward=2.0, saved=1.0, inner=1.0):
    def define(library):
        library.define("inner(Tensor x) -> Tensor")
        library.impl("inner", lambda x: x * inner, "CompositeImplicitAutograd")

        @custom_op("cached::op", mutates_args=())
        def op(x: Tensor) -> Tensor:
            return x * kernel * len(os.sep)

        def setup_context(ctx, inputs, output):
            ctx.factor = saved

        op.register_fake(lambda x: torch.empty_like(x))
        op.register_autograd(
            lambda ctx, grad: torch.ops.cached.inner(grad) * backward * ctx.factor,
            setup_context=setup_context,
        )
        return [op]

    return define


def test_the_real_kernel_may_change_but_no_part_of_the_gradient(traces):
    changes = [{}, {"kernel": 3.0}, {"backward": 3.0}, {"saved": 3.0}, {"inner": 3.0}, {}]
    assert traces([decorated(**change) for change in changes]) == [1, 0, 1, 1, 1, 0]


def defined(dtype=torch.float32, backward=2.0, tags=(), cast=None):
    def define(library):
        library.define("op(Tensor x, float factor=2.) -> Tensor", tags=tags)
        library.impl(
            "op", lambda x, factor=2.0: (x * factor).to(dtype), "CompositeExplicitAutograd"
        )
        register_fake("cached::op", lambda x, *_: x.new_empty(x.shape, dtype=dtype), lib=library)
        register_autograd("cached::op", lambda ctx, grad: grad * backward, lib=library)
        if cast:
            register_autocast("cached::op", "cpu", cast, lib=library)

    return define


def test_another_fake_backward_or_tag_misses(traces):
    changes = [{}, {}, {"dtype": torch.float64}, {"backward": 3.0}]
    changes.append({"tags": [torch.Tag.nondeterministic_seeded]})
    assert traces([defined(**change) for change in changes]) == [1, 0, 1, 1, 1]


def test_another_type_under_autocast_misses(traces):
    casts = [defined(cast=dtype) for dtype in (torch.bfloat16, torch.float16, torch.bfloat16)]
    with torch.autocast("cpu"):
        assert traces(casts, grad=False) == [1, 1, 0]


def scale(x, factor):
    return x * factor


def with_function(factor):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, grad):
            return grad * factor

    return Function.apply


def with_kernel(kernel, key="CompositeImplicitAutograd"):
    def define(library):
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", kernel, key)

    return define


@pytest.mark.parametrize(
    ("kernel", "key"),
    [
        (lambda factor: lambda x: x * factor, ""),
        (lambda factor: functools.partial(scale, factor=factor), "CompositeImplicitAutograd"),
        (lambda factor: lambda x, apply=with_function(factor): apply(x), "Autograd"),  # noqa: B008
    ],
)
def test_a_kernel_that_tracing_runs_is_in_the_key(traces, kernel, key):
    assert traces([with_kernel(kernel(factor), key) for factor in (2, 3, 2)]) == [1, 1, 0]


@pytest.mark.parametrize(
    "kernel", [torch.cos, lambda x: x * len(os.environ["FIRESTEEL_CACHE_DIR"])]
)
def test_a_kernel_that_cannot_be_spelt_is_never_cached(traces, kernel):
    assert traces([with_kernel(kernel)] * 2, grad=False) == [1, 1]


def test_an_autograd_function_as_the_kernel_misses_with_another_backward(traces):
    assert traces([with_kernel(with_function(factor), "Autograd") for factor in (2, 3)]) == [1, 1]


def test_a_kernel_for_the_python_dispatcher_is_in_the_key(traces):
    def with_py_impl(library):
        with_kernel(lambda x: x * 2)(library)
        ops.op.default.py_impl(torch._C.DispatchKey.CompositeImplicitAutograd)(lambda x: x + x)

    assert traces([with_kernel(lambda x: x * 2), with_py_impl, with_py_impl]) == [1, 1, 0]


def test_a_module_that_a_kernel_hands_on_is_in_the_key(traces):
    def read(module):
        return module.FACTOR

    def with_factor(factor):
        settings = types.ModuleType("settings")
        settings.FACTOR = factor
        return with_kernel(lambda x: x * read(settings))

    assert traces([with_factor(factor) for factor in (2, 3, 2)]) == [1, 1, 0]


def test_a_kernel_in_cpp_counts_with_the_binary_that_holds_it(traces, tmp_path, monkeypatch):
    def built(factor, binary):
        def define(library):
            # The dispatcher knows a kernel's language only by the name of its file.
            library.m = torch._C._dispatch_library("FRAGMENT", "cached", "", "src/scale.cpp", 1)
            with_kernel(lambda x: x * factor)(library)
            (tmp_path / str(factor)).write_text(binary)
            monkeypatch.setattr(torch.ops, "loaded_libraries", {str(tmp_path / str(factor))})

        return define

    found = [built(factor, f"src/scale.cpp {factor}") for factor in (2, 3, 2)]
    assert traces([*found, built(4, "other.cpp"), built(4, "other.cpp")]) == [1, 1, 0, 1, 1]


def test_a_patch_that_only_a_kernel_reaches_misses(traces, monkeypatch):
    def patched(library):
        monkeypatch.setattr(Tensor, "erfinv", lambda x: x.cos())
        plain(library)

    plain = with_kernel(lambda x: (x / 2).erfinv())
    assert traces([plain, patched], grad=False) == [1, 1]


def test_an_op_that_writes_to_its_argument_hits(traces):
    def define(_library):
        @custom_op("cached::op", mutates_args=["x"])
        def op(x: Tensor, y: Tensor) -> None:
            x.add_(y)

        return [op]

    def function(x):
        ops.op(x[1], x[0].sin())
        return x * 2

    assert traces([define] * 2, function, grad=False) == [1, 0]


def test_a_result_that_tracing_computed_from_constants_is_not_kept(traces):
    def function(x):
        return x * ops.op(torch.tensor(2.0))

    assert traces([decorated(), decorated(kernel=3.0)], function, grad=False) == [1, 1]
