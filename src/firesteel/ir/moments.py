"""A row's mean and M2 as plain sums: the corrected two-pass method, around a pivot.

Each sum is of distances from a number inside the data, and never of the data itself. So constant
data of any size gives sums of exactly zero, and a large offset costs no precision.
"""

import math
from collections.abc import Sequence

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, points_in
from firesteel.ir.scalar import TRUE, Expr, Operand, apply, reduce, where
from firesteel.ir.sweeps import first_in_row

# In a row this short no term is far enough out to repay a third sum, whose join costs most there.
_SHORT_ROW = 512


def finite_or(value: Expr, otherwise: Operand) -> Expr:
    return where(abs(value) < math.inf, value, otherwise)


def mean_and_m2(
    term: Expr, inner: Sequence[Atom], count: Expr, weight: Operand = 1, exists: Expr = TRUE
) -> tuple[Expr, Expr]:
    """A term stands for `weight` points, or for none unless it `exists`. They add up to `count`."""

    def total(value: Expr) -> Expr:
        return reduce("sum", where(exists, value * weight, 0))

    share, pivot = 1 / count, finite_or(first_in_row(term, inner), 0)
    # The pivot may be an outlier. Only a widened term has the digits to make up for that.
    is_widened = term.op == "cast" and term.args[0].dtype is DType.float32
    centre = pivot if is_widened else pivot + total((term - pivot) * share)
    distance = term - centre
    squares, drift = total(distance * distance), total(distance)
    mean, excess = centre + drift * share, drift * (drift * share)
    if is_widened:
        return mean, apply("max", squares - excess, 0)
    if isinstance(length := points_in(inner), int) and length <= _SHORT_ROW:
        return centre, squares
    # Where the sums overflow, the mean stays finite and the M2 is infinite, and not NaN.
    return finite_or(mean, centre), apply("max", squares - finite_or(excess, 0), 0)
