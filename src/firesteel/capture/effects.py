"""What running a graph does besides giving its results, which decides whether it can be rerun."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from firesteel.capture.nodes import (
    body_of,
    call_block,
    calls_of,
    example_of,
    op_name,
    placeholders_of,
)
from firesteel.capture.tensors import storage_of, tensors_in
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE
from firesteel.lowering.graph import Effects

_TORCH_NAMESPACES = ("aten", "prims", "higher_order", "profiler")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_UNREPEATABLE_OPS = ("with_effects", "triton_kernel_wrapper_mutation", "_print", "print", "set_")
_RUNNING_STATISTICS = ("batch_norm", "instance_norm")


def effects_of(module: GraphModule) -> Effects:
    custom = any(is_custom_op(target) for node in _all_calls(module) for target in _targets(node))
    return Effects(tuple(written_inputs(module)), _is_repeatable(module), custom)


def _is_repeatable(module: GraphModule) -> bool:
    """False if the graph talks to other processes or to the user, or changes what it holds."""
    held = {storage_of(example_of(node)) for node in module.graph.nodes if node.op == "get_attr"}
    if held - {None} and held & written_storages(module):
        return False
    if any(hasattr(example_of(node), "device_mesh") for node in placeholders_of(module.graph)):
        return False
    return not any(
        namespace_of(node.target) in _COLLECTIVE_NAMESPACES
        or op_name(node).removeprefix("aten.").partition(".")[0] in _UNREPEATABLE_OPS
        or node.op == "call_module"
        for node in _all_calls(module)
    )


def is_custom_op(target: Any) -> bool:
    return namespace_of(target) not in (None, *_TORCH_NAMESPACES)


def namespace_of(target: Any) -> str | None:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0]
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def written_inputs(module: GraphModule) -> list[int]:
    """The positions of the inputs that the graph writes to."""
    written = written_storages(module)
    inputs = placeholders_of(module.graph)
    return [index for index, node in enumerate(inputs) if storage_of(example_of(node)) in written]


def written_storages(module: GraphModule) -> set[int]:
    written = [value for node in _all_calls(module) for value in written_by(node)]
    for node in module.graph.nodes:
        if node.target is operator.setitem:  # Torch 2.10 does not run one that assigns a number.
            written.append(example_of(node.all_input_nodes[0]))
        # Dynamo ran the graph on these values, so their counters show any write, however spelt.
        for value in tensors_in(tree_leaves(node.meta.get("example_value"))):
            if not value.is_inference() and value._version > 0:
                written.append(value)
    return {storage for storage in map(storage_of, written) if storage is not None}


def start_unwritten(
    original: Original, converter: Any, described: Any, *args: Any, **more: Any
) -> Any:
    """A row of `compat/patches.py`, so that a counter above zero means a write."""
    is_new = converter.get_tensor_memo(described) is None and not described.is_view
    fake = original(converter, described, *args, **more)
    if is_new and not fake.is_inference() and fake._version:
        arguments: Any = ((fake,), (0,)) if RELEASE >= (2, 7) else (fake, 0)
        torch._C._autograd._unsafe_set_version_counter(*arguments)
    return fake


def is_only_a_statistic(node: Node) -> bool:
    """Whether the graph updates this input without its results depending on it."""
    return all(
        op_name(user) in _RUNNING_STATISTICS
        or (op_name(user) == "add_" and user.args[0] is node and not user.users)
        for user in node.users
    )


def written_by(node: Node) -> list[Any]:
    """Writes that need not count as one in a tensor's version."""
    arguments: list[Any] = []
    if node.target is call_block:
        arguments = [node.args[1 + position] for position in body_of(node).meta["written"]]
    if op_name(node) in _RUNNING_STATISTICS and _updates_statistics(node):
        arguments = [source for source in node.all_input_nodes[1:] if not _is_trained(source)]
    for schema in _schemas(node.target):
        for position, parameter in enumerate(schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                given = node.args[position : position + 1] or node.kwargs.get(parameter.name)
                arguments += tree_leaves(given)
    return [example_of(argument) for argument in arguments if isinstance(argument, Node)]


def _updates_statistics(node: Node) -> bool:
    flags = [value for value in node.args[5:6] or node.kwargs.values() if isinstance(value, bool)]
    return any(flags)


def _is_trained(node: Node) -> bool:
    value = example_of(node)
    return isinstance(value, torch.nn.Parameter) or getattr(value, "requires_grad", False)


def _schemas(target: Any) -> list[Any]:
    if isinstance(target, torch._ops.OpOverloadPacket) and is_custom_op(target):
        return [getattr(target, name)._schema for name in target.overloads()]
    return [target._schema] if isinstance(target, torch._ops.OpOverload) else []


def _targets(node: Node) -> tuple[Any, ...]:
    """A higher-order op, such as the functional form of a custom op, takes an op first."""
    return node.target, *node.args[:1]


def _all_calls(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from calls_of(part.graph)
