"""Kernels, library calls, and the program that runs them in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeVar

from firesteel.ir.algebra import Substitution
from firesteel.ir.index import Atom, Index, Poly, axes_of, hint, points_in, symbols_of
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.origin import Caution, Origin
from firesteel.ir.scalar import Expr, replaced, rewrite, values_in, walk

K = TypeVar("K", bound="Kernel")


@dataclass(frozen=True, slots=True)
class Store:
    buffer: Buffer
    index: Index
    value: Expr

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.value, *values_in(self.index))


@dataclass(frozen=True, eq=False)
class Kernel:
    """A loop nest. The points of `outer` are independent; reductions run over all of `inner`.

    A store whose index has inner axes happens at every inner point, any other once for each
    outer point. Loads see memory as it was before the kernel: a buffer that is both read and
    written is read only at the index that is written. Points that store at one place, as those of
    a computed index may, store the same value.
    """

    outer: tuple[Atom, ...]
    inner: tuple[Atom, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        # Its nodes go first, each after its children, so that pickling does not go deep.
        values = (getattr(self, field.name) for field in fields(self))
        return _restored, (self.nodes, type(self), *values)

    @property
    def axes(self) -> tuple[Atom, ...]:
        return self.outer + self.inner

    @property
    def device(self) -> str:
        return self.stores[0].buffer.device

    @property
    def spare_number(self) -> int:
        """No axis has this number, or a later one."""
        return 1 + max(each.args[0] for each in self.axes)

    @property
    def fixed_axes(self) -> tuple[Atom, ...]:
        """Those that no pass may cut, join or reorder."""
        return ()

    @property
    def roots(self) -> list[Expr]:
        return [root for store in self.stores for root in store.roots]

    @property
    def has_computed_stores(self) -> bool:
        return len(self.roots) > len(self.stores)

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(walk(self.roots))

    @cached_property
    def loads(self) -> tuple[Expr, ...]:
        return tuple(node for node in self.nodes if node.op == "load")

    @cached_property
    def loaded(self) -> tuple[tuple[Buffer, Any], ...]:
        """Each buffer and index that is read."""
        return tuple(dict.fromkeys((load.attr, load.index) for load in self.loads))

    @cached_property
    def accesses(self) -> tuple[tuple[Buffer, Index], ...]:
        """Each place that is written or read."""
        written = [(store.buffer, store.index) for store in self.stores]
        return tuple(dict.fromkeys([*written, *self.loaded]))

    @cached_property
    def indices(self) -> tuple[Poly, ...]:
        every = [store.index for store in self.stores] + [node.index for node in self.nodes]
        return tuple(dict.fromkeys(index for index in every if isinstance(index, Poly)))

    @cached_property
    def weight(self) -> int:
        """That of its heaviest index."""
        return max((index.weight for index in self.indices), default=0)

    @cached_property
    def symbols(self) -> list[Atom]:
        found = symbols_of([*self.indices, *(axis.extent for axis in self.axes)])
        return sorted(found, key=repr)

    @cached_property
    def reads(self) -> tuple[Buffer | Handle, ...]:
        named = (node.attr for node in self.nodes if node.op in ("load", "argument"))
        return tuple(dict.fromkeys(named))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def parameters(self) -> tuple[Buffer | Handle, ...]:
        """What a launch passes, in order. The values of `symbols` follow these."""
        return tuple(dict.fromkeys(self.writes + self.reads))

    @cached_property
    def needs(self) -> tuple[str, ...]:
        return _needs(self.symbols + symbols_in(self.parameters), self.reads)

    @cached_property
    def typical_points(self) -> int:
        return hint(points_in(self.axes))

    def is_inner(self, index: Index | None) -> bool:
        return not axes_of(index).isdisjoint(self.inner)

    def rewritten(
        self: K, substitution: Substitution, visit: Callable[[Expr], Expr] | None = None
    ) -> K:
        rewrite(self.roots, substitution, visit)
        return self._after(substitution)

    def replacing(
        self: K, given: Mapping[Expr, Expr], substitution: Substitution | None = None
    ) -> K:
        substitution = substitution or Substitution({})
        replaced(self.roots, given, substitution)
        return self._after(substitution)

    def _after(self: K, substitution: Substitution) -> K:
        values: Any = substitution.values
        stores = tuple(Store(s.buffer, substitution(s.index), values[s.value]) for s in self.stores)
        return self if stores == self.stores else replace(self, stores=stores)

    def over(
        self: K, outer: Sequence[Atom], inner: Sequence[Atom], old_axes: Mapping[Atom, Index]
    ) -> K:
        """The same work in other loops. `old_axes` gives each present axis in the new ones."""
        moved = {old: new for old, new in old_axes.items() if new != old.index}
        kernel = self.rewritten(Substitution(moved)) if moved else self
        if (kernel.outer, kernel.inner) == (tuple(outer), tuple(inner)):
            return kernel
        return replace(kernel, outer=tuple(outer), inner=tuple(inner))


def _restored(_nodes: object, kind: type[Kernel], *values: Any) -> Kernel:
    return kind(*values)


@dataclass(frozen=True)
class Measure:
    """Gets a symbol from a value whose `part` is `scale * symbol + shift`."""

    part: str  # "number", "flag", "size", "stride" or "storage_offset"
    dim: int | None = None
    shift: int = 0
    scale: int = 1

    @property
    def text(self) -> str:
        of_a_tensor = f"{{0}}.{self.part}({'' if self.dim is None else self.dim})"
        part = {"number": "{0}", "flag": "int({0})"}.get(self.part, of_a_tensor)
        is_plain = (self.shift, self.scale) == (0, 1)
        return part if is_plain else f"({part} - {self.shift}) // {self.scale}"


@dataclass(frozen=True)
class SizeFormula:
    """Gets a symbol from other symbols."""

    value: Index

    @property
    def text(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Source:
    """For all else: a Python expression, with `{0}`, `{1}`, ... for its arguments. It is only ever
    run, never read."""

    text: str


Arithmetic = Measure | SizeFormula | Source


@dataclass(frozen=True, eq=False)
class Call:
    """Work for the host: an ATen op, a custom op, or arithmetic on Python numbers.

    A result that is a buffer is given the strides that the buffer states.
    """

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Buffer | Handle
    origin: Origin | None = None  # None for the host's own bookkeeping
    mutates: tuple[Buffer | Handle, ...] = ()
    has_effects: bool = False  # never dropped, and never moved past another such call
    may_alias: bool = False  # its result, or the callee, may hold on to an argument's memory
    is_barrier: bool = False  # it may wait for, or touch, any memory: no step moves past it

    @cached_property
    def reads(self) -> tuple[Buffer | Handle, ...]:
        return named_in((self.args, self.kwargs))

    @property
    def writes(self) -> tuple[Buffer | Handle, ...]:
        return (self.result, *self.mutates)

    @cached_property
    def symbols(self) -> list[Atom]:
        if self.is_bookkeeping:  # it may be reading the very sizes of a tensor
            return symbols_in([a for a in self.args if not (isinstance(a, View) and a.is_whole)])
        return symbols_in((self.args, self.kwargs, self.result))

    @cached_property
    def needs(self) -> tuple[str, ...]:
        return _needs(self.symbols, self.reads)

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it only works out a number, such as a symbol's value."""
        return isinstance(self.function, Arithmetic) and isinstance(self.result, Handle)

    def with_views(self, change: Callable[[View], View]) -> Call:
        args, kwargs = map_views((self.args, self.kwargs), change)
        return replace(self, args=args, kwargs=kwargs)


Step = Kernel | Call


@dataclass(frozen=True)
class Program:
    """A buffer that is neither an input nor a call's result is allocated at its first use.

    A symbol gets its value from the handle of the same name.
    """

    inputs: tuple[Buffer | Handle, ...]
    constants: Mapping[Buffer | Handle, Any]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]
    # Positions of the outputs that only our own backward program reads, so any strides will do.
    free_outputs: frozenset[int] = frozenset()
    uninitialised: frozenset[str] = frozenset()  # the storages that may be read unwritten
    cautions: tuple[Caution, ...] = ()

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    def with_steps(self, steps: Sequence[Step]) -> Program:
        return replace(self, steps=tuple(steps))


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(item, change) for key, item in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(item, change) for item in tree]
    if type(tree) is tuple:
        return tuple([map_leaves(item, change) for item in tree])
    return change(tree)


def map_views(tree: Any, change: Callable[[View], View]) -> Any:
    return map_leaves(tree, lambda leaf: change(leaf) if isinstance(leaf, View) else leaf)


def named_in(tree: Any) -> tuple[Buffer | Handle, ...]:
    found = (leaf.buffer if isinstance(leaf, View) else leaf for leaf in leaves(tree))
    return tuple(dict.fromkeys(item for item in found if isinstance(item, Buffer | Handle)))


def symbols_in(tree: Any) -> list[Atom]:
    indices: list[Index] = []
    for leaf in leaves(tree):
        if isinstance(leaf, View):
            indices += [*leaf.sizes, *leaf.strides, leaf.offset]
            leaf = leaf.buffer
        if isinstance(leaf, Buffer):
            indices += [*leaf.sizes, *leaf.strides]
        elif isinstance(leaf, Poly):
            indices.append(leaf)
    return sorted(symbols_of(indices), key=repr)


def _needs(symbols: Sequence[Atom], reads: Sequence[Buffer | Handle]) -> tuple[str, ...]:
    """The names of all that must exist before a step runs, and of the memory that it reads."""
    names = (name for item in reads for name in (item.name, item.storage))
    return tuple({*map(repr, symbols), *names})
