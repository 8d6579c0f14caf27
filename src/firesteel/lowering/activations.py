"""Activation functions, each beside its gradient."""

import math
from typing import Any

from firesteel.ir.memory import View
from firesteel.ir.scalar import Expr, apply, const, where
from firesteel.lowering import pointwise
from firesteel.lowering.pointwise import Formula, clamp, exp, log1p, sigmoid, tanh
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Site

rules = Rules()

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _normal_cdf(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y), which is cheaper
        return sigmoid(x * (2 * _GELU_SLOPE + (2 * _GELU_SLOPE * _GELU_CUBIC) * (x * x)))
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = cdf * (1 - cdf) * (2 * _GELU_SLOPE + (6 * _GELU_SLOPE * _GELU_CUBIC) * (x * x))
    else:
        density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)


def _silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


def _elu_backward(
    grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: Expr, x: Expr
) -> Expr:
    floor = alpha * scale
    slope = input_scale * where(is_result.ne(0), x + floor, floor * exp(x * input_scale))
    return grad * where(x <= 0, slope, scale)


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


SMOOTH: dict[str, Formula] = {
    "celu": lambda x, alpha: _elu(x, alpha, const(1, x.dtype), 1 / alpha),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "gelu": lambda x, approximate="none": x * _normal_cdf(x, approximate),
    "gelu_backward": _gelu_backward,
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "hardtanh": clamp,
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "mish_backward": _mish_backward,
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "relu": lambda x: pointwise.maximum(x, 0),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": _silu_backward,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
}

STEPPED: dict[str, Formula] = {
    "hardsigmoid_backward": lambda grad, x: where((x > -3) & (x < 3), grad / 6, 0),
    "hardswish_backward": lambda grad, x: where(
        x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5))
    ),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "leaky_relu_backward": lambda grad, x, slope, _is_result: where(x > 0, grad, grad * slope),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "threshold_backward": lambda grad, x, limit: where(x <= limit, 0, grad),
}

rules.update({op: pointwise.elementwise(formula) for op, formula in SMOOTH.items()})
rules.update({op: pointwise.elementwise(formula, stepped=True) for op, formula in STEPPED.items()})


@rules.lowers("glu")
def _glu(site: Site, x: View, dim: int) -> Expr:
    space, half = site.space(), site.out.sizes[dim]
    return space.read(x.narrow(dim, 0, half)) * sigmoid(space.read(x.narrow(dim, half, half)))


@rules.lowers("native_dropout_backward")
def _dropout_backward(site: Site, grad: View, mask: View, scale: Any) -> Expr:
    space, dtype = site.space(), site.out.dtype
    return space.read(grad, dtype) * (space.read(mask, dtype) * space.read(scale, dtype))
