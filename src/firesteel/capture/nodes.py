"""Reading an fx graph's nodes: their fake values, their names and the user's lines."""

import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

import torch
from torch._guards import detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Interpreter, Node, Proxy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols, guard_scalar
from torch.utils._pytree import tree_leaves, tree_map_only

from firesteel.installed import is_installed
from firesteel.ir.origin import Origin

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_TORCH_FOLDER = torch.__file__.removesuffix("__init__.py")
_PYTHON_FOLDER = os.path.join(os.path.dirname(operator.__file__), "")
_OUR_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
GraphFunction = Callable[..., Sequence[Any]]  # called as Dynamo calls a graph
SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(node: Node) -> Any:
    """The node's fake value, in a graph from Dynamo or from AOTAutograd."""
    return node.meta.get("example_value", node.meta.get("val"))


def specialised(tree: Any, *kinds: type) -> Any:
    """With a guarded constant for each proxy of such a symbolic number, unless data decides it."""

    def constant_if_known(proxy: Proxy) -> Any:
        value = example_of(proxy.node)
        is_known = isinstance(value, kinds) and not free_unbacked_symbols(value)
        return guard_scalar(value) if is_known else proxy

    return tree_map_only(Proxy, constant_if_known, tree)


def fake_mode_of(module: GraphModule) -> Any:
    values = [example_of(node) for node in module.graph.nodes]
    with tracing(None):
        return detect_fake_mode(values) or FakeTensorMode(shape_env=ShapeEnv())


def needs_gradient(node: Node) -> bool:
    return any(getattr(value, "requires_grad", False) for value in tree_leaves(example_of(node)))


def placeholders_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def calls_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.startswith("call_")]


def ops_of(graph: Graph) -> list[Node]:
    return [node for node in calls_of(graph) if not is_unpacking(node)]


def results_of(graph: Graph) -> Sequence[Any]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def is_unpacking(node: Node) -> bool:
    """Whether the node only takes one result out of an op's several."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and isinstance(example_of(source), tuple | list)


def position_of(pick: Node) -> int:
    """Which of an op's several results the node takes."""
    return cast(int, pick.args[1])


def call_block(body: GraphModule, *inputs: Any) -> Any:
    """The op that stands for one call of a repeated block. See `capture/blocks/`."""
    if not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL):
        return body.forward(*inputs)
    traced = body.meta.get("traced")  # AOTAutograd is at work.
    results = traced and traced.call(inputs)
    return Interpreter(body).run(*inputs) if results is None else results


def block_calls(module: GraphModule) -> list[Node]:
    return module.graph.find_nodes(op="call_function", target=call_block)


def body_of(call: Node) -> GraphModule:
    return operator.attrgetter(str(call.all_input_nodes[0].target))(call.graph.owning_module)


def bodies_in(module: GraphModule) -> dict[GraphModule, list[Node]]:
    """The body of each repeated block, with its calls."""
    bodies = defaultdict(list)
    for call in block_calls(module):
        bodies[body_of(call)].append(call)
    return bodies


def op_name(node: Node) -> str:
    if isinstance(node.target, str) or hasattr(node.target, "_schema"):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def is_in_torch(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER)


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_FOLDER)


def is_in_python(file: str) -> bool:
    return file.startswith((_PYTHON_FOLDER, "<frozen")) and not is_installed(file)


@lru_cache(maxsize=1024)
def users_line(stack: str) -> tuple[str, int] | None:
    """The innermost line of a printed stack, outside torch if there is one."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack)]
    frames = [frame for frame in frames if not is_in_torch(frame[0])] or frames
    return frames[-1] if frames else None


def origin_of(node: Node) -> Origin:
    return Origin(node.name, op_name(node), *users_line(node.meta.get("stack_trace") or "") or ())


def whole_graph(module: GraphModule) -> list[Origin]:
    """Where the graph begins, for a fault that lies in no one op."""
    return [replace(origin_of(node), op="a whole graph") for node in calls_of(module.graph)[:1]]


def is_recomputed(node: Node) -> bool:
    """Constants and arithmetic on scalar inputs are repeated in each piece that needs them.

    Passing a symbolic float from piece to piece would fix its value.
    """
    if node.op == "get_attr":
        return True
    value = example_of(node)
    if node.op == "placeholder" or not isinstance(value, SCALARS) or not value.node.has_hint():
        return False
    if node.target == "item":
        return node.all_input_nodes[0].op == "placeholder"
    return all(
        is_recomputed(source) or (source.op == "placeholder" and is_scalar(source))
        for source in node.all_input_nodes
    )


def is_scalar(node: Node) -> bool:
    return isinstance(example_of(node), SCALARS)
