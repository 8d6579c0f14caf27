"""The host program: what the host does, step by step, to run a scheduled program. It is data.

`runtime/launcher.py` prints it as a Python function, and `runtime/replay/` records runs of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any

from firesteel.ir.index import Index
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.origin import Origin
from firesteel.ir.program import Arithmetic, Measure, leaves, named_in

Value = Buffer | Handle
Path = tuple[int, ...]  # into nested tuples


class Doubt(Flag):
    """What may be other than traced, in a tensor that the host program did not make."""

    NONE = 0
    LAYOUT = auto()  # its kind, type, device, sizes or strides
    STORAGE = auto()  # it may have been resized
    ALL = LAYOUT | STORAGE


class Work:
    """A step that computes. The other steps follow from these: `schedule/host_memory.py`."""

    @property
    def reads(self) -> tuple[Value, ...]:
        raise NotImplementedError

    @property
    def results(self) -> Mapping[Value, Doubt]:
        """What it makes by itself. Any other buffer is allocated before its first use."""
        return {}

    @property
    def mutates(self) -> tuple[Value, ...]:
        return ()

    @property
    def writes(self) -> tuple[Value, ...]:
        return (*self.results, *self.mutates)

    @property
    def doubts(self) -> Mapping[Value, Doubt]:
        """Those that it raises."""
        return self.results

    @property
    def addressed(self) -> Iterable[Value]:
        """What must be just as traced. A tensor that a library gets whole can be anything."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Launch(Work):
    """Each member is the arguments of one kernel. Only a batch has more than one."""

    unit: int
    members: tuple[tuple[Value | Index, ...], ...]
    is_batch: bool
    stored: tuple[Buffer, ...]
    origins: tuple[Origin, ...]
    handles: frozenset[Buffer] = frozenset()  # the tensors that it takes whole, and checks itself

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return named_in(self.members)

    @property
    def mutates(self) -> tuple[Value, ...]:
        return self.stored

    @property
    def addressed(self) -> Iterable[Value]:
        return (item for item in self.reads if item not in self.handles)


@dataclass(frozen=True, eq=False)
class LibraryCall(Work):
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    picks: Mapping[Value, Path]  # the parts of its result that are used
    origin: Origin | None
    changed: tuple[Value, ...]
    is_aten: bool  # any other may resize what it changes
    may_alias: bool
    has_effects: bool
    is_pinned: bool  # it takes views of whole storages, and so addresses all that it reads
    is_suspect: bool  # it was left to ATen after a fault, or has a kernel of the user's

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return named_in((self.args, self.kwargs))

    @property
    def results(self) -> Mapping[Value, Doubt]:
        is_fresh = self.is_aten and not self.may_alias
        return dict.fromkeys(self.picks, Doubt.LAYOUT if is_fresh else Doubt.ALL)

    @property
    def mutates(self) -> tuple[Value, ...]:
        return self.changed

    @property
    def doubts(self) -> Mapping[Value, Doubt]:
        return {**self.results, **dict.fromkeys(() if self.is_aten else self.changed, Doubt.ALL)}

    @property
    def addressed(self) -> Iterable[Value]:
        return self.reads if self.is_pinned else viewed_in((self.args, self.kwargs))


@dataclass(frozen=True, eq=False)
class Bind(Work):
    """Works out a number. A symbol gets its value from the handle of the same name."""

    number: Handle
    function: Arithmetic
    args: tuple[Any, ...]

    @property
    def reads(self) -> tuple[Value, ...]:
        return named_in(self.args)

    @property
    def results(self) -> Mapping[Value, Doubt]:
        return {self.number: Doubt.NONE}

    @property
    def addressed(self) -> Iterable[Value]:
        # The symbols in a tensor's layout have no values until it has been measured.
        return () if isinstance(self.function, Measure) else viewed_in(self.args)


@dataclass(frozen=True, eq=False)
class Subprogram(Work):
    """Some of a program's steps, which `run` does in their place, with their checks."""

    run: Any
    inputs: tuple[Value, ...]
    checked: tuple[Value, ...]  # beforehand, since later steps must see its writes to any copy
    outputs: Mapping[Value, Doubt]
    released: tuple[Value, ...] = ()  # the inputs that die with it, which it frees as it goes

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.inputs

    @property
    def results(self) -> Mapping[Value, Doubt]:
        return self.outputs

    @property
    def addressed(self) -> Iterable[Value]:
        return self.checked


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer


@dataclass(frozen=True)
class Check:
    buffer: Buffer
    doubt: Doubt


@dataclass(frozen=True)
class Free:
    values: tuple[Value, ...]


@dataclass(frozen=True)
class Return:
    outputs: tuple[Any, ...]


HostStep = Work | Allocate | Check | Free | Return


@dataclass(frozen=True)
class HostProgram:
    inputs: Mapping[Value, Doubt]
    constants: Mapping[Value, Any]
    steps: tuple[HostStep, ...]
    saved: frozenset[Value] = frozenset()  # outputs that only the backward program sees

    @property
    def work(self) -> list[Work]:
        return [step for step in self.steps if isinstance(step, Work)]

    @property
    def outputs(self) -> tuple[Any, ...]:
        assert isinstance(self.steps[-1], Return)
        return self.steps[-1].outputs


def viewed_in(tree: Any) -> list[Buffer]:
    return [leaf.buffer for leaf in leaves(tree) if isinstance(leaf, View) and not leaf.is_whole]
