"""A graph over tensor subclasses is kept until their code or context changes."""

import dataclasses
import enum
import importlib
import inspect
import os
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

from firesteel.cache import libraries
from tests.cache.test_warm_start import start  # noqa: F401

aten = torch.ops.aten


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float = 2.0
    sign: Sign = Sign.PLUS

    def of(self, x):
        return x * self.factor * self.sign.value


class Scaled(torch.Tensor):
    """A weight that is widened when an op reads it, as a quantised one is."""

    TABLE = {aten.detach.default: lambda x: type(x)(x.codes, x.scale)}  # noqa: RUF012
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, inner, scale, size, stride):
        return cls(inner["codes"], scale)

    def widened(self):
        return self.scale.of(self.codes.float())

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in cls.TABLE:
            return cls.TABLE[op](*args)
        return op(*pytree.tree_map_only(cls, cls.widened, args), **kwargs or {})


@pytest.fixture
def traces(start, randn):  # noqa: F811
    def run(scale=Scale(), dtype=torch.int8, kind=Scaled, grad=False, **options):
        weight = kind(randn(4, 4, dtype=dtype), scale)
        return start(lambda x: (x @ weight).sin(), **options).check(randn(3, 4, grad=grad)).traces

    return run


@pytest.mark.parametrize("options", [{}, {"grad": True}, {"dynamic": True}])
def test_a_second_start_traces_nothing(traces, options):
    assert [traces(**options) > 0, traces(**options) > 0] == [True, False]


def test_another_context_or_inner_tensor_misses(traces):
    changes = [{}, {"scale": Scale(3.0)}, {"scale": Scale(sign=Sign.MINUS)}, {"dtype": torch.int16}]
    assert [traces(**change) for change in (*changes, {})] == [1, 1, 1, 1, 0]


def test_an_edited_method_table_or_class_of_the_context_misses(traces, monkeypatch):
    assert traces()
    monkeypatch.setattr(Scaled, "widened", lambda self: self.scale.of(self.codes.float().abs()))
    assert traces()
    monkeypatch.setattr(Scale, "of", lambda self, x: x / self.factor)
    assert traces()
    monkeypatch.setitem(Scaled.TABLE, aten.mm.default, lambda x, weight: x + weight.codes[0])
    assert [traces(), traces()] == [1, 0]


def test_a_rule_that_is_registered_for_the_class_misses(traces):
    def rule(_class, op, types, args, kwargs):
        return args[0] + args[1].codes[0]

    assert traces()
    with torch.library._scoped_library("aten", "IMPL") as library:
        torch.library.register_torch_dispatch("aten::mm", Scaled, rule, lib=library)
        assert traces()


class Derived(Scaled):
    pass


def test_an_edited_base_class_misses(traces, monkeypatch):
    assert [traces(kind=Derived), traces(kind=Derived)] == [1, 0]
    monkeypatch.setattr(Scaled, "widened", lambda self: self.codes.float())
    assert traces(kind=Derived)


def test_a_class_that_cannot_be_spelt_is_never_cached(traces, monkeypatch):
    monkeypatch.setattr(Scale, "of", lambda self, x: x * len(os.environ["FIRESTEEL_CACHE_DIR"]))
    assert [traces(), traces()] == [1, 1]


@pytest.mark.parametrize("grad", [False, True])
def test_results_and_gradients_are_rebuilt_as_subclasses(start, randn, grad):  # noqa: F811
    def observe(function):
        x = TwoTensor(*halves).requires_grad_(grad)
        result = function(x)
        pairs = [result, *(torch.autograd.grad(result.sum(), x) if grad else ())]
        return [(pair.a, pair.b) for pair in pairs]

    halves = randn(4), randn(4)
    for traces in (1, 0):
        run = start(lambda x: x.sin() * 2)
        assert_close(observe(run.compiled), observe(run.function))
        assert run.counted().traces == traces


class Shifted(torch.Tensor):
    SHIFT = 1

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result + cls.SHIFT if function is torch.sin else result


def test_a_torch_function_is_part_of_the_graph(start, randn, monkeypatch):  # noqa: F811
    def traces():
        return start(lambda x: torch.sin(x)).check(randn(4).as_subclass(Shifted)).traces

    assert [traces(), traces()] == [1, 0]
    monkeypatch.setattr(Shifted, "SHIFT", 2)
    assert traces()


LIBRARY = f"""
import operator, os, torch
from torch.utils import _pytree as pytree
aten, SETTINGS = torch.ops.aten, {{"shift": 0}}
{inspect.getsource(Scaled)}
    def widened(self):
        shift = SETTINGS["shift"] + int(os.environ.get("WIDENING_SHIFT", 0))
        op = operator.attrgetter(SETTINGS.get("op", "aten.clone"))(torch.ops)
        return op(self.codes).float() * self.scale + shift + __import__("widening.more").more.SHIFT
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a library whose code would be refused if it were the user's."""
    folder = tmp_path / "site-packages" / "widening"
    folder.mkdir(parents=True)
    monkeypatch.syspath_prepend(folder.parent)

    def uninstall():
        libraries._files_digest.cache_clear()
        for name in ("widening", "widening.more"):
            sys.modules.pop(name, None)

    def install(shift):
        uninstall()
        (folder / "__init__.py").write_text(LIBRARY)
        (folder / "more.py").write_text(f"SHIFT = {shift}")
        importlib.import_module("widening.more")
        return sys.modules["widening"]

    yield install
    uninstall()


def test_a_librarys_files_settings_and_tables_are_in_the_key(traces, install, monkeypatch):
    def traced(library):
        return traces(scale=2, kind=library.Scaled)

    assert [traced(install(shift)) for shift in (0, 0, 10)] == [1, 0, 1]
    library = install(0)
    library.SETTINGS["shift"] = 1
    assert traced(library)
    monkeypatch.setenv("WIDENING_SHIFT", "1")
    assert traced(library)
    library.Scaled.TABLE[aten.mm.default] = lambda x, weight: x + weight.codes[0]
    assert [traced(library), traced(library)] == [1, 0]


def test_an_op_that_a_library_finds_by_a_text_is_checked_at_a_hit(traces, install):
    def traced(dtype):
        with torch.library._scoped_library("widening", "FRAGMENT") as ops:
            ops.define("op(Tensor x) -> Tensor")
            ops.impl("op", lambda x: x.to(dtype), "CompositeExplicitAutograd")
            fake = lambda x: torch.empty_like(x, dtype=dtype)  # noqa: E731
            torch.library.register_fake("widening::op", fake, lib=ops)
            return traces(scale=2, kind=library.Scaled)

    library = install(0)
    library.SETTINGS["op"] = "widening.op"
    assert [traced(dtype) for dtype in (torch.int16, torch.int16, torch.int32)] == [1, 0, 1]
