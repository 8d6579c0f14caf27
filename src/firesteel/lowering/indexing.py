"""Reads at positions that another tensor gives. A position out of range raises, as in eager."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from firesteel.ir.algebra import is_nonnegative
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index
from firesteel.ir.memory import View
from firesteel.ir.scalar import CheckError, Expr, cast, check, index_from, value_of, where
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Site, Space

rules = Rules()

OUT_OF_RANGE = CheckError("IndexError", "index out of range in self")


def checked_index(value: Expr, extent: Index, failure: CheckError, wraps: bool = False) -> Index:
    if not is_nonnegative(extent - 1):  # a failed check gives position 0, which must exist
        raise Unsupported
    value, size = cast(value, DType.int64), value_of(extent)
    value = check(value, (value >= (-size if wraps else 0)) & (value < size), failure)
    return index_from(where(value < 0, value + size, value) if wraps else value, extent)


def out_of_bounds(exception: str, dim: int, size: Index) -> CheckError:
    message = f"index {{value}} is out of bounds for dimension {dim}"
    return CheckError(
        exception, f"{message} with size {size}" if isinstance(size, int) else message
    )


@rules.lowers("embedding")
def _embedding(site: Site, table: View, rows: View, *_for_the_gradient: Any) -> Expr:
    *at, column = site.space().at
    row = checked_index(site.load(rows, at), table.sizes[0], OUT_OF_RANGE)
    return site.load(table, [row, column])


@rules.lowers("index_select")
def _index_select(site: Site, x: View, dim: int, positions: View) -> Expr:
    at = site.space().at
    if not x.rank:
        raise Unsupported
    position = site.load(positions, [at[dim]] * positions.rank)
    at[dim] = checked_index(position, x.sizes[dim], OUT_OF_RANGE)
    return site.load(x, at)


@rules.lowers("gather")
def _gather(site: Site, x: View, dim: int, positions: View, sparse_grad: bool) -> Expr:
    space = site.space()
    if not x.rank or x.rank != positions.rank:
        raise Unsupported
    at, failure = list(space.at), out_of_bounds("RuntimeError", dim % x.rank, x.sizes[dim])
    at[dim] = checked_index(space.load(positions), x.sizes[dim], failure)
    return site.load(x, at)


@rules.lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(site: Site, x: View, indices: Sequence[View | None]) -> Expr:
    return site.load(x, indexed(site, x, indices, site.out.sizes)[1])


def indexed(
    site: Site, x: View, indices: Sequence[View | None], sizes: Sequence[Index] | None = None
) -> tuple[Space, list[Index], range]:
    """The space of `x[indices]`, each point's coordinates in `x`, and the dimensions of that space
    along which the indices lie."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(not index.dtype.is_signed for index in given.values()):
        raise Unsupported  # a mask
    # The indices broadcast to one block of dimensions: in their place if adjacent, else first.
    rank = max(index.rank for index in given.values())
    start = min(given) if max(given) - min(given) < len(given) else 0
    if sizes is None:
        rest = [size for dim, size in enumerate(x.sizes) if dim not in given]
        sizes = [*rest[:start], *_broadcast([each.sizes for each in given.values()]), *rest[start:]]
    space = site.space(sizes)
    others = iter(space.at[:start] + space.at[start + rank :])
    at = []
    for dim, size in enumerate(x.sizes):
        if dim not in given:
            at.append(next(others))
            continue
        position = space.load(given[dim], range(start + rank - given[dim].rank, start + rank))
        failure = out_of_bounds("IndexError", list(given).index(dim), size)
        at.append(checked_index(position, size, failure, wraps=True))
    return space, at, range(start, start + rank)


def _broadcast(shapes: Sequence[Sequence[Index]]) -> list[Index]:
    columns = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in columns):
        raise Unsupported
    return [next(iter(sizes), 1) for sizes in reversed(columns)]
