"""The code that runs below Dynamo's graph while it is traced, as far as a program can change it.

Nothing tells a replaced function from the original, so the key has each function that tracing
can reach by name: from the graph's own calls, and from the decompositions behind any op.
"""

import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._decomp import global_decomposition_table

from firesteel.cache.fingerprints import Fingerprint, is_foreign
from firesteel.cache.store import make_key
from firesteel.cache.uncacheable import Uncacheable
from firesteel.capture.decompositions import decompositions
from firesteel.capture.overridden_kernels import Override, overridden_in_python

Tables = list[tuple[Any, Mapping[Any, Any]]]  # each with its owner

# What these hold counts if code that may run uses its name. So a patch on `torch.load` is free.
_PUBLIC = (
    *("torch", "torch._C._nn", "torch._tensor", "torch._VF", "torch.functional", "torch.overrides"),
    *("torch.fft", "torch.linalg", "torch.special", "torch.nn", "torch.nn._reduction"),
    *("torch.nn.functional", "torch.nn.modules.utils", "torch.autograd.grad_mode"),
    *("torch.amp.autocast_mode", "torch.autograd", "torch.utils.checkpoint"),
)
# Any op may lead into these.
_DECOMPOSING = (
    *("torch._decomp.decompositions", "torch._meta_registrations", "torch._subclasses.fake_impls"),
    *("torch._prims", "torch._prims_common", "torch._prims_common.wrappers", "torch._refs"),
    *("torch._refs.fft", "torch._refs.linalg", "torch._refs.nn.functional", "torch._refs.special"),
)
# In the tracer itself, and in what the graph may or may not import, only foreign code counts.
_TRACING = (
    *("torch._functorch", "torch._subclasses", "torch._ops", "torch.fx.experimental.proxy_tensor"),
    *("torch._numpy", "einops"),
)
KNOWN = frozenset([*_PUBLIC, *_DECOMPOSING, "torch._ops"])
_META = torch._C.DispatchKey.Meta
# What the tracer and einops call.
_IMPLICIT = (
    "grad checkpoint detach contiguous clone empty_strided as_strided reshape permute expand "
    "repeat unsqueeze stack cat einsum amin amax sum mean prod any all"
).split()
_NEVER_TRACED = ("__repr__", "__str__", "__format__", "__reduce_ex__", "__deepcopy__", "__dir__")


def traced_code(names: Iterable[str], calls_numpy: bool) -> str:
    """`names` are those of the functions and methods that are called."""
    if overridden_in_python(Override.TRACED, Override.LOST):
        raise Uncacheable("a kernel that tracing may run is overridden")
    decomposing, tracing = _private_tables((len(sys.modules), sum(map(len, _packets()))))
    common = _common_code(_Snapshot(_public_tables()), _Snapshot(decomposing))
    code = _Code(names=set(names), done=set(common.done))
    if calls_numpy:  # Torch's implementation of it may call any function.
        code.names.update(name for _, table in _public_tables() for name in table)
    for name, value in (*common.patches, *_patches_in(_Snapshot(tracing))):
        code.add(name, value)
    code.follow_names()
    return _digest([common.digest, *code.rows])


class _Snapshot:
    """Tables as they are now. Two are equal if they hold the very same values."""

    def __init__(self, tables: Tables) -> None:
        self._values = list(itertools.chain.from_iterable([t.values() for _, t in tables if t]))
        self.tables = tables

    def __hash__(self) -> int:
        return len(self._values)

    def __eq__(self, other: Any) -> bool:
        mine, theirs = self._values, other._values
        return len(mine) == len(theirs) and all(map(operator.is_, mine, theirs))


@dataclass
class _Code:
    """Functions, and all the public ones that they name."""

    rows: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    done: set[str] = field(default_factory=set)

    def add(self, name: str, value: Any) -> None:
        self.take(name, Fingerprint(value, KNOWN))

    def take(self, name: str, fingerprint: Fingerprint) -> None:
        self.rows.append(f"{name} {fingerprint.text}")
        self.names |= fingerprint.names

    def follow_names(self) -> None:
        tables = _public_tables()
        while waiting := self.names - self.done:
            self.done |= waiting
            for owner, table in tables:
                for name in waiting & table.keys():
                    if _is_code(table[name]):
                        self.add(f"{owner}.{name}", table[name])


@dataclass
class _CommonCode(_Code):
    """What any graph can reach. Patches are set aside, since what they read can change."""

    patches: list[tuple[str, Any]] = field(default_factory=list)

    def add(self, name: str, value: Any) -> None:
        fingerprint = _if_stock(value)
        if fingerprint is None:
            self.patches.append((name, value))
        else:
            self.take(name, fingerprint)

    @functools.cached_property
    def digest(self) -> str:
        return _digest(self.rows)


@functools.lru_cache(maxsize=1)
def _common_code(_public: _Snapshot, decomposing: _Snapshot) -> _CommonCode:
    special = {name for name in dir(torch.Tensor) if name.startswith("__")}
    common = _CommonCode(names={*_IMPLICIT, *special}, done=set(_NEVER_TRACED))
    for owner, table in decomposing.tables:
        for name, value in list(table.items()):
            # Torch's many Meta kernels are in the modules too.
            is_meta = type(name) is type(_META) and name == _META  # `==` would parse a text
            if is_foreign(value) if is_meta else _is_code(value):
                common.add(f"{owner}:{name}", value)
    common.follow_names()
    return common


@functools.lru_cache(maxsize=1)
def _patches_in(snapshot: _Snapshot) -> list[tuple[str, Any]]:
    return [
        (f"{owner}.{name}", value)
        for owner, table in snapshot.tables
        for name, value in list(table.items())
        # What is registered for a custom op counts with that op.
        if is_foreign(value) and getattr(name, "namespace", "aten") in ("aten", "prims")
    ]


def _if_stock(value: Any) -> Fingerprint | None:
    try:
        fingerprint = Fingerprint(value, KNOWN)
    except Uncacheable:
        return None
    return None if fingerprint.has_foreign_code else fingerprint


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__") or type(value) is torch.dtype


def _digest(rows: Iterable[str]) -> str:
    return make_key(rows="\n".join(sorted(rows)))


@functools.cache
def _public_tables() -> Tables:
    classes = [(each.__name__, vars(each)) for each in (torch.Tensor, torch.nn.Parameter)]
    return [*_modules(_PUBLIC), *classes]


@functools.lru_cache(maxsize=1)
def _private_tables(_modules_and_ops_met: object) -> tuple[Tables, Tables]:
    """Those of the decompositions, and those of the tracer."""
    overloads = (each for packet in _packets() for each in list(packet.values()))
    ops = [each for each in overloads if type(each) is torch._ops.OpOverload]
    kernels = [(op, table) for op in ops for table in (op.py_kernels, op.python_key_table)]
    modules = _modules([name for name in list(sys.modules) if name.startswith(_TRACING)])
    classes = [
        (f"{name}.{each.__name__}", vars(each))
        for name, table in modules
        for each in list(table.values())
        if isinstance(each, type) and each.__module__ == name
    ]
    registries: Tables = [("aten", vars(torch.ops.aten)), *global_decomposition_table.items()]
    decomposing = [*_modules(_DECOMPOSING), ("ours", decompositions()), *kernels]
    return decomposing, [*modules, *classes, *registries]


def _modules(names: Iterable[str]) -> Tables:
    return [(name, vars(sys.modules.get(name) or importlib.import_module(name))) for name in names]


def _packets() -> list[dict[str, Any]]:
    """Of the ATen ops that Python has met. Nothing can have been registered for another."""
    met = list(vars(torch.ops.aten).values())
    return [vars(each) for each in met if type(each) is torch._ops.OpOverloadPacket]
