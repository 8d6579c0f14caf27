"""Builds the kernels of attention, and of its gradients, over [batch, heads, tokens, features]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firesteel.ir.algebra import at_most, ceil_divide, exact_quotient, floor_divide, within
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, axis, coordinate, hint
from firesteel.ir.kinds.attention import Attention, Blocks, MaskBlocking, listed, mix, softmax_parts
from firesteel.ir.kinds.contraction import dot
from firesteel.ir.memory import View
from firesteel.ir.program import Store
from firesteel.ir.scalar import TRUE, Expr, apply, cast, const, value_of, walk, where
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.space import Site, number, widen

TYPES = (DType.bfloat16, DType.float16, DType.float32)
WIDEST = 256  # features: a row's sums stay in registers
MOST_QUERIES_IN_DECODING = 16
DENSE = MaskBlocking(rows=1 << 30, positions=64, last_rows_are_heaviest=False)
_CHECK_OF_SIZES = "{0} == {1} or torch._check(False, lambda: 'the sizes in attention differ')"
LOG2_E = math.log2(math.e)


class Pair(NamedTuple):
    batch: Index
    head: Index
    query: Index
    key: Index


class Lists(NamedTuple):
    """Which blocks of positions a row visits."""

    blocking: MaskBlocking
    longest: Index
    at: Callable[[Pair, Index], tuple[Blocks, Blocks]]  # for a visit: the partial and the full


@dataclass(frozen=True)
class Operands:
    """Each gives an element, as it is stored, at a batch, a head, a token and a feature."""

    query: Callable[[Sequence[Index]], Expr]
    key: Callable[[Sequence[Index]], Expr]
    value: Callable[[Sequence[Index]], Expr]


class AttentionShape(NamedTuple):
    batch: Index
    heads: Index
    queries: Index
    width: Index
    key_batch: Index  # the same as `batch`, or 1
    groups: Index  # the heads that keys have
    keys: Index
    value_width: Index

    @property
    def repeats(self) -> Index:
        repeats = exact_quotient(self.heads, self.groups)
        assert repeats is not None
        return repeats

    def group_of(self, pair: Pair) -> tuple[Index, Index]:
        return 0 if self.key_batch == 1 else pair.batch, floor_divide(pair.head, self.repeats)


@dataclass(frozen=True)
class Scoring:
    logit: Callable[[Expr, Pair], Expr]  # of a query's product with a key
    mask: Callable[[Pair], Expr] = lambda _pair: TRUE
    lists: Lists | None = None


class Softmax(NamedTuple):
    mixed: Expr  # not yet divided by the total
    peak: Expr
    total: Expr

    @property
    def is_hidden(self) -> Expr:
        return self.peak.eq(-math.inf)

    @property
    def output(self) -> Expr:
        """Zeros for a row that sees nothing."""
        return self.mixed * (1 / where(self.is_hidden, 1, self.total))

    @property
    def logsumexp(self) -> Expr:
        return where(abs(self.peak).eq(math.inf), self.peak, self.peak + apply("log", self.total))


Results = Sequence[tuple[View, Callable[[Softmax], Expr]]]


def is_decoding(queries: Index) -> bool:
    return isinstance(queries, int) and queries <= MOST_QUERIES_IN_DECODING


def obstacle(device: Device, dtype: DType, shape: AttentionShape) -> str | None:
    """Why no kernel can take it, if none can."""
    widths = shape.width, shape.value_width
    is_old = device.kind == "cuda" and DType.bfloat16 not in device.matrix_units
    widest = WIDEST // 2 if is_old else WIDEST  # Its shared memory is smaller.
    if dtype not in TYPES:
        return f"its type is {dtype}"
    if not all(isinstance(width, int) and width > 0 for width in widths):
        return "the size of its heads is not fixed"
    if device.kind == "cuda" and not all(at_most(width, widest) for width in widths):
        return f"its heads have more than {widest} features"
    if exact_quotient(shape.heads, shape.groups) is None:
        return "the heads of its keys are not known to divide those of its queries"
    if 0 in (shape.batch, shape.heads, shape.queries, shape.keys):
        return "it is empty"
    return None


def of_views(site: Site, query: View, key: View, value: View) -> tuple[AttentionShape, Operands]:
    if not query.dtype is key.dtype is value.dtype:
        raise Unsupported("its queries, keys and values have different types")
    key_batch = 1 if key.sizes[0] == 1 else query.sizes[0]
    shape = AttentionShape(*query.sizes, key_batch, *key.sizes[1:3], value.sizes[3])  # type: ignore[call-arg]
    require_equal(site, key.sizes, (*shape[4:7], shape.width))
    require_equal(site, value.sizes, shape[4:])
    if reason := obstacle(site.device, query.dtype, shape):
        raise Unsupported(reason)
    readers = (
        lambda at, x=x: site.load(x, list(map(within, at, x.sizes))) for x in (query, key, value)
    )
    return shape, Operands(*readers)


def require_equal(site: Site, sizes: Sequence[Index], wanted: Sequence[Index]) -> None:
    """Tracing need not know that two symbols are equal. The host then checks it at each call."""
    pairs = [(left, right) for left, right in zip(sizes, wanted, strict=True) if left != right]
    if any(hint(left) != hint(right) for left, right in pairs):
        raise Unsupported("the sizes of its queries, keys and values differ")
    for pair in pairs:
        site.builder.host("equal", _CHECK_OF_SIZES, *pair, has_effects=True)


def bias_at(site: Site, bias: View, pair: Pair) -> Expr:
    """Of a tensor that broadcasts to the scores."""
    places = zip(bias.sizes, pair[len(pair) - bias.rank :], strict=True)
    return widen(site.load(bias, [0 if size == 1 else place for size, place in places]))


def scale_of(shape: AttentionShape, scale: Any) -> Expr:
    usual = apply("rsqrt", number(shape.width, DType.float32))
    return usual if scale is None else number(scale, DType.float32)


def scaled_and_biased(site: Site, shape: AttentionShape, scale: Any, bias: View | None) -> Scoring:
    """That of `scaled_dot_product_attention`."""
    factor = scale_of(shape, scale)
    if bias is None:
        return Scoring(lambda score, _: score * factor)
    if bias.sizes[-1] != 1:
        require_equal(site, bias.sizes[-1:], [shape.keys])
    return Scoring(lambda score, pair: score * factor + bias_at(site, bias, pair))


def _dense(positions: Index) -> Lists:
    count = ceil_divide(positions, DENSE.positions)

    def at(_pair: Pair, visit: Index) -> tuple[Blocks, Blocks]:
        return Blocks(value_of(0), value_of(0)), Blocks(value_of(count), value_of(visit))

    return Lists(DENSE, count, at)


class _Kernel:
    """The axes of one kernel, and the pair that each of its points stands for."""

    def __init__(
        self, site: Site, shape: AttentionShape, scoring: Scoring, is_by_key: bool = False
    ) -> None:
        self.site, self.scoring = site, scoring
        sharers = shape.repeats * (shape.batch if shape.key_batch == 1 else 1)
        by_query = shape.batch, shape.heads, shape.queries, 1, shape.keys
        by_key = shape.key_batch, shape.groups, shape.keys, sharers, shape.queries
        sizes = by_key if is_by_key else by_query
        lists = scoring.lists or _dense(sizes[-1])
        extents = *sizes, lists.longest, shape.width, shape.value_width
        self.axes = [axis(number, extent) for number, extent in enumerate(extents)]
        *_, self.features, self.value_features = self.axes
        batch, head, row, repeat, position, visit = map(coordinate, self.axes[:6])
        self.row, self.pair = (batch, head, row), Pair(batch, head, row, position)
        if is_by_key:
            sharer = floor_divide(repeat, shape.repeats)
            head = head * shape.repeats + repeat - sharer * shape.repeats
            self.pair = Pair(batch + sharer, head, position, row)
        self.query, self.key = self.pair[:3], (*shape.group_of(self.pair), self.pair.key)
        if is_by_key:
            self.key = self.row
        partial, full = lists.at(self.pair, visit)
        if scoring.lists is None and (mask := scoring.mask(self.pair)) is not TRUE:
            # The mask decides in every block, so those that `_dense` lists are the partial ones.
            self.counts = listed(mask, full, partial, lists.blocking)
        else:
            self.counts = listed(scoring.mask(self.pair), partial, full, lists.blocking)

    def operands(self, of: Operands) -> tuple[Expr, Expr, Expr]:
        narrow, wide = coordinate(self.features), coordinate(self.value_features)
        query, key = of.query([*self.query, narrow]), of.key([*self.key, narrow])
        return query, key, of.value([*self.key, wide])

    def store(self, target: View, value: Expr, features: Atom | None) -> Store:
        index = target.address([*self.row, *([coordinate(features)] if features else [])])
        return Store(target.buffer, index, cast(value, target.dtype, loose=True))

    def write(self, stores: Sequence[Store]) -> None:
        if not all(self.counts in set(walk([each.value])) for each in stores):
            raise Unsupported("its scores or their gradients are constant")
        self.site.builder.write(
            stores, self.axes[:3], self.axes[3:], self.site.node.origin, Attention
        )


def forward(
    site: Site, shape: AttentionShape, of: Operands, scoring: Scoring, results: Results
) -> None:
    kernel = _Kernel(site, shape, scoring)
    query, key, value = kernel.operands(of)
    score = dot(query, key, kernel.features)
    logit = where(kernel.counts, scoring.logit(score, kernel.pair), const(-math.inf, score.dtype))
    peak, share, total = softmax_parts(logit)
    softmax = Softmax(mix(share, value, kernel.value_features), peak, total)
    kernel.write(
        [
            kernel.store(
                target, result(softmax), kernel.value_features if target.rank > 3 else None
            )
            for target, result in results
        ]
    )


@dataclass(frozen=True)
class Upstream:
    grad: View  # of the output
    log_total: View  # each query's logsumexp
    centre: View  # each query's mean gradient of a share, less the gradient of its logsumexp
    # From a query's product with a key and the gradient of its logit, that of the product.
    through_logit: Callable[[Expr, Expr, Pair], Expr]
    is_in_base_2: bool = True  # of `log_total`


def backward(
    site: Site,
    shape: AttentionShape,
    of: Operands,
    scorings: Sequence[Scoring],
    upstream: Upstream,
    targets: Sequence[View],
) -> None:
    """`scorings` have the lists for queries, and for keys. Each side has its own kernel, which
    works the scores out again: sharing one would take atomic sums, and those do not repeat."""
    for is_by_key, scoring in zip((False, True), scorings, strict=True):
        kernel = _Kernel(site, shape, scoring, is_by_key)
        narrow, wide = kernel.features, kernel.value_features
        query, key, value = kernel.operands(of)
        grad = cast(site.load(upstream.grad, [*kernel.query, coordinate(wide)]), value.dtype)
        score = dot(key, query, narrow) if is_by_key else dot(query, key, narrow)
        slope = dot(value, grad, wide) if is_by_key else dot(grad, value, wide)
        log_total = site.load(upstream.log_total, kernel.query)
        # A row that sees nothing has shares of 0.
        log_total = where(log_total.eq(-math.inf), math.inf, log_total)
        logit = scoring.logit(score, kernel.pair)
        if upstream.is_in_base_2:
            share = apply("exp2", logit * LOG2_E - log_total)
        else:
            share = apply("exp", logit - log_total)
        of_logit = share * (slope - site.load(upstream.centre, kernel.query))
        of_score = where(kernel.counts, upstream.through_logit(score, of_logit, kernel.pair), 0)
        if not is_by_key:
            kernel.write([kernel.store(targets[0], mix(of_score, key, narrow), narrow)])
            continue
        # As in eager, a row whose total is NaN spoils even the values that it does not see.
        share = where(kernel.counts | log_total.ne(log_total), share, 0)
        stores = [
            kernel.store(targets[1], mix(of_score, query, narrow), narrow),
            kernel.store(targets[2], mix(share, grad, wide), wide),
        ]
        is_narrow = at_most(shape.width + shape.value_width, WIDEST)
        for together in [stores] if is_narrow else [stores[:1], stores[1:]]:
            kernel.write(together)
