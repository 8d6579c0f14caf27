"""Ops that compute each element from the same element of their broadcast operands."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Poly
from firesteel.ir.memory import View
from firesteel.ir.scalar import (
    DIVISION_BY_ZERO,
    FALSE,
    MATH,
    Expr,
    apply,
    cast,
    check,
    const,
    where,
)
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Site, widen

rules = Rules()
Formula = Callable[..., Expr]

exp, log, log1p, tanh = (partial(apply, op) for op in ("exp", "log", "log1p", "tanh"))
sqrt, rsqrt, floor, trunc = (partial(apply, op) for op in ("sqrt", "rsqrt", "floor", "trunc"))
copysign, maximum, minimum = (partial(apply, op) for op in ("copysign", "max", "min"))


def is_nan(x: Expr) -> Expr:
    return x.ne(x) if x.dtype.is_float else FALSE


def is_infinite(x: Expr) -> Expr:
    return abs(x).eq(math.inf) if x.dtype.is_float else FALSE


def truth(x: Expr) -> Expr:
    return cast(x, DType.bool)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def sign(x: Expr) -> Expr:
    return x if x.dtype is DType.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def clamp(x: Expr, low: Any = None, high: Any = None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    span = end - start
    return where(abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


def _rounding(op: str) -> Formula:
    return lambda x: apply(op, x) if x.dtype.is_float else x


def _nonzero(divisor: Expr) -> Expr:
    if divisor.op == "const" and divisor.number:
        return divisor
    return check(divisor, divisor.ne(0), DIVISION_BY_ZERO)


def _differ_in_sign(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


def fmod(a: Expr, b: Expr) -> Expr:
    return apply("fmod", a, b) if a.dtype.is_float else apply("rem", a, _nonzero(b))


def remainder(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    return where(_differ_in_sign(rest, b), rest + b, rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    too_high = cast(_differ_in_sign(rest, b), a.dtype)
    if not a.dtype.is_float:
        return apply("quot", a, _nonzero(b)) - too_high
    # Flooring `a / b` is wrong where that quotient has been rounded up to a whole number.
    quotient = (a - rest) / b - too_high
    whole = floor(quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(quotient.eq(0), copysign(0, a / b), whole))


def divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    if rounding_mode == "trunc":
        return trunc(a / b) if a.dtype.is_float else apply("quot", a, _nonzero(b))
    return a / b


def power(base: Expr, exponent: Expr) -> Expr:
    known = exponent.number if exponent.op == "const" else None
    if base.dtype is DType.bool or (base.dtype.is_integer and not 0 <= (known or -1) <= 16):
        raise Unsupported
    if known == 0:
        return const(1, base.dtype)
    if base.dtype.is_integer or known in (1, 2, 3):
        return reduce(Expr.__mul__, [base] * int(known or 0))
    if known in (-1, -2):
        return 1 / power(base, const(-known, base.dtype))
    if known in (0.5, -0.5):
        return sqrt(base) if known > 0 else rsqrt(base)
    return apply("pow", base, exponent)


def _shift(op: str) -> Formula:
    def shifted(x: Expr, count: Expr) -> Expr:
        if not x.dtype.is_integer:
            raise Unsupported
        bits = 8 * x.dtype.size
        if count.op == "const" and 0 <= count.number < bits:
            return apply(op, x, count)
        beyond = apply(op, x, bits - 1) if op == "shr" and x.dtype.is_signed else 0
        return where((count >= 0) & (count < bits), apply(op, x, count & (bits - 1)), beyond)

    return shifted


def _signbit(x: Expr) -> Expr:
    return (copysign(1, x) if x.dtype.is_float else x) < 0


def _times_log(logarithm: Formula) -> Formula:
    return lambda x, y: where(is_nan(y), y, where(x.eq(0), 0, x * logarithm(y)))


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    return where(is_infinite(a) & a.eq(b), a, maximum(a, b) + log1p(exp(-abs(a - b))))


# Computed in the result's type, which PyTorch's own promotion has chosen.
ARITHMETIC: dict[str, Formula] = {
    **{name: partial(apply, name) for name in MATH | {"sqrt", "rsqrt", "neg", "copysign"}},
    "abs": lambda x: abs(x) if x.dtype.is_float or x.dtype.is_signed else x,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "bitwise_and": Expr.__and__,
    "bitwise_left_shift": _shift("shl"),
    "bitwise_not": Expr.__invert__,
    "bitwise_or": Expr.__or__,
    "bitwise_right_shift": _shift("shr"),
    "bitwise_xor": Expr.__xor__,
    "__lshift__": _shift("shl"),
    "__rshift__": _shift("shr"),
    "clamp": clamp,
    "clamp_max": minimum,
    "clamp_min": maximum,
    "deg2rad": lambda x: x * (math.pi / 180),
    "div": divide,
    "fmax": lambda a, b: where(is_nan(a) | (a < b), b, a),
    "fmin": lambda a, b: where(is_nan(a) | (b < a), b, a),
    "lerp": lerp,
    "logaddexp": _log_add_exp,
    "maximum": maximum,
    "minimum": minimum,
    "mul": Expr.__mul__,
    "pow": power,
    "prims_fma": lambda a, b, c: a * b + c,  # Dynamo writes some in-place updates with it
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: 1 / x,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "special_xlog1py": _times_log(log1p),
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "xlogy": _times_log(log),
}

# The same, for ops with jumps, where a 16-bit operand must be rounded as eager rounds it.
STEPPED: dict[str, Formula] = {
    **{name: _rounding(name) for name in ("ceil", "floor", "trunc")},
    "div.Scalar_mode": divide,
    "floor_divide": floor_divide,
    "fmod": fmod,
    "frac": lambda x: x - trunc(x),
    "remainder": remainder,
    "round.default": _rounding("round"),
    "sgn": sign,
    "sign": sign,
}

# Computed in the type that the operands promote to.
PREDICATES: dict[str, Formula] = {
    "eq": Expr.eq,
    "ge": Expr.__ge__,
    "gt": Expr.__gt__,
    "isinf": is_infinite,
    "isnan": is_nan,
    "isneginf": lambda x: is_infinite(x) & (x < 0),
    "isposinf": lambda x: is_infinite(x) & (x > 0),
    "le": Expr.__le__,
    "logical_and": lambda a, b: truth(a) & truth(b),
    "logical_not": lambda x: ~truth(x),
    "logical_or": lambda a, b: truth(a) | truth(b),
    "logical_xor": lambda a, b: truth(a) ^ truth(b),
    "lt": Expr.__lt__,
    "ne": Expr.ne,
    "signbit": _signbit,
}


def elementwise(formula: Formula, stepped: bool = False) -> Callable[..., Expr]:
    """A rule that hands `formula` its tensors and numbers as expressions, and the rest as is."""

    def rule(site: Site, *args: Any, **kwargs: Any) -> Expr:
        space, dtype = site.space(), site.out.dtype

        def operand(value: Any) -> Any:
            if isinstance(value, View) and dtype.is_narrow and not value.rank and space.sizes:
                return space.read(value, dtype.compute)  # like a number, it keeps its precision
            if isinstance(value, View) and stepped:
                return space.exact(value, dtype)
            if value is None or isinstance(value, str):
                return value
            return space.read(value, dtype)

        return formula(*map(operand, args), **{k: operand(v) for k, v in kwargs.items()})

    return rule


def _stand_in(operand: Any) -> Any:
    """Something that promotes as `operand` does."""
    if isinstance(operand, View):
        dtype = getattr(torch, operand.dtype.name)
        return torch.empty([1] * min(operand.rank, 1), dtype=dtype, device="meta")
    if isinstance(operand, Expr):
        return 0.0 if operand.dtype.is_float else 0 if operand.dtype.is_integer else False
    return 0 if isinstance(operand, Poly) else operand


def _promoted(first: Any, second: Any = None) -> DType:
    if second is None or (isinstance(second, View) and second.dtype is first.dtype):
        return first.dtype
    name = str(torch.result_type(_stand_in(first), _stand_in(second))).removeprefix("torch.")
    if name not in DType.__members__:
        raise Unsupported
    return DType[name]


def _predicate(formula: Formula) -> Callable[..., Expr]:
    def rule(site: Site, *operands: Any) -> Expr:
        space, dtype = site.space(), _promoted(*operands)
        return formula(*(space.exact(operand, dtype) for operand in operands))

    return rule


rules.update({op: elementwise(formula) for op, formula in ARITHMETIC.items()})
rules.update({op: elementwise(formula, stepped=True) for op, formula in STEPPED.items()})
rules.update({op: _predicate(formula) for op, formula in PREDICATES.items()})


@rules.lowers("div.Tensor_mode")
def _divide_and_round(site: Site, a: Any, b: Any, rounding_mode: str | None) -> Expr:
    dtype = site.out.dtype
    if rounding_mode == "trunc" and dtype.is_narrow and isinstance(b, View) and b.rank:
        # Eager truncates a quotient that it has rounded already, except by a single number.
        quotient = elementwise(divide, stepped=True)(site, a, b)
        return trunc(cast(cast(quotient, dtype), dtype.compute))
    return elementwise(divide, stepped=True)(site, a, b, rounding_mode)


@rules.lowers("where.self")
def _where(site: Site, condition: View, chosen: Any, otherwise: Any) -> Expr:
    space, dtype = site.space(), site.out.dtype
    mask = truth(space.load(condition))
    a, b = space.stored(chosen, dtype), space.stored(otherwise, dtype)
    # Choosing between widened values lets the arithmetic on either side skip its rounding.
    return where(mask, widen(a), widen(b)) if dtype.size == 2 else where(mask, a, b)


@rules.lowers("masked_fill")
def _masked_fill(site: Site, x: View, mask: View, value: Any) -> Expr:
    is_number = isinstance(value, int | float) and math.isfinite(value)
    if is_number and x.dtype is DType.float16 and abs(value) > torch.finfo(torch.float16).max:
        raise Unsupported  # ATen raises, where an infinity would become NaN in the next softmax.
    return _where(site, mask, value, x)


@rules.lowers("nan_to_num")
def _nan_to_num(site: Site, x: View, nan: Any, posinf: Any, neginf: Any) -> Expr:
    space = site.space()
    value = space.exact(x, x.dtype)
    if not x.dtype.is_float:
        return value
    largest = torch.finfo(getattr(torch, x.dtype.name)).max
    cases = [
        (is_nan(value), 0 if nan is None else nan),
        (value.eq(math.inf), largest if posinf is None else posinf),
        (value.eq(-math.inf), -largest if neginf is None else neginf),
    ]
    for applies, replacement in cases:
        value = where(applies, space.read(replacement, x.dtype), value)
    return value
