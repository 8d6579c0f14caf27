"""Logarithms: x = 2^e (1 + f), with 1 + f between the square roots of 1/2 and 2."""

import math
from fractions import Fraction

from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.math import floats
from firesteel.targets.cpu.math.coefficients import ATANH, LOG, PRECISE_ATANH
from firesteel.targets.cpu.math.constants import LN2, LN10, pieces
from firesteel.targets.cpu.math.exponential import ln2_pieces
from firesteel.targets.cpu.math.floats import horner, like, mul_add, select


def _split_normal(x: Value) -> tuple[Value, Value]:
    form, bits = floats.format_of(x), floats.to_bits(x)
    exponent = (bits - form.bits_of(math.sqrt(0.5))) >> form.mantissa
    f = floats.from_bits(bits - (exponent << form.mantissa)) - 1
    return exponent.cast("trunc", "i32").cast("sitofp", x.element), f


def _split(x: Value) -> tuple[Value, Value]:
    form = floats.format_of(x)
    is_subnormal = x < 2.0 ** (1 - form.bias)
    e, f = _split_normal(select(is_subnormal, x * 2.0**form.mantissa, x))
    return select(is_subnormal, e - form.mantissa, e), f


def _tail(f: Value) -> Value:
    """log(1 + f) - f"""
    if f.element == "float":
        return f * f * horner(f, LOG["float"])
    # log(1 + f) = 2 atanh(s), whose series is far shorter, and 2s = f - f^2/2 + s f^2/2.
    s, half_square = f / (f + 2), f * f * 0.5
    z = s * s
    return mul_add(s, mul_add(z, horner(z, ATANH["double"]), half_square), -half_square)


def _with_special_cases(x: Value, result: Value) -> Value:
    not_positive = select(x.eq(0), like(x, -math.inf), math.nan)
    return select(x <= 0, not_positive, select(x < math.inf, result, x))


def _assemble(e: Value, f: Value, tail: Value) -> Value:
    high, low = ln2_pieces(f)
    return mul_add(e, high, f + mul_add(e, low, tail))


def log(x: Value) -> Value:
    e, f = _split(x)
    return _with_special_cases(x, _assemble(e, f, _tail(f)))


def log1p(x: Value) -> Value:
    total = x + 1
    lost = (x - (total - 1)) / total  # what rounding the sum took from its logarithm
    e, f = _split_normal(total)
    return select(x.eq(0), x, _with_special_cases(total, _assemble(e, f, _tail(f) + lost)))


def _log_to_base(x: Value, log_of_base: Fraction) -> Value:
    precision = floats.format_of(x).precision
    factor, factor_low = pieces(1 / log_of_base, precision, precision)
    step, step_low = pieces(LN2 / log_of_base, precision - 11, precision)
    e, f = _split(x)
    small = mul_add(_tail(f), factor, mul_add(f, factor_low, e * step_low))
    return _with_special_cases(x, mul_add(e, step, mul_add(f, factor, small)))


def log2(x: Value) -> Value:
    return _log_to_base(x, LN2)


def log10(x: Value) -> Value:
    return _log_to_base(x, LN10)


def precise_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a double as the sum of two, good to about 64 bits."""
    e, f = _split(x)
    divisor, divisor_low = floats.exact_sum(like(f, 2), f)
    s = f / divisor
    back, back_low = floats.exact_product(s, divisor)
    s_low = ((f - back) - back_low - s * divisor_low) / divisor

    # 2 atanh(s) = 2s + s^3 (2/3 + z P(z)), with z = s^2
    z, z_low = floats.exact_product(s, s)
    cube, cube_low = floats.exact_product(z, s)
    two_thirds, two_thirds_low = pieces(Fraction(2, 3), 53, 53)
    rest = mul_add(z, horner(z, PRECISE_ATANH["double"]), two_thirds_low)
    factor, factor_low = floats.exact_sum(like(f, two_thirds), rest)
    term, low = floats.exact_product(cube, factor)
    low = mul_add(cube, factor_low, mul_add(mul_add(z_low, s, cube_low), factor, low))
    low = mul_add(s_low, horner(z, (2, 2, 2)), low)  # the derivative is 2 / (1 - z)

    ln2_high, ln2_low = ln2_pieces(x)
    high, first_error = floats.exact_sum(s * 2, term)
    high, second_error = floats.exact_sum(e * ln2_high, high)
    high, low = floats.exact_sum(high, mul_add(e, ln2_low, low + first_error + second_error))
    return _with_special_cases(x, high), low
