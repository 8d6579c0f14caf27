"""Rarer functions of one element, written so that they neither overflow nor cancel."""

import math

from firesteel.ir.scalar import Expr, apply, where
from firesteel.lowering import pointwise
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.pointwise import Formula, is_infinite, log, log1p, sqrt
from firesteel.lowering.rules import Rules

rules = Rules()

_HUGE = 1e9  # from here on, adding 1 to a square changes nothing, even in float64


def _arc(x: Expr, excess: Expr) -> Expr:
    """log(1 + excess), which for a huge `x` is log(2x)."""
    is_huge = x > _HUGE
    logarithm = log1p(where(is_huge, x, excess))
    return where(is_huge, logarithm + math.log(2), logarithm)


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    return pointwise.copysign(_arc(size, size + x * x / (1 + sqrt(1 + x * x))), x)


def _acosh(x: Expr) -> Expr:
    return where(x < 1, math.nan, _arc(x, x - 1 + sqrt((x - 1) * (x + 1))))


def _hypot(a: Expr, b: Expr) -> Expr:
    large, small = pointwise.maximum(abs(a), abs(b)), pointwise.minimum(abs(a), abs(b))
    ratio = where(large.eq(0), large, small / large)
    return where(is_infinite(a) | is_infinite(b), math.inf, large * sqrt(1 + ratio * ratio))


def _log_add_exp2(a: Expr, b: Expr) -> Expr:
    added = log1p(apply("exp2", -abs(a - b))) * (1 / math.log(2))
    return where(is_infinite(a) & a.eq(b), a, pointwise.maximum(a, b) + added)


def _round_to(x: Expr, decimals: Expr) -> Expr:
    if not x.dtype.is_float or decimals.op != "const" or abs(decimals.number) > 30:
        raise Unsupported
    scale = 10.0 ** abs(decimals.number)
    if decimals.number < 0:
        return apply("round", x / scale) * scale
    return apply("round", x * scale) / scale


SMOOTH: dict[str, Formula] = {
    "acosh": _acosh,
    "asinh": _asinh,
    "atanh": lambda x: pointwise.copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x),
    "hypot": _hypot,
    "logaddexp2": _log_add_exp2,
    "sinc": lambda x: where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi)),
    "special_entr": lambda x: where(x < 0, -math.inf, where(x.eq(0), 0, -x * log(x))),
}

rules.update({op: pointwise.elementwise(formula) for op, formula in SMOOTH.items()})
rules["round.decimals"] = pointwise.elementwise(_round_to, stepped=True)
