"""Running a captured graph as the user's code would have run."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from firesteel.capture.nodes import calls_of, op_name


def function_of(module: GraphModule) -> Callable[..., Any]:
    """Unlike the module, this fires no global hooks and does not print the errors it raises."""
    return _as_written(module).forward


def _as_written(module: GraphModule, is_backward: bool = False) -> GraphModule:
    """Dynamo respells `assert`, and makes two subgraphs that are right only when traced."""
    bodies = {name: body for name, body in module.named_children() if isinstance(body, GraphModule)}
    if not bodies and not is_backward and not any(map(_is_assert, module.graph.nodes)):
        _ = module.code  # Dynamo's graphs put off generating theirs.
        return module

    graph = copy.deepcopy(module.graph)
    calls = calls_of(graph)
    for node in calls:
        if op_name(node) in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
            node.target, node.kwargs = _checkpoint, {}
        elif _is_assert(node):
            node.target = torch._assert
    # The backward of an `autograd.Function` is traced inside a `no_grad` that it was not given.
    ends = {*calls[:1], *calls[-1:]}
    if is_backward and set(map(op_name, ends)) == {"_set_grad_enabled"}:
        for node in ends:
            graph.erase_node(node)
    result = GraphModule(module, graph)
    for name, body in bodies.items():
        setattr(result, name, _as_written(body, name.startswith("bwd_body")))
    return result


def _is_assert(node: Node) -> bool:
    if op_name(node) != "_assert_async":
        return False
    innermost = node.meta.get("stack_trace", "").rpartition('File "')[2]
    return "_assert_async" not in innermost


def _checkpoint(body: GraphModule, *inputs: Any) -> Any:
    """The op that this stands for draws new random numbers when it computes the body again."""
    return checkpoint(body.forward, *inputs, use_reentrant=False)
