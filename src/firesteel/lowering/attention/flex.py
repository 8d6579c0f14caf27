"""`flex_attention` and its backward. Their functions of a score become the kernel's own code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from firesteel.ir.algebra import ceil_divide, floor_divide, maximum, minimum
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index
from firesteel.ir.kinds.attention import Blocks, MaskBlocking
from firesteel.ir.memory import View
from firesteel.ir.origin import Caution
from firesteel.ir.scalar import TRUE, Expr, apply, cast, const, value_of, where
from firesteel.lowering.attention import kernels
from firesteel.lowering.attention.kernels import LOG2_E, AttentionShape, Lists, Pair, Scoring
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.graph import Layout, Node
from firesteel.lowering.pointwise import Formula
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Site, number

rules = Rules()

NO_MASK = 1 << 30  # the size of the one block that torch makes up in place of a mask
_SMALLEST_TILE = 16


@dataclass(frozen=True)
class _BlockMask:
    by_query: Sequence[View | None]  # counts and entries: of the partial blocks, then the full
    by_key: Sequence[View | None]
    sizes: tuple[Index, Index]
    formula: Formula

    @staticmethod
    def of(fields: Sequence[Any]) -> "_BlockMask":
        return _BlockMask(fields[2:6], fields[6:10], (fields[-3], fields[-2]), fields[-1])

    @property
    def hides_blocks(self) -> bool:
        """Blocks that tiles do not divide are of no use. The mask's function then decides alone."""
        is_tiled = all(isinstance(size, int) and size % _SMALLEST_TILE == 0 for size in self.sizes)
        return is_tiled and self.sizes != (NO_MASK, NO_MASK)


@dataclass(frozen=True)
class _Call:
    site: Site
    shape: AttentionShape
    score_mod: Formula
    mask: _BlockMask
    scale: Any
    score_captures: Sequence[Any]
    mask_captures: Sequence[Any]

    def scaled(self, score: Expr) -> Expr:
        return score * number(self.scale, score.dtype)

    def scoring(self, is_finite: View | None, is_by_key: bool = False) -> Scoring:
        def logit(score: Expr, pair: Pair) -> Expr:
            given = self.scaled(score), *map(value_of, pair), *self.score_captures
            return cast(self.score_mod(*given), score.dtype)

        def mask(pair: Pair) -> Expr:
            return cast(self.mask.formula(*map(value_of, pair), *self.mask_captures), DType.bool)

        has_lists = self.mask.hides_blocks
        return Scoring(logit, mask, self._lists(is_finite, is_by_key) if has_lists else None)

    def _lists(self, is_finite: View | None, is_by_key: bool) -> Lists:
        site, mask, shape = self.site, self.mask, self.shape
        rows, positions = mask.sizes[:: -1 if is_by_key else 1]
        assert isinstance(rows, int) and isinstance(positions, int)
        tables = mask.by_key if is_by_key else mask.by_query
        blocks = ceil_divide(shape.queries if is_by_key else shape.keys, positions)
        longest = reduce(maximum, [each.sizes[3] for each in tables[1::2] if each], blocks)

        def at(pair: Pair, visit: Index) -> tuple[Blocks, Blocks]:
            row = floor_divide(pair.key if is_by_key else pair.query, rows)
            partial, full = (
                _blocks(site, tables[n], tables[n + 1], [*pair[:2], row, visit]) for n in (0, 2)
            )
            skips = site.load(is_finite, shape.group_of(pair)) if is_finite else TRUE
            count = where(skips, partial.count, value_of(blocks))
            partial = Blocks(count, where(skips, partial.entry, value_of(visit)))
            return partial, Blocks(where(skips, full.count, 0), full.entry)

        return Lists(MaskBlocking(rows, positions, not is_by_key), longest, at)

    def are_finite(self, *tensors: View) -> View | None:
        """For each head of keys. In eager, an infinity or a NaN spoils even the rows that do not
        see it, so such a head skips no block. A few queries could not repay the look."""
        shape, site = self.shape, self.site
        if not self.mask.hides_blocks or kernels.is_decoding(shape.queries):
            return None
        flags, every = site.temporary(DType.bool, (shape.key_batch, shape.groups)).whole, TRUE
        for x in tensors:
            x = x.unflatten(1, shape.groups, floor_divide(x.sizes[1], shape.groups))
            x = x if shape.key_batch == 1 else x.narrow(0, 0, shape.batch)  # by the same symbol
            space = site.space(x.sizes)
            dims = [*[0] * (shape.key_batch == 1), *range(2, x.rank)]
            every &= space.reduce("all", abs(space.read(x)) < math.inf, dims)
        site.store(flags, site.space(flags.sizes).result(every))
        return flags


def cautions(node: Node, reason: Unsupported) -> list[Caution]:
    cause = str(reason) or "no kernel takes its inputs"
    text = (
        f"flex_attention holds the whole matrix of scores here, because {cause}."
        " Its memory grows with the square of the length, and torch.compile may be much faster."
    )
    return [Caution(node.origin, text)] if node.origin else []


def _blocks(site: Site, counts: View | None, entries: View | None, at: Sequence[Index]) -> Blocks:
    if counts is None or entries is None:
        return Blocks(value_of(0), value_of(0))
    count, entry = (
        cast(
            site.load(x, [minimum(i, n - 1) for i, n in zip(at, x.sizes, strict=False)]),
            DType.int64,
        )
        for x in (counts, entries)
    )
    return Blocks(apply("max", apply("min", count, value_of(entries.sizes[3])), 0), entry)


@rules.lowers("flex_attention")
def _forward(
    site: Site,
    query: View,
    key: View,
    value: View,
    score_mod: Formula,
    block_mask: Sequence[Any],
    scale: Any,
    _kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> list[View]:
    shape, operands = kernels.of_views(site, query, key, value)
    mask = _BlockMask.of(block_mask)
    call = _Call(site, shape, score_mod, mask, scale, score_captures, mask_captures)
    results = [site.allocate(layout) for layout in site.outs]
    values = (
        lambda softmax: softmax.output,
        lambda softmax: softmax.logsumexp * LOG2_E,
        lambda softmax: softmax.peak * LOG2_E,  # from torch 2.9 on
    )
    formulas: kernels.Results = list(zip(results, values, strict=False))
    kernels.forward(site, shape, operands, call.scoring(call.are_finite(value)), formulas)
    return results


@rules.lowers("flex_attention_backward")
def _backward(
    site: Site,
    query: View,
    key: View,
    value: View,
    output: View,
    log2_total: View,
    grad: View | None,
    grad_of_total: View | None,
    score_mod: Formula,
    joint: Formula,
    block_mask: Sequence[Any],
    scale: Any,
    _kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> list[Any]:
    # Torch also captures a tensor of which only a size is asked, and its gradient is then None.
    gradients = site.node.args[8].meta.graph.output.args[1 + len(Pair._fields) :]
    wanted = [each for pick in site.node.users if pick.args[1] == 3 for each in pick.users]
    if any(gradients[each.args[1]] is not None for each in wanted):
        raise Unsupported("a tensor that its score_mod captures needs a gradient")
    shape, operands = kernels.of_views(site, query, key, value)
    mask = _BlockMask.of(block_mask)
    call = _Call(site, shape, score_mod, mask, scale, score_captures, mask_captures)
    space = site.space(output.sizes)
    if grad is None:
        grad = site.temporary(output.dtype, output.sizes).whole
        site.store(grad, space.result(const(0, output.dtype)))
    rows, centre = space.without([3]), site.temporary(DType.float32, log2_total.sizes).whole
    mean = space.sum(space.read(output) * space.read(grad), [3])
    if grad_of_total is not None:
        mean -= rows.read(grad_of_total, mean.dtype, [0, 1, 2]) * LOG2_E
    site.store(centre, rows.result(mean))

    def through_logit(score: Expr, of_logit: Expr, pair: Pair) -> Expr:
        given = call.scaled(score), *map(value_of, pair), of_logit, *score_captures
        return call.scaled(cast(joint(*given), score.dtype))

    # Whatever is not finite in the values or the gradient shows in the centre.
    is_finite = call.are_finite(query, key, centre)
    scorings = call.scoring(is_finite), call.scoring(is_finite, is_by_key=True)
    upstream = kernels.Upstream(grad, log2_total, centre, through_logit)
    of_query, of_key, of_value = (site.allocate(layout) for layout in site.outs[:3])
    kernels.backward(site, shape, operands, scorings, upstream, (of_query, of_key, of_value))
    zeros = (
        site.finish(const(0, each.dtype), each) if isinstance(each, Layout) else None
        for each in site.outs[3]
    )
    return [of_query, of_key, of_value, tuple(zeros)]
