"""Tensors made from nothing."""

from typing import Any

from firesteel.ir.dtypes import DType
from firesteel.ir.memory import View
from firesteel.ir.scalar import Expr, cast, value_of
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.rules import Rule, Rules
from firesteel.lowering.space import Site, number

rules = Rules()


def _refuse_pinned(options: dict[str, Any]) -> None:
    if options.get("pin_memory"):
        raise Unsupported


def _filled(fixed: int | None = None) -> Rule:
    """Without a fixed value, the op's last argument is the value."""

    def rule(site: Site, *args: Any, **options: Any) -> Expr:
        _refuse_pinned(options)
        return site.space().stored(args[-1] if fixed is None else fixed, site.out.dtype)

    return rule


rules.lowers("zeros", "zeros_like", "new_zeros", "zero")(_filled(0))
rules.lowers("ones", "ones_like", "new_ones")(_filled(1))
rules.lowers("full", "full_like", "new_full", "fill", "scalar_tensor")(_filled())


@rules.lowers("empty", "empty_like", "empty_permuted", "new_empty")
@rules.lowers("empty_strided", "new_empty_strided")
def _empty(site: Site, *_shape: Any, **options: Any) -> View:
    _refuse_pinned(options)
    buffer = site.builder.allocate(site.node.name, site.out)
    site.builder.unwritten.add(buffer)
    site.builder.uninitialised.add(buffer.storage)
    return buffer.whole


@rules.lowers("arange")
def _arange(site: Site, *bounds: Any, **options: Any) -> Expr:
    _refuse_pinned(options)
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    # Whole numbers count exactly. With fractions eager counts in double precision.
    is_whole = not any(isinstance(each, float | Expr) for each in (start, step))
    dtype = DType.int64 if is_whole or not site.out.dtype.is_float else DType.float64
    value = value_of(site.space().at[0], dtype) * number(step, dtype) + number(start, dtype)
    return cast(value, site.out.dtype)


@rules.lowers("eye")
def _eye(site: Site, *_sizes: Any, **options: Any) -> Expr:
    _refuse_pinned(options)
    row, column = site.space().at
    return cast(value_of(row).eq(value_of(column)), site.out.dtype)
