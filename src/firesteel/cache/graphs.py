"""An fx graph as plain data, without its fakes: enough to run it in eager mode."""

from typing import Any, NamedTuple

from torch._subclasses.fake_tensor import is_fake
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate

from firesteel.cache.uncacheable import Uncacheable

_KEPT = ("stack_trace", "tensor_dict", "custom", "block", "written")  # of all `meta`


class _Value:
    def __init__(self, name: str) -> None:
        self.name = name


class _Row(NamedTuple):
    op: str
    target: Any
    arguments: Any
    name: str
    meta: dict[str, Any]


def reduced(module: GraphModule) -> tuple[Any, ...]:
    """For pickle."""
    rows, bodies = [], {}
    for node in module.graph.nodes:
        arguments = map_arg((node.args, node.kwargs), _stand_in)
        rows.append(_Row(node.op, node.target, arguments, node.name, _kept(node.meta)))
        if node.op in ("get_attr", "call_module"):
            bodies[node.target] = held = getattr(module, str(node.target), None)
            is_constant = "val" in node.meta and not is_fake(held)  # of an ATen graph
            if not (is_constant or isinstance(held, GraphModule)):
                raise Uncacheable(f"the graph holds {node.target} itself")
    return _module_of, (rows, bodies, _kept(module.meta))


def _stand_in(node: Node) -> Any:
    return _Value(node.name)


def _kept(meta: dict[str, Any]) -> dict[str, Any]:
    return {key: meta[key] for key in _KEPT if key in meta}


def _module_of(
    rows: list[_Row], bodies: dict[str, GraphModule], meta: dict[str, Any]
) -> GraphModule:
    graph, nodes = Graph(), dict[str, Any]()
    for row in rows:
        args, kwargs = map_aggregate(
            row.arguments, lambda e: nodes[e.name] if type(e) is _Value else e
        )
        nodes[row.name] = graph.create_node(row.op, row.target, args, kwargs, row.name)
        nodes[row.name].meta = row.meta
    module = _LazyGraphModule(bodies, graph)
    module.meta.update(meta)
    return module
