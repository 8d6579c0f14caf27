"""Running one of Dynamo's graphs as a sequence of pieces, some compiled and some not."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate

from firesteel.capture.modes import Modes
from firesteel.capture.nodes import (
    GraphFunction,
    calls_of,
    example_of,
    fake_mode_of,
    is_recomputed,
    is_scalar,
    is_unpacking,
    op_name,
    ops_of,
    placeholders_of,
    results_of,
)
from firesteel.contain.captured import Captured
from firesteel.contain.fitting import FittedPiece

CompileGraph = Callable[[GraphModule, Sequence[Any]], GraphFunction]

# The ops that begin a mode in which a piece can be compiled, and how to be in that mode.
_MODES: dict[str, Callable[..., AbstractContextManager[Any]]] = {
    "_enter_autocast": torch.autocast,
    "_enter_inference_mode": torch.inference_mode,
    "_set_grad_enabled": torch.set_grad_enabled,
}


_PASSABLE = (torch.Tensor, torch.SymInt, int)


@dataclass(frozen=True)
class Piece:
    """`inputs` and `outputs` are nodes of the graph that the piece was cut from."""

    module: GraphModule
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


@dataclass(frozen=True)
class Region:
    """A `with` block or a transform such as `vmap`: the positions of its first and last op."""

    first: int
    last: int


class Splitter:
    """Positions count the graph's ops, as listed in `ops`. A cut at n falls just before op n."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self._modes = module, Modes.current()
        self.ops = ops_of(module.graph)
        self._regions = _find_regions(self.ops, self._modes.grad)

    def can_cut(self, position: int) -> bool:
        """Whether only modes that we can enter, and tensors of known size, would have to pass."""
        inside = (r for r in self._regions if r.first < position <= r.last)
        if not all(op_name(self.ops[region.first]) in _MODES for region in inside):
            return False
        later = set(self.ops[position:])
        for node in {source for op in later for source in op.all_input_nodes} - later:
            maker, value = node.all_input_nodes[0] if is_unpacking(node) else node, example_of(node)
            if maker in later or node.op == "placeholder" or value is None or is_recomputed(node):
                continue
            if not isinstance(value, _PASSABLE) or free_unbacked_symbols(value):
                return False
        return True

    def runs(self, eager: Set[int], cuts: Set[int] = frozenset()) -> list[tuple[range, bool]]:
        """Consecutive runs of ops that cover the graph, each with whether it is compiled."""
        eager = set(eager)
        for region in self._regions:
            span = range(region.first, region.last + 1)
            if eager.isdisjoint(span) and cuts.isdisjoint(span[1:]):
                continue
            # Compiled code cannot hold half of a region.
            is_mode = op_name(self.ops[region.first]) in _MODES
            eager.update((region.first, region.last) if is_mode else span)
        runs, start = [], 0
        for position in range(1, len(self.ops) + 1):
            changes = (position in eager) != (start in eager)
            if position == len(self.ops) or position in cuts or changes:
                runs.append((range(start, position), start not in eager))
                start = position
        shapes = {p for span, is_compiled in runs if is_compiled for p in self._shapes_from(span)}
        return self.runs(eager | shapes, cuts) if shapes else runs

    def _shapes_from(self, span: range) -> Iterator[int]:
        """The ops whose `torch.Size` is needed beyond the span. No compiled graph returns one."""
        inside = {node for position in span for node in _with_unpacking(self.ops[position])}
        for position in span:
            node = self.ops[position]
            if isinstance(example_of(node), torch.Size) and not inside.issuperset(node.users):
                yield position

    def piece(self, span: range) -> Piece:
        nodes: list[Node] = []
        for position in span:
            nodes += _with_unpacking(self.ops[position])
        return cut_out(self.module, nodes)

    @contextmanager
    def modes_at(self, position: int) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._modes.entered())
            for region in self._regions:
                opener = self.ops[region.first]
                if region.first < position <= region.last:
                    stack.enter_context(_MODES[op_name(opener)](*opener.args))
            yield

    def compile(self, piece: Piece, position: int, compile_graph: CompileGraph) -> GraphFunction:
        """This works long after Dynamo has finished too, as it needs only the graph's fakes."""
        with self.modes_at(position), tracing(TracingContext(fake_mode_of(self.module))):
            return compile_graph(piece.module, [example_of(node) for node in piece.inputs])

    def guards(self) -> list[Any]:
        """The conditions on sizes that compilers have relied on so far."""
        return [guard.expr for guard in fake_mode_of(self.module).shape_env.guards]

    def assemble(
        self, runs: Sequence[tuple[range, bool]], compile_graph: CompileGraph, enforced: int | None
    ) -> GraphFunction:
        """Dynamo checks the first `enforced` of `guards()`, or all if it is still at work."""
        pieces = [self.piece(span) for span, _ in runs]
        compiled = {
            piece: self.compile(piece, span.start, compile_graph)
            for piece, (span, is_compiled) in zip(pieces, runs, strict=True)
            if is_compiled and has_work(piece)
        }
        conditions = [] if enforced is None else self.guards()[enforced:]
        fitted = {p: FittedPiece(p.module, run, conditions).run for p, run in compiled.items()}
        steps = [
            (piece, fitted.get(piece) or Captured(piece.module).run_eagerly) for piece in pieces
        ]
        return _Sequence(self.module, steps).run


def cut_out(module: GraphModule, nodes: Sequence[Node]) -> Piece:
    """The piece takes every symbolic size of the whole graph, since its tensors may need any."""
    inside = set(nodes)
    body: dict[Node, None] = {}
    inputs = dict.fromkeys(filter(is_scalar, placeholders_of(module.graph)))

    def include(node: Node) -> None:
        for source in node.all_input_nodes:
            if source not in inside and not is_recomputed(source):
                inputs[source] = None
            elif source not in body:
                include(source)
        body[node] = None

    for node in nodes:
        include(node)
    outputs = [node for node in nodes if _is_needed_outside(node, inside)]

    graph = Graph()
    copies = {}
    for source in inputs:
        copies[source] = graph.placeholder(source.name)
        copies[source].meta = {"example_value": example_of(source)}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return Piece(GraphModule(module, graph), tuple(inputs), tuple(outputs))


def _is_needed_outside(node: Node, inside: set[Node]) -> bool:
    if is_recomputed(node):
        return any(user.op == "output" for user in node.users)
    return any(user not in inside for user in node.users)


def has_work(piece: Piece) -> bool:
    return not all(map(is_recomputed, calls_of(piece.module.graph)))


def _with_unpacking(node: Node) -> list[Node]:
    return [node, *(n for user in node.users if is_unpacking(user) for n in _with_unpacking(user))]


def _find_regions(ops: Sequence[Node], grad: bool) -> list[Region]:
    """Dynamo writes a region as two ops, which their names give away."""
    regions: list[Region] = []
    opened: list[int] = []
    grad_changed_at = None
    for position, node in enumerate(ops):
        name = op_name(node)
        if name == "_set_grad_enabled":
            if grad_changed_at is None and node.args[0] != grad:
                grad_changed_at = position
            elif grad_changed_at is not None and node.args[0] == grad:
                regions.append(Region(grad_changed_at, position))
                grad_changed_at = None
        elif name.startswith("_enter_") or name.endswith("_increment_nesting"):
            opened.append(position)
        elif opened and (name.startswith("_exit_") or name.endswith("_decrement_nesting")):
            regions.append(Region(opened.pop(), position))
    unclosed = opened if grad_changed_at is None else [*opened, grad_changed_at]
    regions += [Region(first, len(ops) - 1) for first in unclosed]
    # Inner regions come first, so that what they make eager is seen by the outer ones.
    return sorted(regions, key=lambda region: region.last - region.first)


class _Sequence:
    """It knows values by their nodes' names, so that it can be stored."""

    def __init__(self, module: GraphModule, steps: Sequence[tuple[Piece, GraphFunction]]) -> None:
        def names(nodes: Iterable[Node]) -> list[str]:
            return [node.name for node in nodes]

        self._inputs = names(placeholders_of(module.graph))
        self._results = map_arg(results_of(module.graph), lambda node: _Named(node.name))
        needed_later = set(module.graph.output_node().all_input_nodes)
        held = [node for node in needed_later if node.op == "get_attr"]
        self._constants = {n.name: operator.attrgetter(str(n.target))(module) for n in held}
        self._steps: list[tuple[GraphFunction, list[str], list[str], list[str]]] = []
        for piece, run in reversed(steps):
            finished = (node for node in piece.inputs if node not in needed_later)
            self._steps.insert(0, (run, names(piece.inputs), names(piece.outputs), names(finished)))
            needed_later.update(piece.inputs)

    def run(self, *arguments: Any) -> Sequence[Any]:
        values = dict(zip(self._inputs, arguments, strict=True)) | self._constants
        for run, inputs, outputs, finished in self._steps:
            values.update(zip(outputs, run(*map(values.get, inputs)), strict=True))
            for name in finished:
                del values[name]
        return map_aggregate(self._results, lambda e: values[e] if type(e) is _Named else e)


class _Named(str):
    pass
