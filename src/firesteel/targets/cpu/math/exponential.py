"""Exponentials and hyperbolic functions: x = n ln 2 + r, so e^x = 2^n e^r with a small r."""

import math
from dataclasses import dataclass

from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.math.coefficients import EXP, EXP2, EXPM1
from firesteel.targets.cpu.math.constants import LN2, pieces
from firesteel.targets.cpu.math.floats import (
    at_most,
    clamp,
    copy_sign,
    exact_sum,
    format_of,
    from_bits,
    horner,
    like,
    magnitude,
    mul_add,
    select,
    to_bits,
)

_LN2 = math.log(2)


@dataclass(frozen=True)
class _Exponent:
    """An integer `n`, and a float whose low bits hold `n + offset`."""

    n: Value
    packed: Value


def _nearest(x: Value, factor: float, offset: int) -> _Exponent:
    rounder = format_of(x).rounder + offset
    packed = mul_add(x, factor, rounder)
    return _Exponent(packed - rounder, packed)


def ln2_pieces(x: Value) -> tuple[float, ...]:
    """The first is short enough that its product with any exponent is exact."""
    form = format_of(x)
    return pieces(LN2, form.precision - form.bias.bit_length() - 1, form.precision)


def _reduce(x: Value, offset: int) -> tuple[_Exponent, Value]:
    exponent = _nearest(x, 1 / _LN2, offset)
    high, low = ln2_pieces(x)
    return exponent, mul_add(exponent.n, -low, mul_add(exponent.n, -high, x))


def _scale(x: Value, exponent: _Exponent) -> Value:
    """x 2^n, rounded once, for an n within twice the bias and packed with that offset.

    The lowest n multiplies by zero, which spares -inf (a masked score) the slow underflow.
    """
    function, form = x.function, format_of(x)
    if x.lanes and x.lanes * form.width % 512 == 0 and "avx512f" in function.module.features:
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if form.width == 32 else 'pd'}.512"

        def scale(x: Value, n: Value) -> Value:
            mask = function.emit(f"bitcast {n.ne(-2 * form.bias)} to i{x.lanes}", f"i{x.lanes}")
            usual_rounding = function.constant(4, "i32")
            return function.call(name, x.element, x.lanes, x, n, like(x, 0), mask, usual_rounding)

        return function.in_pieces(512 // form.width, scale, x, exponent.n)
    both = to_bits(exponent.packed)
    half = function.binary("lshr", both, 1)
    return x * from_bits(half << form.mantissa) * from_bits((both - half) << form.mantissa)


def _power_of_two(exponent: _Exponent) -> Value:
    """The float whose exponent field is `n + offset`."""
    return from_bits(to_bits(exponent.packed) << format_of(exponent.n).mantissa)


def _within_scale(x: Value) -> Value:
    limit = 2 * format_of(x).bias * _LN2
    return clamp(x, -limit, limit)


def exp(x: Value) -> Value:
    exponent, r = _reduce(_within_scale(x), 2 * format_of(x).bias)
    return _scale(horner(r, (1, 1, *EXP[x.element])), exponent)


def exp_of_nonpositive(x: Value) -> Value:
    """For a softmax. It is 0 where the result would be subnormal, which is slow to multiply."""
    lowest = (2 - format_of(x).bias) * _LN2
    exponent, r = _reduce(select(x < lowest, lowest, x), format_of(x).bias)
    return select(x < lowest, 0, horner(r, (1, 1, *EXP[x.element])) * _power_of_two(exponent))


def exp_of_sum(high: Value, low: Value) -> Value:
    """e^(high + low) for a tiny `low`, so precisely that a representable result comes out exact."""
    x = _within_scale(high)
    exponent = _nearest(x, 1 / _LN2, 2 * format_of(x).bias)
    ln2_high, ln2_low = ln2_pieces(x)
    low = mul_add(exponent.n, -ln2_low, select(x.eq(high), low, 0))
    r, r_error = exact_sum(mul_add(exponent.n, -ln2_high, x), low)
    head, head_error = exact_sum(like(r, 1), r)
    tail = mul_add(r * r, horner(r, EXPM1[x.element]), mul_add(r_error, head, head_error))
    return _scale(head + tail, exponent)


def exp2(x: Value) -> Value:
    limit = 2 * format_of(x).bias
    x = clamp(x, -limit, limit)
    exponent = _nearest(x, 1, limit)
    return _scale(horner(x - exponent.n, (1, *EXP2[x.element])), exponent)


def moderate_expm1(x: Value, halvings: int = 0) -> Value:
    """(e^x - 1) / 2^halvings, where 2^(n - halvings) is a normal number."""
    exponent, r = _reduce(x, format_of(x).bias - halvings)
    small = mul_add(r * r, horner(r, EXPM1[x.element]), r)
    scale = _power_of_two(exponent)
    return mul_add(scale, small, scale - 0.5**halvings)


def _unless_tiny(x: Value, result: Value) -> Value:
    """Keeps the sign of zero, and the last bits of subnormals, for a function that is x near 0."""
    return select(magnitude(x) < 0.25 * 0.5 ** format_of(x).precision, x, result)


def expm1(x: Value) -> Value:
    overflowing = (format_of(x).bias + 1.25) * _LN2
    return _unless_tiny(x, moderate_expm1(clamp(x, -50, overflowing), halvings=1) * 2)


def sinh(x: Value) -> Value:
    # With h = (e^x - 1) / 2, sinh x = h + h / (2h + 1). It is finite for a little longer than e^x.
    overflowing = (format_of(x).bias + 2.25) * _LN2
    half = moderate_expm1(at_most(magnitude(x), overflowing), halvings=2) * 2
    bounded = at_most(half, 1e30)
    return _unless_tiny(x, copy_sign(half + bounded / mul_add(bounded, 2, 1), x))


def cosh(x: Value) -> Value:
    exponent, r = _reduce(_within_scale(magnitude(x)), 2 * format_of(x).bias)
    half = _scale(horner(r, (1, 1, *EXP[x.element])) * 0.5, exponent)
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    grown = moderate_expm1(at_most(magnitude(x), 20) * 2)
    return copy_sign(grown / (grown + 2), x)
