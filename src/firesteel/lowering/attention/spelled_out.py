"""`softmax(q @ k) @ v`, with any pointwise ops on the scores. Nothing else may need the scores or
their softmax. `scaled_dot_product_attention` is traced to this too, where no fused kernel takes it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.ir.algebra import dense_strides, unravel
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, axis, hint, product
from firesteel.ir.memory import View
from firesteel.ir.origin import Caution
from firesteel.ir.program import Step, leaves
from firesteel.ir.scalar import Expr, cast
from firesteel.lowering.attention import kernels
from firesteel.lowering.attention.kernels import Operands, Pair, Scoring, Softmax
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.cpu_products import is_ours
from firesteel.lowering.graph import Layout, Node
from firesteel.lowering.library import PICK
from firesteel.lowering.regions import Stages, pointwise_definition
from firesteel.lowering.space import Site, number

FEWEST_KEYS, FEWEST_QUERIES = 32, 16
WIDEST_FOR_A_CPU = 128
LARGE_SCORES = 64 << 20  # bytes
_PRODUCTS = ("mm", "bmm", "baddbmm")
_SOFTMAXES = ("_softmax", "_safe_softmax")
_COPIES = frozenset(
    "view _unsafe_view expand unsqueeze squeeze alias detach clone _to_copy".split()
)
_LONGEST_CHAIN = 24


@dataclass(frozen=True)
class Found:
    scores: Node
    softmax: Node
    obstacle: str | None  # why the scores must be stored


def find(mixing: Node) -> Found | None:
    if mixing.op not in ("mm.default", "bmm.default") or not isinstance(mixing.meta, Layout):
        return None
    sizes, node, chain = mixing.args[0].meta.sizes, mixing.args[0], {mixing}
    while _is_like(node, sizes) and node.meta.dtype.is_float and (source := _weights_before(node)):
        chain.add(node)
        node = source
    if node.family not in _SOFTMAXES or not _is_like(node, sizes):
        return None
    length, *later = node.meta.sizes[node.args[1] :] or [1]
    if length != sizes[-1] or product(later) != 1:
        return None
    if (before := _way_from_scores(node.args[0], sizes, _LONGEST_CHAIN, {})) is None:
        return None
    chain.update([node, *before])
    if any(map(_is_dropout, chain)):
        return Found(before[0], node, "it has dropout")
    is_alone = all(chain.issuperset(each.users) for each in chain - {mixing})
    if not is_alone or mixing.args[1] in chain:
        return Found(before[0], node, "they are used again, as by the gradient of a trained bias")
    return Found(before[0], node, None)


def cautions(mixing: Node, reason: Unsupported) -> list[Caution]:
    """For attention that no kernel took."""
    cause = str(reason) or "no kernel takes its inputs"
    text = (
        f"This attention holds all its scores, because {cause}."
        " Its memory grows with the square of the length."
    )
    is_large = _are_large(product(mixing.args[0].meta.sizes))
    return [Caution(mixing.origin, text)] if is_large and mixing.origin else []


def _are_large(scores: Index) -> bool:
    return 4 * hint(scores) >= LARGE_SCORES


def _weights_before(node: Node) -> Node | None:
    """What a copy or a dropout was made from."""
    if _is_dropout(node):
        return node.args[0].args[0]
    return node.args[0] if _is_a_copy(node) else None


def _is_dropout(node: Node) -> bool:
    return node.function is PICK and node.args[0].family == "native_dropout"


def _is_like(node: Any, sizes: Sequence[Index]) -> bool:
    """Whether it has an element for each score, in whatever shape."""
    is_tensor = isinstance(node, Node) and isinstance(node.meta, Layout)
    return is_tensor and product(node.meta.sizes) == product(sizes)


def _is_a_copy(node: Node) -> bool:
    """Whether its elements are its argument's, in their order, if it has as many."""
    if node.family != "permute":
        return node.family in _COPIES
    sizes = node.args[0].meta.sizes
    moved = [dim % len(sizes) for dim in node.args[1] if sizes[dim] != 1]
    return moved == sorted(moved)


def _way_from_scores(
    node: Any, sizes: Sequence[Index], patience: int, known: dict[Node, list[Node] | None]
) -> list[Node] | None:
    """The product, and the nodes that lead from it to this one without moving any element."""
    if not patience or not _is_like(node, sizes) or not node.op:
        return None
    if node.family in _PRODUCTS:
        return [node] if node.meta.sizes == sizes else None
    if node not in known:
        is_plain = _is_a_copy(node) or torch.Tag.pointwise in node.function.tags
        operands = leaves(node.args) if is_plain or node.family == "masked_fill" else ()
        ways = [
            way for each in operands if (way := _way_from_scores(each, sizes, patience - 1, known))
        ]
        same = (each for way in ways if way[0] is ways[0][0] for each in way)
        known[node] = [*dict.fromkeys(same), node] if ways else None
    return known[node]


def lower(
    site: Site, found: Found, value_of: Callable[[Node], View], steps: Sequence[Step]
) -> View:
    """`steps` are the latest ones, in which no tensor is changed."""
    if found.obstacle:
        raise Unsupported(found.obstacle)
    scores, logits = value_of(found.scores), value_of(found.softmax.args[0])
    *added, query, keys = map(value_of, found.scores.args)
    key = keys.transposed
    views = [_as_heads(each) for each in (query, key, value_of(site.node.args[1]))]
    shape, operands = kernels.of_views(site, *views)
    dtype, factor = query.dtype, 1.0
    if narrow := _before_widening(site, views, steps):
        operands, dtype, factor = narrow
    are_scores_recent = any(scores.buffer in step.writes for step in steps)
    if not (pays(site.device, shape, dtype) and are_scores_recent):
        raise Unsupported
    stages, options = Stages(steps, {scores.buffer}), found.scores.kwargs

    def logit(score: Expr, pair: Pair) -> Expr:
        score = score * factor * number(_plain(options.get("alpha", 1)), score.dtype)
        if added and (beta := _plain(options.get("beta", 1))):
            score += kernels.bias_at(site, added[0], pair) * beta
        place = (pair.head * shape.queries + pair.query) * shape.keys + pair.key
        given = cast(score, scores.dtype, loose=True)
        read = site.load(logits, unravel(place, dense_strides(logits.sizes)))
        return cast(stages.formula(read, lambda _: given, site.builder), score.dtype, loose=True)

    def result(softmax: Softmax) -> Expr:
        is_safe = found.softmax.family == "_safe_softmax"
        return softmax.output if is_safe else softmax.mixed * (1 / softmax.total)

    if not logits.dtype.is_float or logits.dtype is DType.float64:
        raise Unsupported
    output = site.allocate(site.out)
    kernels.forward(site, shape, operands, Scoring(logit), [(_as_heads(output), result)])
    return output


def _plain(factor: Any) -> float:
    if not isinstance(factor, int | float):
        raise Unsupported
    return factor


def _as_heads(x: View) -> View:
    return x if x.rank == 4 else _as_heads(x.unsqueeze(0))


def pays(device: Device, shape: kernels.AttentionShape, dtype: DType, trains: bool = False) -> bool:
    """Whether the kernel is faster than the library's products, or saves much memory."""
    heads, queries, keys = map(hint, (shape.heads, shape.queries, shape.keys))
    if _are_large(heads * queries * keys):
        return True
    if keys < FEWEST_KEYS:
        return False
    if device.kind == "cpu":
        is_narrow = hint(shape.width) <= WIDEST_FOR_A_CPU
        return queries >= FEWEST_QUERIES and is_narrow and is_ours(device, dtype) and not trains
    has_units = dtype in device.matrix_units and DType.bfloat16 in device.matrix_units
    return has_units or queries < FEWEST_QUERIES


def _before_widening(
    site: Site, views: Sequence[View], steps: Sequence[Step]
) -> tuple[Operands, DType, float] | None:
    """Torch's own spelling widens 16-bit operands, scales two, and rounds the result again. This
    gives the operands as they were, for the matrix units, with their type and the scale."""
    rounded = {
        each.meta.dtype if each.family == "_to_copy" else None for each in site.node.readers()
    }
    dtype = rounded.pop() if len(rounded) == 1 else None
    if views[0].dtype is not DType.float32 or dtype not in (DType.bfloat16, DType.float16):
        return None
    stages = {item: step for step in steps for item in step.writes}

    def source(view: View, at: Sequence[Index]) -> tuple[Expr, float]:
        value, factor = site.load(view, at), 1.0
        while value.dtype is DType.float32:
            if value.op == "cast":
                value = value.args[0]
            elif value.op == "mul" and value.args[1].op == "const":
                value, factor = value.args[0], factor * value.args[1].number
            elif value.attr in stages and (stage := pointwise_definition(stages[value.attr])):
                value = stage.at(value)
            else:
                break
        return value, factor

    samples = [source(x, [axis(n, size).index for n, size in enumerate(x.sizes)]) for x in views]
    if any(value.dtype is not dtype for value, _ in samples) or samples[2][1] != 1:
        return None
    readers = (lambda at, x=x: source(x, at)[0] for x in views)
    return Operands(*readers), dtype, math.prod(factor for _, factor in samples)
