"""Changes to Dynamo's graph that mean nothing in eager mode, and spare AOTAutograd a mistake."""

from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from firesteel.capture.effects import written_inputs
from firesteel.capture.nodes import (
    calls_of,
    example_of,
    is_scalar,
    is_unpacking,
    op_name,
    placeholders_of,
)
from firesteel.capture.tensors import MemoryOrder, storage_of
from firesteel.semantics.aten_ops import has_tag, op_behind, ops_named

# AOTAutograd replaces these by ops whose results are contiguous, whatever they were given.
_LOSES_STRIDES = ops_named(
    "tril_ triu_ scatter_add_ scatter_reduce_ index_add_ index_reduce_ masked_fill_ "
    "masked_scatter_ cumsum_ cumprod_ addmm_ addbmm_ baddbmm_ renorm_"
)


def keep_eager_strides(module: GraphModule) -> None:
    for node in calls_of(module.graph):
        first = node.args[0] if node.args else None
        if not isinstance(first, Node):
            continue
        op, value = op_behind(node.target), example_of(first)
        if node.op == "call_method" and op in _LOSES_STRIDES:
            if MemoryOrder.of(value).is_permuted:  # A copy keeps its destination's strides.
                changed = _call_before(node, "clone", first)
                changed = _call_before(node, op_name(node), changed, *node.args[1:], **node.kwargs)
                node.target, node.args, node.kwargs = "copy_", (first, changed), {}
                module.recompile()
        elif op is torch.ops.aten.batch_norm and _is_normalised_contiguously(value):
            node.update_arg(0, _call_before(node, "contiguous", first))
            module.recompile()


def _is_normalised_contiguously(x: torch.Tensor) -> bool:
    """Whether eager's batch norm drops this layout, which tracing would keep."""
    layout = MemoryOrder.of(x)
    return layout.is_permuted and x.is_cpu and not (x.dim() > 3 and layout.is_channels_last)


def _call_before(node: Node, method: str, tensor: Node, *more: Any, **named: Any) -> Node:
    with node.graph.inserting_before(node):
        call = node.graph.call_method(method, (tensor, *more), named)
    value = example_of(tensor)
    if not method.endswith("_"):
        with value.fake_mode:
            value = getattr(value, method)()
    call.meta = node.meta | {"example_value": value}
    return call


def repeat_views_last(module: GraphModule) -> int:
    """Take the results that view a written input afresh, in ops at the end, and count those ops.

    With symbolic sizes, AOTAutograd gives such a result the strides and offset that it has in the
    input's updated copy, which is other memory than the program meant. These ops must run eagerly.
    """
    graph = module.graph
    inputs = placeholders_of(graph)
    if not any(map(is_scalar, graph.nodes)) or not (positions := written_inputs(module)):
        return 0
    written = {storage_of(example_of(inputs[index])) for index in positions}
    aliases = {
        node
        for node in graph.nodes
        if not written.isdisjoint(map(storage_of, tree_leaves(example_of(node))))
    }
    if not all(map(_can_be_repeated, aliases)):
        return 0
    repeats: dict[Node, Node] = {}

    def repeated(node: Node) -> Node:
        is_shape = isinstance(example_of(node), torch.Size)  # which no graph can return
        if node.op == "placeholder" or not (node in aliases or is_shape):
            return node
        for source in node.all_input_nodes:
            if example_of(source) is example_of(node):  # a write, or an op with nothing to do
                return repeated(source)
        if node not in repeats:
            sources = {source: repeated(source) for source in node.all_input_nodes}
            with graph.inserting_before(graph.output_node()):
                repeats[node] = graph.node_copy(node, sources.__getitem__)
        return repeats[node]

    output = graph.output_node()
    output.args = map_arg(output.args, lambda node: repeated(node) if node in aliases else node)
    module.recompile()
    return sum(not is_unpacking(node) for node in repeats.values())


def _can_be_repeated(node: Node) -> bool:
    has_body = any(source.op == "get_attr" for source in node.all_input_nodes)
    op = op_behind(node.target)
    reshapes_in_place = has_tag(op, torch.Tag.inplace_view) and op is not torch.ops.aten.detach_
    return not has_body and not reshapes_in_place
