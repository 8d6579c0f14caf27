"""The commonest losses. The others arrive decomposed."""

from typing import Any

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, hint
from firesteel.ir.memory import View
from firesteel.ir.scalar import CheckError, Expr, cast, const, value_of, where
from firesteel.lowering.indexing import checked_index
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Result, Site, Space, number, widen

rules = Rules()
NONE, MEAN, SUM = range(3)  # ATen's codes for `reduction`

_BAD_TARGET = CheckError("IndexError", "Target {value} is out of bounds.")


def _class_of(
    space: Space, label: Expr, classes: Index, weight: Any, ignored: Any, dtype: DType
) -> tuple[Expr, Index, Expr]:
    """Whether a label counts, its class, and that class's weight."""
    label = cast(label, DType.int64)
    counts = label.ne(number(ignored, DType.int64))
    chosen = checked_index(where(counts, label, 0), classes, _BAD_TARGET)
    scale = const(1, dtype) if weight is None else widen(space.site.load(weight, [chosen]))
    return counts, chosen, scale


@rules.lowers("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    site: Site, x: View, target: View, weight: Any, reduction: int, ignored: Any
) -> list[Result]:
    class_dim = min(x.rank - 1, 1)
    space, dtype = site.space(x.sizes[:class_dim] + x.sizes[class_dim + 1 :]), x.dtype.compute
    label = space.load(target) if x.rank > 1 else site.load(target, [0] * target.rank)
    counts, chosen, scale = _class_of(space, label, x.sizes[class_dim], weight, ignored, dtype)
    picked = widen(site.load(x, [*space.at[:class_dim], chosen, *space.at[class_dim:]]))
    loss, dims, scalar = where(counts, -picked * scale, 0), range(len(space.sizes)), site.space([])
    if reduction == NONE and x.rank > 1:
        return [space.result(loss), scalar.result(const(0, dtype))]
    total, total_weight = space.sum(loss, dims), space.sum(where(counts, scale, 0), dims)
    total = total / total_weight if reduction == MEAN else total
    return [scalar.result(total), scalar.result(total_weight)]


@rules.lowers("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(
    site: Site,
    grad: View,
    x: View,
    target: View,
    weight: Any,
    reduction: int,
    ignored: Any,
    total_weight: View,
) -> Expr:
    space, class_dim, dtype = site.space(), min(x.rank - 1, 1), x.dtype.compute
    at = [c for dim, c in enumerate(space.at) if dim != class_dim]
    label = site.load(target, at or [0] * target.rank)
    counts, chosen, scale = _class_of(space, label, x.sizes[class_dim], weight, ignored, dtype)
    upstream = widen(site.load(grad, at if reduction == NONE and at else [0] * grad.rank))
    if reduction == MEAN:
        upstream = upstream / space.read(total_weight)
    is_chosen = counts & value_of(space.at[class_dim]).eq(value_of(chosen))
    return where(is_chosen, -upstream * scale, 0)


def _broadcast(site: Site, *views: View) -> Space:
    rank = max(view.rank for view in views)
    padded = [(1,) * (rank - view.rank) + view.sizes for view in views]
    return site.space(
        [
            max(sizes, key=lambda size: (hint(size) != 1, size != 1))
            for sizes in zip(*padded, strict=True)
        ]
    )


@rules.lowers("mse_loss")
def _mse_loss(site: Site, x: View, target: View, reduction: int) -> Result:
    space, dtype = _broadcast(site, x, target), site.out.dtype
    error, dims = space.read(x, dtype) - space.read(target, dtype), range(len(space.sizes))
    if reduction == NONE:
        return space.result(error * error)
    total = (space.mean if reduction == MEAN else space.sum)(error * error, dims)
    return site.space().result(total)


@rules.lowers("mse_loss_backward")
def _mse_loss_backward(site: Site, grad: View, x: View, target: View, reduction: int) -> Expr:
    space, dtype = site.space(), site.out.dtype
    count = site.space(x.sizes).count(range(x.rank)) if reduction == MEAN else 1
    error = space.read(x, dtype) - space.read(target, dtype)
    return 2 / value_of(count, dtype.compute) * error * space.read(grad, dtype)
