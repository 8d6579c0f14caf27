"""Attention and its gradients: scores for pairs of a row and a position, which are never stored.

In a forward pass the rows are queries and the positions are keys. For the gradients of keys and
values it is the other way round. These expressions are its own:

    dot(own, other)     a score: the row's features times the position's
    listed(mask, ...)   whether the pair counts, by the lists of blocks and then by `mask`
    peak(logit)         the largest logit of the row
    share(logit)        exp(logit - peak), or 0 where that peak is -inf
    total(logit)        the sum of the row's shares
    mix(weight, other)  the sum over positions. The weight must be 0 wherever `listed` is false.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from firesteel.ir.algebra import dense_strides, floor_divide
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, axes_of, coordinate, hint, points_in, single_atom
from firesteel.ir.kinds.contraction import is_plain_row, sum_of_products
from firesteel.ir.kinds.structured import Structured
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import (
    Expr,
    apply,
    cast,
    load,
    reduce,
    replaced,
    structured,
    value_of,
    walk,
    where,
)


@dataclass(frozen=True)
class MaskBlocking:
    rows: int  # that have the same lists
    positions: int  # in a block that a list names
    last_rows_are_heaviest: bool  # as under a causal mask. It may choose an order of work.


class Blocks(NamedTuple):
    """A list of blocks of positions, for a row. `entry` varies with the kernel's `visit` axis."""

    count: Expr  # type: ignore[assignment]
    entry: Expr


def listed(mask: Expr, partial: Blocks, full: Blocks, blocking: MaskBlocking) -> Expr:
    """`mask` decides in a partial block. No block is named twice."""
    return structured("listed", DType.bool, mask, *partial, *full, attr=blocking)


def softmax_parts(logit: Expr) -> tuple[Expr, Expr, Expr]:
    """The peak, the share and the total."""
    peak, share, total = (structured(op, logit.dtype, logit) for op in ("peak", "share", "total"))
    return peak, share, total


def mix(weight: Expr, other: Expr, features: Atom) -> Expr:
    return structured("mix", weight.dtype, weight, other, along=features)


def features_of(node: Expr) -> Atom:
    """The axis that a dot sums over, or along which a mix has its results."""
    axis = None if node.index is None else single_atom(node.index)
    assert axis is not None
    return axis


def scaled_logit(logit: Expr) -> tuple[Expr, float]:
    """The logit without a factor that a softmax can apply as it takes its exponential."""
    if logit.op == "where" and (scaled := logit.args[1]).op == "mul":
        score, factor = scaled.args
        if factor.op == "const" and 0 < factor.number <= 1:
            return where(logit.args[0], score, logit.args[2]), factor.number
    return logit, 1.0


class Attention(Structured):
    """`outer` is the axes of the batch, and then the row. `inner` is the repeat, the position, the
    visit, and the features of keys and of values. A row sums over its repeats too, as a key does
    over the heads that share it."""

    @property
    def batch(self) -> tuple[Atom, ...]:
        return self.outer[:-1]

    @property
    def row(self) -> Atom:
        return self.outer[-1]

    @property
    def repeat(self) -> Atom:
        return self.inner[0]

    @property
    def position(self) -> Atom:
        return self.inner[1]

    @property
    def visit(self) -> Atom:
        return self.inner[2]

    def find(self, *ops: str) -> list[Expr]:
        return [node for node in self.nodes if node.op in ops]

    @cached_property
    def listed(self) -> Expr:
        return self.find("listed")[0]

    @property
    def blocking(self) -> MaskBlocking:
        return self.listed.attr

    @property
    def lists(self) -> tuple[Blocks, Blocks]:
        """The partial blocks, and the full ones."""
        return Blocks(*self.listed.args[1:3]), Blocks(*self.listed.args[3:5])

    @property
    def has_lists_by_row(self) -> bool:
        return any(self.row in each.axes for each in self.listed.args[1:])

    @cached_property
    def logit(self) -> Expr | None:
        """What it takes the softmax of, if anything."""
        return next((node.args[0] for node in self.find("peak", "share", "total")), None)

    @cached_property
    def others(self) -> dict[Expr, Atom]:
        """The operands that go with positions, each with its axis of features."""
        return {node.args[1]: features_of(node) for node in self.find("dot", "mix")}

    @cached_property
    def streamed(self) -> frozenset[Expr]:
        return frozenset(node for node in walk(self.others) if node.op == "load")

    def admits(self, read: Expr, value: Expr) -> bool:
        """Each tile of rows reads all of `others`, which may only move to other memory."""
        if read in self.others:
            return is_plain_row(value, self.others[read])
        return read not in self.streamed

    def evaluations(self, read: Expr) -> int:
        return hint(points_in({*read.axes, *self.batch}))

    def expansion(self) -> list[Kernel]:
        expansion = _Expansion(self)
        for node in self.find("dot", "listed", "peak", "share", "total", "mix"):
            expansion.spell(node)
        finished = self.replacing(expansion.spelt).stores
        return [*expansion.kernels, *(loops_for(store, self) for store in finished)]


def loops_for(store: Store, attention: Attention, inner: tuple[Atom, ...] = ()) -> Kernel:
    """A plain kernel that makes one store, over those of the attention's axes that it has."""
    outer = tuple(axis for axis in attention.axes if axis in axes_of(store.index))
    return Kernel(outer, inner, (store,), attention.origins)


def buffer_over(name: str, dtype: DType, axes: list[Atom], device: str) -> Expr:
    """A load, at each point of these axes, of a new dense buffer."""
    sizes = tuple(axis.extent for axis in axes)
    buffer = Buffer(name, name, dtype, device, sizes, dense_strides(sizes))
    return load(buffer, buffer.whole.address(list(map(coordinate, axes))))


class _Expansion:
    def __init__(self, attention: Attention) -> None:
        self.of = attention
        self.kernels: list[Kernel] = []
        self.spelt: dict[Expr, Expr] = {}

    def spell(self, node: Expr) -> None:
        args, pairs = replaced(node.args, self.spelt), (self.of.repeat, self.of.position)
        match node.op:
            case "dot":
                value = self._stage(sum_of_products(*args), features_of(node))
            case "listed":
                value = args[0] & self._names_block(*args[1:3]) | self._names_block(*args[3:])
            case "peak":
                value = self._stage(reduce("max", args[0]), *pairs)
            case "share":
                value = self._share(args[0])
            case "total":
                value = self._stage(reduce("sum", self._share(args[0])), *pairs)
            case _:
                value = self._stage(reduce("sum", args[0] * cast(args[1], node.dtype)), *pairs)
        self.spelt[node] = value

    def _share(self, logit: Expr) -> Expr:
        peak = self._stage(reduce("max", logit), self.of.repeat, self.of.position)
        return apply("exp", logit - where(peak.eq(-math.inf), 0, peak))

    def _names_block(self, count: Expr, entry: Expr) -> Expr:
        block = floor_divide(self.of.position.index, self.of.blocking.positions)
        is_it = (value_of(self.of.visit.index) < count) & entry.eq(value_of(block))
        return self._stage(reduce("any", is_it), self.of.visit)

    def _stage(self, value: Expr, *inner: Atom) -> Expr:
        name = f"{self.of.writes[0]}_expanded{len(self.kernels)}"
        axes = [axis for axis in self.of.axes if axis in value.axes and axis not in inner]
        read = buffer_over(name, value.dtype, axes, self.of.device)
        assert read.index is not None
        self.kernels.append(loops_for(Store(read.attr, read.index, value), self.of, inner))
        return read
