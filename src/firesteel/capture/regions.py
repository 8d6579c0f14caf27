"""The subgraphs of `flex_attention`, with the types that eager mode runs them in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves

from firesteel.capture.nodes import example_of, placeholders_of
from firesteel.compat.private import higher_order_name

# By op: the position of each subgraph among its arguments, and how its own inputs begin: with a
# score or its gradient, or a position. The last of the block mask's fields is its function.
_FUNCTIONS = {
    "flex_attention": {3: "spppp", 4: "pppp"},
    "flex_attention_backward": {7: "spppp", 8: "spppps", 9: "pppp"},
}


def fix_block_sizes(module: fx.GraphModule) -> None:
    """In Dynamo's graph, while a guard can still be added. A kernel's tiles depend on them."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            if higher_order_name(node.target) == "flex_attention":
                for size in node.args[4][-3:-1]:
                    int(example_of(size) if isinstance(size, fx.Node) else size)


def region_inputs(subgraph: fx.Node) -> list[Any] | None:
    """They are traced with 32-bit positions and the queries' type, and run with wider ones."""
    for user in subgraph.users:
        for position, kinds in _FUNCTIONS.get(higher_order_name(user.target) or "", {}).items():
            if tree_leaves(user.args[position])[-1] is subgraph:
                query = example_of(user.all_input_nodes[0])
                types = {"s": torch.promote_types(query.dtype, torch.float32), "p": torch.int64}
                with query.fake_mode:
                    return [query.new_empty((), dtype=types[kind]) for kind in kinds]
    return None


def retraced(module: fx.GraphModule, first_inputs: Sequence[Any]) -> fx.GraphModule:
    """The module, once each of its nodes has the example that follows from these."""
    given = [example_of(node) for node in placeholders_of(module.graph)]
    given[: len(first_inputs)] = first_inputs
    mode = first_inputs[0].fake_mode
    with disable_proxy_modes_tracing(), mode, enable_python_dispatcher(), torch.no_grad():
        _Examples(module).run(*given)
    return module


class _Examples(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr" and "val" in node.meta:
            return node.meta["val"]
        node.meta["val"] = value = super().run_node(node)
        return value
