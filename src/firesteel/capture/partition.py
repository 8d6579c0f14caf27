"""Splits the joint graph into forward and backward: torch's min-cut, told what we can fuse."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from firesteel.capture.blocks.autograd import save_for_blocks
from firesteel.capture.descriptors import copied_over, note_saved
from firesteel.capture.nodes import block_calls, example_of, is_unpacking
from firesteel.capture.reader import has_effects
from firesteel.capture.tensors import MemoryOrder, storage_of
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE
from firesteel.lowering.dropout import draws_numbers

aten = torch.ops.aten

_CHEAP = (aten.sub.Tensor, aten._to_copy.default, aten.clone.default)


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    _skip_detaches(joint.graph)
    _eliminate_common_subexpressions(joint.graph)
    for node in _readers_of(_overwritten_inputs(joint.graph)):
        if _storage(node) is not None:  # By the time of backward, the input holds its new value.
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    for node in (result for call in block_calls(joint) for result in call.users):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # A block has made its own choice.
    for node in joint.graph.nodes:
        # The min-cut believes that a loss needs its log-probabilities in memory, and saves them.
        traced_from = str(node.meta.get("original_aten"))  # not always the very same object
        if node.target in _CHEAP and traced_from == "aten._log_softmax.default":
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
            if RELEASE < (2, 10):  # It takes each such op for a checkpoint's.
                node.meta.setdefault("ac_graph_id", 0)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    note_saved(forward.graph, kwargs["num_fwd_outputs"])
    backward = _LazyGraphModule(backward, backward.graph)  # or each change would write its Python
    _separate_gradients(backward)
    save_for_blocks(forward, backward)
    return forward, backward


def save_unrepeatable_results(
    choose: Original, joint: fx.Graph, roles: Any, *args: Any, **more: Any
) -> list[fx.Node]:
    """What backward has no use for is dropped later. A checkpoint replays its own draws."""
    saved = dict.fromkeys(choose(joint, roles, *args, **more))
    for node in roles.required_fw_nodes:
        is_pinned = node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE
        if is_pinned or (has_effects(node.target) and not must_recompute(node)):
            results = [node, *filter(is_unpacking, node.users)]
            saved.update({each: None for each in results if torch.is_tensor(example_of(each))})
    # Or an input that has changed would be saved, only to be asked for its size.
    saved.update(dict.fromkeys(filter(is_sym_node, _readers_of(_overwritten_inputs(joint)))))
    return list(saved)


def save_no_idle_states(original: Original, joint: fx.GraphModule, *args: Any, **more: Any) -> Any:
    """What is recomputed has been settled by now, so the mark only asks for a saved state."""
    for node in filter(must_recompute, joint.graph.nodes):
        if not draws_numbers(node.target, node.args, node.kwargs):
            del node.meta["recompute"]
    return original(joint, *args, **more)


def _separate_gradients(backward: fx.GraphModule) -> None:
    """Autograd may keep a gradient as a weight's `.grad`, so no two may share an element."""
    output = backward.graph.output_node()
    gradients: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    sharers: dict[int, list[torch.Tensor]] = defaultdict(list)
    for position, node in enumerate(gradients):
        if not isinstance(node, fx.Node) or (storage := _storage(node)) is None:
            continue
        value = node.meta["val"]
        if not any(_may_be_kept_twice(value, other) for other in sharers[storage]):
            sharers[storage].append(value)
            continue
        with backward.graph.inserting_before(output), value.fake_mode:
            gradients[position] = backward.graph.call_function(aten.clone.default, (node,))
            gradients[position].meta = node.meta | {"val": value.clone()}
        output.update_arg(0, tuple(gradients))
        backward.recompile()


def _may_be_kept_twice(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Autograd copies a gradient that is not dense, and a dense one is `numel` elements long."""
    if not (MemoryOrder.of(first).is_dense and MemoryOrder.of(second).is_dense):
        return False
    return not any(
        statically_known_true(low.storage_offset() + low.numel() <= high.storage_offset())
        for low, high in ((first, second), (second, first))
    )


def _overwritten_inputs(joint: fx.Graph) -> list[fx.Node]:
    """By the graph itself, or by AOTAutograd's wrapper, which copies a result over them."""
    writes = joint.find_nodes(op="call_function", target=aten.copy_.default)
    return [write.all_input_nodes[0] for write in writes] + copied_over(joint)


def _readers_of(tensors: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """Directly, or through views."""
    for tensor in tensors:
        for user in tensor.users:
            yield from _readers_of([user]) if _storage(user) == _storage(tensor) else [user]


def _eliminate_common_subexpressions(graph: fx.Graph) -> None:
    """Compute each pure op once, so that it is saved once. Results stay distinct tensors."""
    kept_apart = {None, *map(_storage, graph.output_node().all_input_nodes)}
    seen: dict[tuple[Any, ...], fx.Node] = {}
    for node in list(graph.nodes):
        target = node.target
        if not isinstance(target, torch._ops.OpOverload):
            continue
        if target._schema.is_mutable:
            seen.clear()
        is_pure = not has_effects(target) and not node.meta.get("unbacked_bindings")
        if is_pure and _storage(node) not in kept_apart and "empty" not in target.__name__:
            key = (target, repr(node.args), repr(node.kwargs), node.meta.get("recompute"))
            if (first := seen.setdefault(key, node)) is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _skip_detaches(graph: fx.Graph) -> None:
    """Autograd detaches what it saves, and the min-cut would never recompute through that."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        (source,) = node.all_input_nodes
        for user in [user for user in node.users if user.op != "output"]:
            user.replace_input_with(node, source)


def _storage(node: fx.Node) -> int | None:
    return storage_of(node.meta.get("val"))
