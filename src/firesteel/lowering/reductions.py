"""Sums, extremes, variances, vector norms and softmax."""

import math
from collections.abc import Sequence
from typing import Any

from firesteel.ir.algebra import dense_strides, is_nonnegative
from firesteel.ir.dtypes import DType
from firesteel.ir.index import dot
from firesteel.ir.memory import View
from firesteel.ir.scalar import Expr, cast, const, value_of, where
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.moments import Moments, doubled_on_cpu
from firesteel.lowering.pointwise import exp, is_infinite, is_nan, log, power, sqrt, truth
from firesteel.lowering.rules import Rule, Rules
from firesteel.lowering.space import Result, Site, Space, wrap_dims

rules = Rules()
Dims = int | Sequence[int] | None


def _along(site: Site, x: View, dim: Dims) -> tuple[Space, list[int]]:
    return site.space(x.sizes), wrap_dims(dim, x.rank)


def _require_elements(space: Space, dims: list[int]) -> None:
    """Eager raises for the extreme of nothing, so where that may happen it decides."""
    if not all(is_nonnegative(space.sizes[dim] - 1) for dim in dims):
        raise Unsupported


def _accumulate(kind: str) -> Rule:
    def rule(site: Site, x: View, dim: Dims = None, *_keepdim: bool, **_dtype: Any) -> Result:
        space, dims = _along(site, x, dim)
        value = space.read(x, site.out.dtype)
        if value.dtype is DType.bool:
            total = space.reduce("any" if kind == "sum" else "all", value, dims)
        else:
            total = space.mean(value, dims) if kind == "mean" else space.reduce(kind, value, dims)
        return space.without(dims).result(total)

    return rule


def _logical(kind: str) -> Rule:
    def rule(site: Site, x: View, dim: Dims = None, _keepdim: bool = False) -> Result:
        space, dims = _along(site, x, dim)
        dims = [] if dim == [] else dims
        return space.without(dims).result(space.reduce(kind, truth(space.load(x)), dims))

    return rule


def _extreme_of(space: Space, kind: str, value: Expr, dims: list[int]) -> Expr:
    _require_elements(space, dims)
    if value.dtype is DType.bool:
        kind = "any" if kind == "max" else "all"
    return space.reduce(kind, value, dims)


def _extreme(kind: str) -> Rule:
    def rule(site: Site, x: View, dim: Dims = None, _keepdim: bool = False) -> Result:
        space, dims = _along(site, x, dim)
        return space.without(dims).result(_extreme_of(space, kind, space.read(x), dims))

    return rule


def _extreme_and_position(kind: str) -> Rule:
    def rule(site: Site, x: View, dim: Dims = None, _keepdim: bool = False) -> list[Result]:
        space, dims = _along(site, x, dim)
        value = space.exact(x, x.dtype)
        best = _extreme_of(space, kind, value, dims)
        position = dot([space.at[d] for d in dims], dense_strides([x.sizes[d] for d in dims]))
        # A NaN anywhere makes `best` NaN, which equals nothing, so then the first NaN wins.
        candidate = where(value.eq(best) | is_nan(value), value_of(position), DType.int64.highest)
        rest = space.without(dims)
        return [rest.result(best), rest.result(space.reduce("min", candidate, dims))]

    return rule


def _position(kind: str) -> Rule:
    return lambda *args: _extreme_and_position(kind)(*args)[1]


for _kind in ("sum", "mean", "prod"):
    rules[_kind] = _accumulate(_kind)
for _kind in ("any", "all"):
    rules[_kind] = _logical(_kind)
for _kind in ("max", "min"):
    rules[f"a{_kind}"] = rules[f"{_kind}.default"] = _extreme(_kind)
    rules[f"{_kind}.dim"] = _extreme_and_position(_kind)
    rules[f"arg{_kind}"] = _position(_kind)


@rules.lowers("aminmax")
def _aminmax(site: Site, x: View, dim: Dims, keepdim: bool) -> list[Result]:
    return [_extreme(kind)(site, x, dim) for kind in ("min", "max")]


@rules.lowers("var_mean.correction", "std_mean.correction", "var.correction", "std.correction")
def _variance(site: Site, x: View, dim: Dims, correction: Any, keepdim: bool) -> Any:
    space, dims = _along(site, x, dim)
    moments = Moments(space, space.read(x), dims, doubled_on_cpu(space, x.dtype.compute))
    spread, rest = moments.variance(1 if correction is None else correction), space.without(dims)
    result = rest.result(sqrt(spread) if site.node.op.startswith("std") else spread)
    return [result, rest.result(moments.mean)] if len(site.outs) == 2 else result


@rules.lowers("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def _vector_norm(
    site: Site, x: View, order: Any, dim: Dims = None, *_keepdim: Any, **_dtype: Any
) -> Result:
    if not isinstance(order, int | float):
        raise Unsupported
    space, dims = _along(site, x, dim)
    size = abs(space.read(x, site.out.dtype))
    if math.isinf(order):
        norm = _extreme_of(space, "max" if order > 0 else "min", size, dims)
    elif order == 0:
        norm = space.sum(cast(size.ne(0), size.dtype), dims)
    elif space.count(dims) == 1:  # As in eager mode, no power can overflow.
        norm = size
    else:
        total = space.sum(power(size, const(order, size.dtype)), dims)
        norm = power(total, const(1 / order, size.dtype))
    return space.without(dims).result(norm)


@rules.lowers("logsumexp")
def _logsumexp(site: Site, x: View, dim: Dims, _keepdim: bool) -> Result:
    space, dims = _along(site, x, dim)
    value = space.read(x, site.out.dtype)
    peak = space.reduce("max", value, dims)
    peak = where(is_infinite(peak), 0, peak)
    return space.without(dims).result(log(space.sum(exp(value - peak), dims)) + peak)


@rules.lowers("_softmax", "_safe_softmax")
def _softmax(site: Site, x: View, dim: int, _widening: Any) -> Result:
    space, dims = _along(site, x, dim)
    value = space.read(x, site.out.dtype)
    peak = space.reduce("max", value, dims)
    weight = exp(value - peak)
    share = weight * space.keep(1 / space.sum(weight, dims))
    if site.node.family == "_safe_softmax":
        share = where(peak.eq(-math.inf), 0, share)
    return space.result(share)


@rules.lowers("_softmax_backward_data")
def _softmax_backward(site: Site, grad: View, output: View, dim: int, _dtype: Any) -> Result:
    space, dims = _along(site, grad, dim)
    upstream, share = space.read(grad), space.read(output)
    return space.result(share * (upstream - space.sum(upstream * share, dims)))
