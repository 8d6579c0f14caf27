"""The inverse trigonometric functions."""

import math
from fractions import Fraction

from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.math import floats
from firesteel.targets.cpu.math.coefficients import ASIN, ATAN
from firesteel.targets.cpu.math.constants import PI, pieces
from firesteel.targets.cpu.math.floats import copy_sign, like, mul_add, select


def asin(x: Value) -> Value:
    is_steep, angle = _arc(x)
    return copy_sign(select(is_steep, _subtract_from(PI / 2, angle), angle), x)


def acos(x: Value) -> Value:
    is_steep, angle = _arc(x)
    steep = select(x < 0, _subtract_from(PI, angle), angle)
    return select(is_steep, steep, _subtract_from(PI / 2, copy_sign(angle, x)))


def _arc(x: Value) -> tuple[Value, Value]:
    """asin |x| up to 1/2. Beyond, where that is steep, acos |x| = 2 asin sqrt((1 - |x|) / 2)."""
    size = floats.magnitude(x)
    is_steep = size > 0.5
    square = select(is_steep, mul_add(size, -0.5, 0.5), size * size)
    leading = select(is_steep, x.function.intrinsic("sqrt", square) * 2, size)
    return is_steep, floats.odd_polynomial(leading, square, ASIN)


def atan(x: Value) -> Value:
    return copy_sign(_first_quadrant(floats.magnitude(x), like(x, 1)), x)


def atan2(y: Value, x: Value) -> Value:
    y, x = y.function.unify(y, x)
    rise, run = floats.magnitude(y), floats.magnitude(x)
    # 0/0 and inf/inf have angles too.
    on_diagonal = select(rise.eq(0), like(x, 0), math.pi / 4)
    angle = select(rise.eq(run), on_diagonal, _first_quadrant(rise, run))
    return copy_sign(select(floats.has_sign_bit(x), _subtract_from(PI, angle), angle), y)


def _first_quadrant(rise: Value, run: Value) -> Value:
    is_steep = rise > run
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    angle = floats.odd_polynomial(slope, slope * slope, ATAN)
    return select(is_steep, _subtract_from(PI / 2, angle), angle)


def _subtract_from(constant: Fraction, angle: Value) -> Value:
    precision = floats.format_of(angle).precision
    high, low = pieces(constant, precision, precision)
    return high - (angle - low)
