"""Layer, RMS, group and batch norm, with their gradients."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from firesteel.ir.algebra import floor_divide
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index
from firesteel.ir.memory import View
from firesteel.ir.scalar import Expr, cast, const, value_of, where
from firesteel.lowering.moments import Moments, doubled_on_cpu
from firesteel.lowering.pointwise import rsqrt
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Result, Site, Space

rules = Rules()
Results = list[Result]


class Norm:
    """The input of a norm, the dimensions that its statistics cover and those of its weights."""

    def __init__(self, site: Site, x: View, reduced: Collection[int], weighted: Sequence[int]):
        self.space: Space = site.space(x.sizes)
        self.x = self.space.read(x)
        self.dtype: DType = self.x.dtype
        self.reduced, self.weighted = list(reduced), list(weighted)
        self.unweighted = [dim for dim in range(x.rank) if dim not in weighted]
        self.per_group = self.space.without(self.reduced)
        self.per_weight = self.space.without(self.unweighted)

    def read(self, operand: Any, dims: Sequence[int] | None = None) -> Expr:
        if isinstance(operand, View) and operand.dtype.compute is self.dtype:
            return self.space.read(operand, dims=dims)
        return self.space.read(operand, self.dtype, dims)

    def weight(self, weight: View | None) -> Expr:
        return const(1, self.dtype) if weight is None else self.read(weight, self.weighted)

    def affine(self, value: Expr, weight: View | None, bias: View | None) -> Expr:
        value = value * self.weight(weight)
        return value if bias is None else value + self.weight(bias)

    def inverse_deviation(self, variance: Expr, eps: Any) -> Expr:
        inverse = rsqrt(variance + self.space.read(eps, variance.dtype))
        return self.space.keep(cast(inverse, self.dtype))

    def moments(self, dtype: DType | None = None) -> Moments:
        return Moments(self.space, self.x, self.reduced, dtype or self.dtype)

    def share(self, total: Expr) -> Expr:
        return self.space.keep(total / value_of(self.space.count(self.reduced), self.dtype))


def _over_last(site: Site, x: View, shape: Sequence[Index]) -> Norm:
    dims = range(x.rank - len(shape), x.rank)
    return Norm(site, x, dims, dims)


@rules.lowers("native_layer_norm")
def _layer_norm(site: Site, x: View, shape: Any, weight: Any, bias: Any, eps: Any) -> Results:
    norm = _over_last(site, x, shape)
    moments = norm.moments()
    mean, scale = moments.mean, norm.inverse_deviation(moments.variance(), eps)
    output = norm.space.result(norm.affine((norm.x - mean) * scale, weight, bias))
    return [output, norm.per_group.result(mean), norm.per_group.result(scale)]


@rules.lowers("native_layer_norm_backward")
def _layer_norm_backward(
    site: Site, grad: View, x: View, shape: Any, mean: View, scale: View, weight: Any, *_: Any
) -> Results:
    norm = _over_last(site, x, shape)
    space, upstream, inverse = norm.space, norm.read(grad), norm.read(scale)
    normal, scaled = (norm.x - norm.read(mean)) * inverse, upstream * norm.weight(weight)
    drift = space.mean(scaled, norm.reduced) + normal * space.mean(scaled * normal, norm.reduced)
    return [
        space.result((scaled - drift) * inverse),
        norm.per_weight.result(space.sum(upstream * normal, norm.unweighted)),
        norm.per_weight.result(space.sum(upstream, norm.unweighted)),
    ]


@rules.lowers("_fused_rms_norm")
def _rms_norm(site: Site, x: View, shape: Any, weight: Any, eps: Any) -> Results:
    norm = _over_last(site, x, shape)
    if eps is None:
        eps = torch.finfo(getattr(torch, norm.dtype.name)).eps
    scale = norm.inverse_deviation(norm.space.mean(norm.x * norm.x, norm.reduced), eps)
    return [
        norm.space.result(norm.affine(norm.x * scale, weight, None)),
        norm.per_group.result(scale),
    ]


@rules.lowers("_fused_rms_norm_backward")
def _rms_norm_backward(
    site: Site, grad: View, x: View, shape: Any, scale: View, weight: Any, _wanted: Any
) -> Results:
    norm = _over_last(site, x, shape)
    space, upstream, inverse = norm.space, norm.read(grad), norm.read(scale)
    normal, scaled = norm.x * inverse, upstream * norm.weight(weight)
    return [
        space.result((scaled - normal * space.mean(scaled * normal, norm.reduced)) * inverse),
        norm.per_weight.result(space.sum(upstream * normal, norm.unweighted)),
    ]


def _in_groups(view: Any, dim: int, groups: Index) -> Any:
    return view and view.unflatten(dim, groups, floor_divide(view.sizes[dim], groups))


def _over_groups(site: Site, x: View, groups: Index) -> Norm:
    return Norm(site, _in_groups(x, 1, groups), range(2, x.rank + 1), [1, 2])


@rules.lowers("native_group_norm")
def _group_norm(site: Site, x: View, weight: Any, bias: Any, *sizes_and_eps: Any) -> Results:
    *_, groups, eps = sizes_and_eps
    norm = _over_groups(site, x, groups)
    moments = norm.moments()
    # As in eager, an `eps` too small for float32 still counts on the CPU.
    variance = cast(moments.variance(), doubled_on_cpu(norm.space, norm.dtype))
    mean, scale = moments.mean, norm.inverse_deviation(variance, eps)
    weight, bias = _in_groups(weight, 0, groups), _in_groups(bias, 0, groups)
    output = norm.space.result(norm.affine((norm.x - mean) * scale, weight, bias), reshaped=True)
    return [output, norm.per_group.result(mean), norm.per_group.result(scale)]


@rules.lowers("native_group_norm_backward")
def _group_norm_backward(
    site: Site, grad: View, x: View, mean: View, scale: View, weight: Any, *sizes_and_mask: Any
) -> Results:
    groups = sizes_and_mask[-2]
    norm = _over_groups(site, x, groups)
    space, pixels = norm.space, norm.reduced[1:]
    upstream, inverse = norm.read(_in_groups(grad, 1, groups)), norm.read(scale, [0, 1])
    normal = (norm.x - norm.read(mean, [0, 1])) * inverse
    gain = norm.weight(_in_groups(weight, 0, groups))
    # One pass over the pixels gives the sums for each channel. All else is made from those.
    plain, tilted = space.sum(upstream, pixels), space.sum(upstream * normal, pixels)
    channels = space.without(pixels)
    shift, tilt = (norm.share(channels.sum(total * gain, [2])) for total in (plain, tilted))
    return [
        space.result((upstream * gain - shift - normal * tilt) * inverse, reshaped=True),
        norm.per_weight.result(channels.sum(tilted, [0]), reshaped=True),
        norm.per_weight.result(channels.sum(plain, [0]), reshaped=True),
    ]


def _over_batch(site: Site, x: View) -> Norm:
    return Norm(site, x, [0, *range(2, x.rank)], [1])


@rules.lowers("_native_batch_norm_legit_functional")
def _batch_norm(
    site: Site,
    x: View,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Results:
    norm = _over_batch(site, x)
    running = [norm.weight(each) for each in (running_mean, running_variance) if each is not None]
    if training:
        wide = doubled_on_cpu(norm.space, x.dtype)
        moments = norm.moments(wide)
        inverse = cast(rsqrt(moments.variance() + norm.space.read(eps, wide)), norm.dtype)
        # Eager gives a scale of 0 where there is neither a variance nor an `eps`.
        mean, scale = moments.mean, norm.space.keep(where(inverse.eq(math.inf), 0, inverse))
        rate, seen = norm.space.read(momentum, wide), [cast(mean, wide), moments.variance(1)]
        pairs = zip(running, seen, strict=False)
        running = [rate * new + (1 - rate) * cast(old, wide) for old, new in pairs]
    else:
        mean, scale = running[0], norm.inverse_deviation(running[1], eps)
    gain = norm.space.keep(scale * norm.weight(weight))
    output = norm.space.result(norm.affine((norm.x - mean) * gain, None, bias))
    return [output, *map(norm.per_weight.result, [mean, scale, *running])][: len(site.outs)]


@rules.lowers("_native_batch_norm_legit_no_training")
def _batch_norm_frozen(site: Site, *args: Any) -> Results:
    *tensors, momentum, eps = args
    return _batch_norm(site, *tensors, False, momentum, eps)  # type: ignore[call-arg]


@rules.lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_untracked(site: Site, x: View, weight: Any, bias: Any, *settings: Any) -> Results:
    return _batch_norm(site, x, weight, bias, None, None, *settings)


@rules.lowers("native_batch_norm_backward")
def _batch_norm_backward(
    site: Site,
    grad: View,
    x: View,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    saved_mean: Any,
    saved_scale: Any,
    training: bool,
    eps: Any,
    _wanted: Any,
) -> Results:
    norm = _over_batch(site, x)
    if training:
        mean, scale = norm.weight(saved_mean), norm.weight(saved_scale)
    else:
        mean = norm.weight(running_mean)
        scale = norm.inverse_deviation(norm.weight(running_variance), eps)
    space, upstream, normal = norm.space, norm.read(grad), (norm.x - mean) * scale
    plain, tilted = space.sum(upstream, norm.reduced), space.sum(upstream * normal, norm.reduced)
    if training:
        upstream = upstream - norm.share(plain) - normal * norm.share(tilted)
    return [
        space.result(upstream * (scale * norm.weight(weight))),
        norm.per_weight.result(tilted),
        norm.per_weight.result(plain),
    ]
