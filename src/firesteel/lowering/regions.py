"""Turns stages back into a formula, for a kernel that evaluates it at points of its own.

A subgraph such as a `score_mod` is lowered by the usual rules, with *holes* for the values that
only that kernel will have. The stages that depend on a hole are then inlined into one expression.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from operator import add, mul, neg, sub
from typing import Any

from firesteel.ir.access import by_stride, stride
from firesteel.ir.algebra import (
    Substitution,
    floor_divide,
    is_nonnegative,
    maximum,
    minimum,
    modulo,
)
from firesteel.ir.definitions import Definition, definition_of
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, Poly, hint, points_in, product, terms_of
from firesteel.ir.memory import Buffer, Handle
from firesteel.ir.program import Kernel, Step
from firesteel.ir.scalar import Expr, holds, rewrite, value_of
from firesteel.lowering.builder import Builder, Unsupported

# Takes an expression for each input that is a hole, and a view or a size for each other one.

_FITS = "{0} >= 0 or torch._check_index(False, lambda: 'a captured tensor is too short')"
_LARGEST_FACTOR = 1 << 20  # Far from overflow, an index and a tensor of integers agree.
_ON_INDICES: dict[str, Callable[..., Index]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "neg": neg,
    "min": minimum,
    "max": maximum,
    "abs": lambda index: maximum(index, -index),
}
_ON_NATURALS = {"quot": floor_divide, "rem": modulo}
_COMPARISONS: dict[str, Callable[[Index], Expr]] = {  # of the right side less the left
    "le": holds,
    "lt": lambda excess: holds(excess - 1),
    "eq": lambda excess: holds(excess) & holds(-excess),
    "ne": lambda excess: holds(excess - 1) | holds(-excess - 1),
}


class Stages:
    """Those of some steps that depend on the holes, and the `others`."""

    def __init__(self, steps: Sequence[Step], holes: Collection[Buffer]) -> None:
        self.others: list[Step] = []
        self._holes = holes
        self._definitions: dict[Buffer | Handle, Definition | None] = {}
        for step in steps:
            if any(item in holes or item in self._definitions for item in step.reads):
                self._definitions.update(dict.fromkeys(step.writes, pointwise_definition(step)))
            else:
                self.others.append(step)

    def formula(self, value: Expr, fill: Callable[[Expr], Expr], builder: Builder) -> Expr:
        """`fill` gives the value for a load of a hole."""
        known: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node.op == "check":
                return _checked_by_the_host(node, builder)
            if node.op != "load":
                return _as_index(node)
            if node.attr in self._definitions and node not in known:
                if (definition := self._definitions[node.attr]) is None:
                    raise Unsupported("it does more than pointwise ops and indexing on a score")
                (known[node],) = rewrite([definition.at(node)], Substitution({}), visit)
            return fill(node) if node.attr in self._holes else known.get(node, node)

        return rewrite([value], Substitution({}), visit)[0]


def _checked_by_the_host(check: Expr, builder: Builder) -> Expr:
    """A table that is indexed by a position is long enough for all of them, or eager raises."""
    value, is_fine = check.args
    if is_fine.op != "holds" or not isinstance(margin := is_fine.index, Poly):
        return check
    steps = {each: stride(margin, each) for each in margin.axes}
    if not all(isinstance(step, int) for step in steps.values()):
        return check
    worst = {each: each.extent - 1 if hint(step) < 0 else 0 for each, step in steps.items()}  # type: ignore[arg-type]
    builder.host("fits", _FITS, Substitution(worst)(margin), has_effects=True)
    return value


def pointwise_definition(step: Step) -> Definition | None:
    if type(step) is not Kernel or step.inner or step.has_computed_stores:
        return None
    (store,) = step.stores
    if points_in(step.outer) != product(store.buffer.sizes):
        return None
    order = by_stride(step.outer, [(store.buffer, store.index)])
    return definition_of(replace(step, outer=tuple(order)))


def _as_index(node: Expr) -> Expr:
    """Arithmetic on positions becomes an index, which is proven in bounds and runs in 32 bits."""
    if not node.args or any(arg.dtype is not DType.int64 for arg in node.args):
        return node
    if any(arg.op not in ("index", "const") for arg in node.args):
        return node
    args: list[Any] = [arg.number if arg.op == "const" else arg.index for arg in node.args]
    if not all(map(_is_modest, args)):
        return node
    if node.op in _COMPARISONS:
        return _COMPARISONS[node.op](args[1] - args[0])
    if node.op in _ON_NATURALS and is_nonnegative(args[0]) and is_nonnegative(args[1] - 1):
        return value_of(_ON_NATURALS[node.op](*args))
    if node.op in _ON_INDICES and _is_modest(index := _ON_INDICES[node.op](*args)):
        return value_of(index)
    return node


def _is_modest(index: Index) -> bool:
    terms = terms_of(index).items()
    is_light = not isinstance(index, Poly) or index.weight <= 4
    return is_light and all(len(atoms) <= 1 and abs(n) <= _LARGEST_FACTOR for atoms, n in terms)
