"""The mean and the variance that statistics and norms share. Both are exact for constant data."""

import math
from collections.abc import Collection
from typing import Any

from firesteel.ir.algebra import Substitution
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Poly
from firesteel.ir.moments import finite_or
from firesteel.ir.scalar import Expr, cast, const, reduce, rewrite, value_of
from firesteel.lowering.space import UNROLLED_REDUCTION, Space


def doubled_on_cpu(space: Space, stored: DType) -> DType:
    """The type in which some of eager's kernels gather statistics."""
    is_doubled = space.site.device.kind == "cpu" and stored is DType.float32
    return DType.float64 if is_doubled else stored.compute


class Moments:
    """Of `value` over `dims`, gathered in `dtype`. The mean comes back in the value's type."""

    def __init__(self, space: Space, value: Expr, dims: Collection[int], dtype: DType) -> None:
        self._space, self._dims, self._terms = space, dims, cast(value, dtype)
        rest, inner, count = space.without(dims), space.axes(dims), space.count(dims)
        if isinstance(count, Poly) or count > UNROLLED_REDUCTION:
            # A stage of this form is left for `split_reductions` to spell, together with the M2.
            mean = reduce("sum", self._terms) / value_of(count, dtype)
            self.mean = rest.stage(cast(mean, value.dtype), inner)
        else:
            (first,) = rewrite([self._terms], Substitution(dict.fromkeys(inner, 0)))
            pivot = finite_or(first, 0) if count else const(math.nan, dtype)
            self._terms -= pivot
            mean = pivot + space.sum(self._terms * (1 / value_of(count, dtype)), dims)
            self.mean = rest.keep(cast(mean, value.dtype))

    def variance(self, correction: Any = 0) -> Expr:
        return self._space.variance(self._terms, self._dims, correction)
