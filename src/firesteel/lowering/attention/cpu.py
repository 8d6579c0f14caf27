"""A CPU's `scaled_dot_product_attention` and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firesteel.ir.algebra import (
    Substitution,
    ceil_divide,
    dense_strides,
    floor_divide,
    minimum,
    within,
)
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, hint
from firesteel.ir.kinds.attention import Blocks, MaskBlocking
from firesteel.ir.memory import View
from firesteel.ir.scalar import Expr, apply, holds, rewrite, under, value_of, where
from firesteel.lowering import cpu_products
from firesteel.lowering.attention import kernels
from firesteel.lowering.attention.kernels import (
    AttentionShape,
    Lists,
    Operands,
    Pair,
    Scoring,
    Softmax,
)
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Site

rules = Rules()

MOST_QUERIES = 4  # for which no tile is worth packing
CAUSAL_BLOCK = 64
SHORT_PART, LONG_PART = 128, 512  # of the keys, for one thread at a time


@rules.lowers("_scaled_dot_product_flash_attention_for_cpu")
def _forward(
    site: Site, query: View, key: View, value: View, *flags: Any, attn_mask: View | None, scale: Any
) -> list[View]:
    shape, operands = kernels.of_views(site, query, key, value)
    is_decoding = isinstance(shape.queries, int) and shape.queries <= MOST_QUERIES
    _require_gain(site, shape, query.dtype, is_decoding)
    scoring = _scoring(site, shape, flags, attn_mask, scale)
    output, logsumexp = (site.allocate(out) for out in site.outs)
    results: kernels.Results = [
        (output, lambda softmax: softmax.output),
        (logsumexp, lambda softmax: where(softmax.is_hidden, 0, softmax.logsumexp)),
    ]
    (_as_products if is_decoding else kernels.forward)(site, shape, operands, scoring, results)
    return [output, logsumexp]


@rules.lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _backward(
    site: Site,
    grad: View,
    query: View,
    key: View,
    value: View,
    output: View,
    logsumexp: View,
    *flags: Any,
    attn_mask: View | None,
    scale: Any,
) -> list[View]:
    shape, operands = kernels.of_views(site, query, key, value)
    _require_gain(site, shape, query.dtype, False)
    scorings = [
        _scoring(site, shape, flags, attn_mask, scale, is_by_key) for is_by_key in (False, True)
    ]
    space, centre = site.space(output.sizes), site.temporary(DType.float32, logsumexp.sizes).whole
    mean = space.sum(space.read(output) * space.read(grad), [3])
    site.store(centre, space.without([3]).result(mean))
    factor = kernels.scale_of(shape, scale)
    upstream = kernels.Upstream(grad, logsumexp, centre, lambda _, of, __: of * factor, False)
    targets = [site.allocate(out) for out in site.outs]
    kernels.backward(site, shape, operands, scorings, upstream, targets)
    return targets


def _require_gain(site: Site, shape: AttentionShape, dtype: DType, is_decoding: bool) -> None:
    products = hint(shape.batch * shape.heads * shape.queries * shape.keys * shape.width)
    is_large = products >= (
        cpu_products.SMALLEST_WEIGHT if is_decoding else cpu_products.FEWEST_PRODUCTS // 2
    )
    if not (is_large and cpu_products.is_ours(site.device, dtype, not is_decoding)):
        raise Unsupported


def _scoring(
    site: Site,
    shape: AttentionShape,
    flags: Sequence[Any],
    bias: View | None,
    scale: Any,
    is_by_key: bool = False,
) -> Scoring:
    dropout, is_causal = flags
    if isinstance(dropout, Expr) or dropout or not isinstance(is_causal, bool):
        raise Unsupported
    scoring = kernels.scaled_and_biased(site, shape, scale, bias)
    if not is_causal:
        return scoring
    lists = _causal_lists(shape.queries if is_by_key else shape.keys, is_by_key)
    return replace(scoring, mask=lambda pair: holds(pair.query - pair.key), lists=lists)


def _causal_lists(positions: Index, is_by_key: bool) -> Lists:
    """A query sees all blocks of keys before its own, and a key all blocks of queries after."""
    count = ceil_divide(positions, CAUSAL_BLOCK)

    def at(pair: Pair, visit: Index) -> tuple[Blocks, Blocks]:
        own = floor_divide(pair.key if is_by_key else pair.query, CAUSAL_BLOCK)
        before, through = minimum(own, count), minimum(own + 1, count)
        full = (count - through, through + visit) if is_by_key else (before, visit)
        return Blocks(value_of(through - before), value_of(own)), Blocks(*map(value_of, full))

    return Lists(MaskBlocking(CAUSAL_BLOCK, CAUSAL_BLOCK, not is_by_key), count, at)


def _as_products(
    site: Site, shape: AttentionShape, of: Operands, scoring: Scoring, results: kernels.Results
) -> None:
    """The few scores are stored. Heads that share their keys are the rows of one product."""
    rows = shape.batch, shape.groups, shape.repeats, shape.queries
    space = site.space([*rows, shape.keys, shape.width])
    batch, group, repeat, query, key, feature = space.at
    pair = Pair(batch, group * shape.repeats + repeat, query, key)
    factors = of.query([*pair[:3], feature]), of.key([*shape.group_of(pair), key, feature])
    scores, score = space.without([5]), cpu_products.dot(space, *factors, [5])
    logit = where(scoring.mask(pair), scoring.logit(score, pair), -math.inf)
    peak = scores.reduce("max", logit, [4])
    shares = site.temporary(DType.float32, scores.sizes[:5]).whole
    site.store(shares, scores.result(apply("exp", logit - where(peak.eq(-math.inf), 0, peak))))
    total = scores.sum(scores.load(shares, range(5)), [4])

    length = minimum(
        LONG_PART if hint(shape.keys) > 8 * SHORT_PART else SHORT_PART, hint(shape.keys)
    )
    space = site.space([*rows, shape.value_width, ceil_divide(shape.keys, length), length])
    *row, feature, part, place = space.at
    exists = holds(shape.keys - 1 - part * length - place)
    key = within(part * length + place, shape.keys)
    share = where(exists, site.load(shares, [*row, key], exists), 0)
    (value,) = rewrite(
        [of.value([*shape.group_of(pair), key, feature])], Substitution({}), under(exists)
    )
    parts = cpu_products.dot(space, share, where(exists, value, 0), [6], [0, 1, 5, 2, 3, 4, 6])
    softmax = Softmax(space.without([6]).sum(parts, [5]), peak, total)
    for target, result in results:
        split = target.unflatten(1, shape.groups, shape.repeats)
        whole = site.temporary(target.dtype, split.sizes).whole
        site.store(whole, site.space(split.sizes).result(result(softmax)))
        joined = replace(whole, sizes=target.sizes, strides=dense_strides(target.sizes))
        site.store(target, site.space(target.sizes).result(site.space(target.sizes).load(joined)))
