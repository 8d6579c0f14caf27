"""C's `fmod`, which is exact."""

import math

from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.math import floats
from firesteel.targets.cpu.math.floats import like, mul_add, redo_lanes, select


def fmod(x: Value, y: Value) -> Value:
    x, y = x.function.unify(x, y)
    a, b = floats.magnitude(x), floats.magnitude(y)
    needs_division = (a >= b) & (a < math.inf) & (b > 0)
    if floats.has_fma(x):
        # The nearest whole quotient is right or one too large, and one rounding loses nothing.
        all_whole, quotient = 2.0 ** floats.format_of(x).mantissa, a / b
        rest = mul_add((quotient + all_whole) - all_whole, -b, a)
        rest = select(rest < 0, rest + b, rest)
        needs_division &= quotient >= all_whole
    else:
        rest = like(x, math.nan)
    (rest,) = redo_lanes(needs_division, _long_division, [a, b], [select(a < b, a, rest)])
    return floats.copy_sign(rest, x)


def _long_division(a: Value, b: Value) -> list[Value]:
    function = a.function
    (a_exponent, a_digits), (b_exponent, b_digits) = _as_integers(a), _as_integers(b)
    rest = function.variable(function.binary("urem", a_digits, b_digits))
    with function.loop(0, (a_exponent - b_exponent).cast("sext", "i64")):
        doubled = rest.get() << 1
        rest.set(select(doubled < b_digits, doubled, doubled - b_digits))
    last_place = b / b_digits.cast("sitofp", b.element)
    return [rest.get().cast("sitofp", b.element) * last_place]


def _as_integers(x: Value) -> tuple[Value, Value]:
    """The exponent and the digits of a positive number, which may be subnormal."""
    mantissa, bits = floats.format_of(x).mantissa, floats.to_bits(x)
    exponent = x.function.intrinsic("smax", bits >> mantissa, 1) - 1
    return exponent, bits - (exponent << mantissa)
