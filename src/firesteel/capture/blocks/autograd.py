"""AOTAutograd traces a block's body once. In the graph around it, each call stays one op.

The body has its own forward and backward graph. All that the one saves for the other passes
through the outer trace as a single token, which `save_for_blocks` then spells out.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    track_tensor_tree,
)

from firesteel.capture.blocks.frozen import WeightsNeeded
from firesteel.capture.blocks.results import FakeResults
from firesteel.capture.effects import written_inputs
from firesteel.capture.nodes import (
    block_calls,
    bodies_in,
    body_of,
    call_block,
    calls_of,
    example_of,
    op_name,
    placeholders_of,
    position_of,
    results_of,
)
from firesteel.capture.tensors import empty_fake, spelt, storage_of

aten = torch.ops.aten
TraceBody = Callable[[GraphModule], tuple[dict[str, GraphModule], Any]]


class UnusedResult(Exception):
    """Zeros for its gradient would reach weights that eager mode gives none."""


def trace_blocks(module: GraphModule, trace: TraceBody) -> None:
    """A body that cannot stay one op is left as it is, and traced through at each call."""
    for body in bodies_in(module):
        if "traced" not in body.meta:
            with body.meta["block"].modes.entered():
                graphs, facts = trace(_with_distinct_results(body))
            obstacle = body.meta["block"].obstacle = next(_obstacles(graphs, facts), None)
            body.meta["traced"] = None if obstacle else TracedBody(graphs, facts)


def _with_distinct_results(body: GraphModule) -> GraphModule:
    """AOTAutograd would return the tensor that several results view, and view it again later."""
    storages = [storage_of(example_of(node)) for node in results_of(body.graph)]
    if len(set(storages)) == len(storages):
        return body
    graph = Graph()
    results: Any = graph.graph_copy(body.graph, {})
    with_sizes = [(each, graph.call_method("size", (each,))) for each in results]
    graph.output(tuple(graph.call_function(aten._unsafe_view, pair) for pair in with_sizes))
    return _LazyGraphModule(body, graph)


def _obstacles(graphs: dict[str, GraphModule], facts: Any) -> Iterator[str]:
    """A call has none of AOTAutograd's wrappers around it, and its tensors' offsets may differ."""
    nodes = [node for graph in graphs.values() for node in calls_of(graph.graph)]
    if any(node.meta.get("unbacked_bindings") for node in nodes):
        yield "it has a size or a number that depends on data"
    kinds = {each.output_type.name for each in facts.output_info}
    if kinds - {"non_alias", "unsafe_view_alias"} or facts.num_intermediate_bases:
        yield "it returns a view that autograd must know of"
    if any(each.mutation_type.name == "MUTATED_OUT_GRAPH" for each in facts.input_info):
        yield "it changes a tensor in a way that autograd must know of"
    if facts.tokens or facts.is_rng_op_functionalized:
        yield "its effects must be kept in order"
    if any(re.search("as_strided|storage_offset|set_", op_name(node)) for node in nodes):
        yield "it depends on where a tensor lies in its storage"


class TracedBody:
    """The forward graph gives the results, the sizes that backward needs, and what is saved."""

    def __init__(self, graphs: dict[str, GraphModule], facts: Any) -> None:
        self.forward = graphs.get("inference") or graphs["forward"]
        self.backward = graphs.get("backward")
        self._inputs = [example_of(node) for node in placeholders_of(self.forward.graph)]
        ends, self.count = results_of(self.forward.graph), len(facts.output_info)
        self._results = FakeResults([example_of(node) for node in ends[: self.count]])
        self.differentiable = [each.requires_grad for each in facts.output_info]
        for graph in graphs.values():
            for node in graph.graph.nodes:  # A fault is blamed on a node by its name.
                node.name = f"{node.name}_in_block"
        self._sizes: list[Node] = []
        if self.backward is not None:
            self._arrange(self.backward, ends[: self.count], ends[self.count :])
        for graph in graphs.values():
            graph.meta["written"] = written_inputs(graph)
            graph.recompile()

    def _arrange(
        self, backward: GraphModule, results: Sequence[Node], saved: Sequence[Node]
    ) -> None:
        """Backward comes to take the inputs and results that it needs, sizes, the gradients of the
        results, and then the rest of what is saved."""
        shared = [*placeholders_of(self.forward.graph), *results]
        taken = placeholders_of(backward.graph)  # sizes, saved tensors, and then gradients
        in_order = sorted(saved, key=lambda node: torch.is_tensor(example_of(node)))
        pairs, gradients_in = list(zip(in_order, taken, strict=False)), taken[len(saved) :]
        outside = [pair for pair in pairs if pair[0] in shared]
        sizes = [p for p in pairs if p[0] not in shared and not torch.is_tensor(example_of(p[0]))]
        own = [pair for pair in pairs if pair not in outside and pair not in sizes]
        self.needed = [shared.index(node) for node, _ in outside]
        self._sizes = [node for node, _ in sizes]
        self.tangents = [example_of(node) for node in gradients_in]
        self.forward.graph.output_node().args = ((*results, *self._sizes, *(n for n, _ in own)),)
        self.forward.meta["token"] = len(results) + len(self._sizes)  # its place among the results
        self.forward.graph.output_node().meta.pop("desc", None)  # All keep their traced strides.
        first = next(node for node in backward.graph.nodes if node.op != "placeholder")
        for node in [*(n for _, n in outside + sizes), *gradients_in, *(n for _, n in own)]:
            first.prepend(node)
        gradients = results_of(backward.graph)
        self.has_gradient = [each is not None for each in gradients]
        given = set(map(storage_of, map(example_of, placeholders_of(backward.graph))))
        kept = [_copy(n) if storage_of(example_of(n)) in given else n for n in gradients if n]
        backward.graph.output_node().args = (tuple(kept),)
        self._gradients = FakeResults([example_of(node) for node in kept])

    def call(self, inputs: Sequence[Any]) -> Sequence[Tensor] | None:
        """None for inputs that AOTAutograd has traced otherwise than Dynamo."""
        written = (inputs[position] for position in self.forward.meta["written"])
        if all(map(_is_like, inputs, self._inputs)) and all(map(_is_an_input, written)):
            return _Call.apply(self, *inputs) if self.backward else self.call_forward(inputs)[0]
        if any(isinstance(each, str) for each in inputs):
            raise WeightsNeeded
        return None

    def call_forward(self, inputs: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Any]]:
        """Also gives what backward takes, but for the gradients: it ends with the token."""
        plain, written = list(map(_unwrapped, inputs)), self.forward.meta["written"]

        def fakes(mode: Any) -> list[Any]:
            token = [torch.empty(0)] if self.backward else []
            changed = [_like(plain[position], mode) for position in written]
            return [*self._results.make(mode), *map(example_of, self._sizes), *token, *changed]

        values = _add_call(self.forward, plain, fakes)
        for position in reversed(written):
            _replace(inputs[position], values.pop())
        results, shared = values[: self.count], [*plain, *values]
        kept = [shared[position] for position in self.needed] if self.backward else []
        return tuple(map(FunctionalTensor.to_functional, results)), [*kept, *values[self.count :]]

    def call_backward(self, kept: Sequence[Any], gradients: Sequence[Any]) -> list[Tensor | None]:
        assert self.backward is not None
        given = [each for each, needs in zip(gradients, self.differentiable, strict=True) if needs]
        if any(each is None for each in given):
            raise UnusedResult
        tangents = [_unwrapped(_laid_out(*pair)) for pair in zip(given, self.tangents, strict=True)]
        found = _add_call(self.backward, [*kept[:-1], *tangents, kept[-1]], self._gradients.make)
        wrapped = map(FunctionalTensor.to_functional, found)
        return [next(wrapped) if is_there else None for is_there in self.has_gradient]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, body: TracedBody, *inputs: Any) -> Any:
        results, context.kept = body.call_forward(inputs)
        context.body = body
        context.set_materialize_grads(False)
        pairs = zip(results, body.differentiable, strict=True)
        context.mark_non_differentiable(*(each for each, needs in pairs if not needs))
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, *context.body.call_backward(context.kept, gradients)


def _add_call(
    body: GraphModule, inputs: Sequence[Any], fakes: Callable[[Any], list[Any]]
) -> list[Any]:
    with disable_functional_mode(), disable_proxy_modes_tracing():
        results = fakes(active_fake_mode())
    if mode := get_proxy_mode():  # AOTAutograd's first pass only watches.
        tracer: Any = mode.tracer
        if body not in tracer.root.children():
            tracer.root.register_module(tracer.get_fresh_qualname("block"), body)
        arguments = body, *map(tracer.unwrap_proxy, inputs)
        proxy = tracer.create_proxy("call_function", call_block, arguments, {})
        with disable_functional_mode():
            track_tensor_tree(results, proxy, constant=None, tracer=tracer)
    return list(results)


def _unwrapped(value: Any) -> Any:
    return value.from_functional() if isinstance(value, FunctionalTensor) else value


def _replace(tensor: FunctionalTensor, value: Tensor) -> None:
    tensor.replace_(value)
    tensor.commit_update()
    tensor.sync()


def _is_an_input(tensor: Tensor) -> bool:
    """Any other tensor may stand for several, and cannot be written to."""
    mode: Any = get_proxy_mode()
    return mode is None or mode.tracer.unwrap_proxy(_unwrapped(tensor)).node.op == "placeholder"


def _is_like(value: Any, example: Any) -> bool:
    if isinstance(value, str):  # the name of a frozen weight
        return True
    if not torch.is_tensor(value) or not torch.is_tensor(example):
        return not torch.is_tensor(value) and not torch.is_tensor(example)
    return isinstance(value, FunctionalTensor) and _form(value) == _form(example)


def _form(tensor: Tensor) -> object:
    sizes, strides = spelt(tensor.shape), spelt(tensor.stride())
    steps = [step for size, step in zip(sizes, strides, strict=True) if size != 1]
    return tensor.dtype, sizes, steps


def _like(example: Tensor, mode: Any) -> Tensor:
    return empty_fake(mode, example.shape, example.stride(), example)


def _laid_out(gradient: Tensor, example: Tensor) -> Tensor:
    if _form(gradient) == _form(example):
        return gradient
    order = example.dim_order()
    back = [order.index(dim) for dim in range(len(order))]
    return gradient.permute(order).contiguous().permute(back)


def _copy(gradient: Node) -> Node:
    """Autograd may keep a gradient, which must then be nobody else's."""
    with gradient.graph.inserting_before(gradient.graph.output_node()):
        copy = gradient.graph.call_function(aten.clone.default, (gradient,))
    with example_of(gradient).fake_mode:
        copy.meta = gradient.meta | {"val": example_of(gradient).clone()}
    return copy


def save_for_blocks(forward: GraphModule, backward: GraphModule | None = None) -> None:
    """Put the tensors that each call saves in the place of its token. A call that no gradient
    reaches has one too, which nothing takes."""
    saved: dict[str, list[Node]] = {}
    for call in block_calls(forward):
        if "token" in body_of(call).meta:
            saved |= _spell_out_token(call)
    if not saved or backward is None:
        return
    for call in block_calls(backward):
        token: Any = call.args[-1]
        with backward.graph.inserting_before(token):
            given = [backward.graph.placeholder(pick.name) for pick in saved[token.name]]
        for node, pick in zip(given, saved[token.name], strict=True):
            node.meta["val"] = example_of(pick)
        call.args = (*call.args[:-1], *given)
        backward.graph.erase_node(token)
    output, ends = forward.graph.output_node(), results_of(forward.graph)
    tokens = {end: saved[end.name] for end in output.all_input_nodes if end.name in saved}
    output.args = (tuple(each for end in ends for each in tokens.get(end, [end])),)
    if kinds := output.meta.get("desc"):  # Torch drops these where it saves a random state.
        pairs = zip(ends, kinds, strict=True)
        output.meta["desc"] = [kind for end, kind in pairs for _ in tokens.get(end, [end])]
    for token in tokens:
        forward.graph.erase_node(token)
    forward.recompile()
    backward.recompile()


def _spell_out_token(call: Node) -> dict[str, list[Node]]:
    """Gives a pick of each saved tensor, by the name of the token's pick."""
    body, values, graph = body_of(call), example_of(call), call.graph
    first = body.meta["token"]
    fakes = [_like(example_of(n), values[first].fake_mode) for n in results_of(body.graph)[first:]]
    call.meta["val"] = (*values[:first], *fakes, *values[first + 1 :])
    tokens = [pick for pick in call.users if position_of(pick) == first]
    for later in [pick for pick in call.users if position_of(pick) > first]:
        later.update_arg(1, position_of(later) + len(fakes) - 1)

    def pick(token: Node, position: int) -> Node:
        with graph.inserting_before(token):
            name = f"{token.name}_saved_{position}"
            node = graph.create_node("call_function", operator.getitem, (call, position), name=name)
        node.meta["val"] = fakes[position - first]
        return node

    return {each.name: [pick(each, first + n) for n in range(len(fakes))] for each in tokens}


def write_blocks_in_place(module: GraphModule) -> None:
    """To the outer trace, a call gave new values for what it writes. Its body does write them."""
    writers = [call for call in block_calls(module) if body_of(call).meta["written"]]
    for call in writers:
        body, values = body_of(call), example_of(call)
        written = body.meta["written"]
        first = len(values) - len(written)
        call.meta["val"] = tuple(values[:first])
        for pick in [each for each in call.users if position_of(each) >= first]:
            target: Any = call.args[1 + written[position_of(pick) - first]]
            for user in pick.replace_all_uses_with(target):
                if user.target is aten.copy_.default and user.args[0] is user.args[1]:
                    user.replace_all_uses_with(target)
                    module.graph.erase_node(user)
            module.graph.erase_node(pick)
    if writers:
        module.recompile()
