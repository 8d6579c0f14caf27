"""Has attention that is trained traced as `flex_attention`, where it would store all its scores.

That is `softmax(q @ k) @ v` with pointwise ops on the scores, and `scaled_dot_product_attention`
where no fused kernel takes it. Without gradients, lowering finds these by itself. With them it
would be too late, as autograd has saved the scores by then.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from firesteel.capture.effects import written_storages
from firesteel.capture.nodes import calls_of, example_of
from firesteel.capture.tensors import hint_of, storage_of
from firesteel.ir.dtypes import DType
from firesteel.lowering.attention import kernels
from firesteel.lowering.attention.flex import NO_MASK
from firesteel.lowering.attention.spelled_out import pays
from firesteel.targets.choose import TARGETS

FEWEST_SCORES = 1 << 20  # Tracing takes longer this way, which small attention never repays.
_PRODUCTS = ("matmul", "bmm")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_ARITHMETIC = "add sub mul div truediv tanh masked_fill where clamp".split()
_POINTWISE = {*_CASTS, *(each for op in _ARITHMETIC for each in (op, f"i{op}", f"{op}_"))}
_SDPA = "query key value attn_mask dropout_p is_causal scale enable_gqa".split()


@contextmanager
def attention_fused(module: GraphModule) -> Iterator[None]:
    """What led up to a replaced call stays, and is dead. The graph is as before afterwards."""
    found = {}
    for node in calls_of(module.graph):
        name, result = _name_of(node), example_of(node)
        finder = _in_math if name == "scaled_dot_product_attention" else _spelled_out
        is_candidate = name in (*_PRODUCTS, "scaled_dot_product_attention")
        if is_candidate and getattr(result, "requires_grad", False) and (call := finder(node)):
            found[node] = call
    written = written_storages(module) if found else set()
    before = {node: (node.op, node.target, node.args, node.kwargs) for node in found}
    for node, (function, operands) in found.items():
        if written.isdisjoint(storage_of(example_of(each)) for each in operands):
            node.op, node.target, node.args, node.kwargs = "call_function", function, operands, {}
    try:
        yield
    finally:
        for node, fields in before.items():
            node.op, node.target, node.args, node.kwargs = fields


Call = tuple[Callable[..., Tensor], tuple[Node, ...]]


def _name_of(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name if package in ("torch", "_operator") else ""


def _are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def _is_plain(fake: Any) -> bool:
    is_dense = type(fake) is FakeTensor and fake.layout == torch.strided and not fake.is_nested
    return is_dense and all(hint_of(size) is not None for size in fake.shape)


def _is_taken(query: Tensor, value: Tensor, dtype: torch.dtype, others: Sequence[Any]) -> bool:
    """Whether a kernel takes it, and is worth it."""
    tensors = [each for each in others if torch.is_tensor(each)]
    if not all(map(_is_plain, [query, value, *tensors])) or any(t.requires_grad for t in tensors):
        return False
    widths, name = (query.size(-1), value.size(-1)), str(dtype).removeprefix("torch.")
    if not 3 <= query.dim() <= 4 or any(type(width) is not int for width in widths):
        return False
    if query.device.type not in TARGETS or any(each.device != query.device for each in tensors):
        return False
    heads, queries, keys = map(hint_of, (query.shape[:-2].numel(), query.size(-2), value.size(-2)))
    shape = kernels.AttentionShape(1, heads, queries, widths[0], 1, heads, keys, widths[1])
    device = TARGETS[query.device.type].describe(str(query.device))
    if name not in DType.__members__ or kernels.obstacle(device, DType[name], shape):
        return False
    return heads * queries * keys >= FEWEST_SCORES and pays(device, shape, DType[name], True)


def _ends_in_bmm(node: Node) -> bool:
    """Whether torch chose no fused kernel. Asked about fake tensors, it never names one."""
    step = example_of(node).grad_fn
    while step and step.next_functions and not step.name().startswith(("Bmm", "ScaledDotProduct")):
        step = step.next_functions[0][0]
    return bool(step) and step.name().startswith("Bmm")


def _in_math(node: Node) -> Call | None:
    given: dict[str, Any] = dict(zip(_SDPA, node.args, strict=False)) | node.kwargs
    tensors = {name: each for name, each in given.items() if isinstance(each, Node)}
    if given.get("dropout_p") or not tensors.keys() <= set(_SDPA[:4]) or not _ends_in_bmm(node):
        return None
    examples = given | {name: example_of(each) for name, each in tensors.items()}
    query, key, value = (examples[name] for name in _SDPA[:3])
    shares_heads = given.get("enable_gqa") and query.dim() == 4
    batches = [x.shape[: 1 if shares_heads else -2] for x in (query, key, value)]
    if not all(_are_equal(batches[0], each) for each in batches):
        return None
    if not _are_equal(key.shape[:-1], value.shape[:-1]) or not _is_plain(key):
        return None
    if {query.dtype, key.dtype, value.dtype} != {example_of(node).dtype}:
        return None
    if not _is_taken(query, value, query.dtype, [examples.get("attn_mask")]):
        return None
    operands = tuple(tensors[name] for name in _SDPA[:4] if name in tensors)
    attend = partial(_scaled_dot_product, given.get("is_causal"), given.get("scale"))
    return update_wrapper(attend, _scaled_dot_product), operands  # fx prints its name


def _scaled_dot_product(
    is_causal: Any, scale: float | None, query: Tensor, key: Tensor, value: Tensor, *mask: Tensor
) -> Tensor:
    def modify(score: Tensor, row: Tensor, position: Tensor, *elements: Tensor) -> Tensor:
        for each in elements:
            score = score + (
                torch.where(each, 0.0, -math.inf) if each.dtype is torch.bool else each
            )
        return score + torch.where(row >= position, 0.0, -math.inf) if is_causal else score

    scale = query.size(-1) ** -0.5 if scale is None else scale
    return _attend(query, key, value, scale, modify, mask)[0]


@dataclass(frozen=True)
class _Chain:
    """From the product that gives the scores, to the softmax's argument."""

    nodes: Sequence[Node]
    operands: Sequence[Node]  # all else that they take

    def attend(self, query: Tensor, keys: Tensor, value: Tensor, *given: Any) -> Tensor:
        tensors = {n: x for n, x in zip(self.operands, given, strict=True) if torch.is_tensor(x)}

        def modify(score: Tensor, _row: Tensor, _position: Tensor, *elements: Tensor) -> Tensor:
            values = {self.nodes[0]: score, **dict(zip(tensors, elements, strict=True))}
            for node in self.nodes[1:]:
                values[node] = _run(node, *map_arg((node.args, node.kwargs), values.__getitem__))
            return values[self.nodes[-1]]

        dtype = example_of(self.nodes[0]).dtype  # Autocast may have chosen it.
        query, key, value = (each.to(dtype) for each in (query, keys.mT, value))
        output, log_total = _attend(query, key, value, 1.0, modify, list(tensors.values()))
        # The softmax of a row that sees nothing is NaN.
        return output * torch.where(log_total == -math.inf, math.nan, 1).to(dtype).unsqueeze(-1)


def _run(node: Node, args: Any, kwargs: Any) -> Tensor:
    """Without rounding to 16 bits, and without writing."""
    name = _name_of(node)
    if name in _CASTS:
        return args[0]
    args = args if name in _ARITHMETIC else (args[0].clone(), *args[1:])
    return getattr(Interpreter, node.op)(None, node.target, args, kwargs)


def _spelled_out(mixing: Node) -> Call | None:
    if len(mixing.args) != 2 or mixing.kwargs:
        return None
    node: Any = mixing.args[0]
    while (_is_cast(node) or _is_idle_dropout(node)) and len(node.users) == 1:
        node = node.args[0]
    if _name_of(node) != "softmax" or len(node.users) != 1 or not node.args:
        return None
    shape, dim = example_of(node).shape, node.args[1] if node.args[1:] else node.kwargs.get("dim")
    if dim not in (-1, len(shape) - 1) or not (nodes := _way_from_scores(node.args[0], shape)):
        return None
    operands = {
        each: None for step in nodes[1:] for each in step.all_input_nodes if each not in nodes
    }
    sources: Any = (*nodes[0].args, mixing.args[1])
    query, keys, value = map(example_of, sources)
    others = list(map(example_of, operands))
    is_alike = all(_are_equal(shape[:-2], each.shape[:-2]) for each in (query, keys, value))
    dtype = example_of(nodes[0]).dtype
    if not is_alike or dtype is not example_of(mixing).dtype or not _is_plain(keys):
        return None
    probabilities = example_of(mixing.all_input_nodes[0])
    if probabilities.requires_grad != (query.requires_grad or keys.requires_grad):
        return None  # Some of it ran under `no_grad`.
    if not all(map(torch.is_tensor, others)) or not _is_taken(query, value, dtype, others):
        return None
    return _Chain(nodes, list(operands)).attend, (*sources, *operands)


def _is_cast(node: Any) -> bool:
    if _name_of(node) not in _CASTS:
        return False
    before, after = example_of(node.args[0]), example_of(node)
    return after.dtype.is_floating_point and after.itemsize > 1 and after.device == before.device


def _is_idle_dropout(node: Any) -> bool:
    if _name_of(node) != "dropout":
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    return given.get("p") == 0 or given.get("training", given.get("train")) is False


def _way_from_scores(node: Any, shape: Sequence[Any]) -> list[Node] | None:
    """The product, and the pointwise ops that lead from it to this one. Nothing else uses any."""
    name = _name_of(node)
    if name not in (*_PRODUCTS, *_POINTWISE) or len(node.users) != 1:
        return None
    if not torch.is_tensor(value := example_of(node)) or not _are_equal(value.shape, shape):
        return None
    if name in _PRODUCTS:
        return [node] if len(node.args) == 2 and not node.kwargs else None
    if name in _CASTS and not _is_cast(node):
        return None
    ways = (_way_from_scores(each, shape) for each in node.all_input_nodes)
    return next(([*way, node] for way in ways if way), None)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    modify: Callable[..., Tensor],
    tensors: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """`modify` takes a score, its query's and its key's place, and each tensor's element there."""

    def score_mod(score: Tensor, *given: Tensor) -> Tensor:
        place, captured = given[:4], given[4:]
        elements = [torch.ops.aten.index(each, list(place)) for each in captured]
        logit = modify(score, *place[2:], *elements[:-1])
        return logit - elements[-1] if elements else logit

    leading = query.shape[:-1]
    query, key, value = (x if x.dim() == 4 else x.unsqueeze(0) for x in (query, key, value))
    tensors = [*tensors, _row_offsets(modify, tensors, query, key)] if tensors else []
    captured = tuple(each.expand(*query.shape[:3], key.size(2)) for each in tensors)
    count = torch.ones(1, 1, 1, dtype=torch.int32, device=query.device)
    lists = count, torch.zeros_like(count).unsqueeze(0), None, None
    mask = BlockMask((1, 1), *lists, *lists, (NO_MASK, NO_MASK), noop_mask).as_tuple()
    options = {"OUTPUT_LOGSUMEXP": True}
    output, log_total, *_ = flex_attention(
        query, key, value, score_mod, mask, scale, options, captured
    )
    return output.contiguous().view(*leading, -1), log_total.view(leading)


def _row_offsets(
    modify: Callable[..., Tensor], tensors: Sequence[Tensor], query: Tensor, key: Tensor
) -> Tensor:
    """Each row's largest logit for scores of 0. A mask may give a whole row -1e9, beside which the
    logsumexp that backward starts from would lose its total."""
    rows, positions = (torch.arange(x.size(2), device=x.device) for x in (query, key))
    shape = torch.broadcast_shapes((query.size(2), key.size(2)), *(each.shape for each in tensors))
    zeros = query.new_zeros(shape, dtype=torch.float32)
    highest = modify(zeros, rows[:, None], positions, *tensors).amax(-1, keepdim=True)
    return torch.where(highest.isfinite(), highest, 0)
