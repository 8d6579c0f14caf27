"""A repeated block stays one op only where no rule would see more in its ops."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from firesteel.capture.blocks.calls import inline_blocks
from firesteel.capture.blocks.writes import return_updates
from firesteel.capture.effects import is_custom_op, written_by, written_storages
from firesteel.capture.nodes import (
    block_calls,
    bodies_in,
    example_of,
    needs_gradient,
    ops_of,
    placeholders_of,
    position_of,
    results_of,
)
from firesteel.capture.tensors import storage_of
from firesteel.reporting.journal import Journal
from firesteel.semantics.rules import EAGER_OPS, EagerRule


def settle_blocks(module: GraphModule, inputs: Sequence[Any], journal: Journal) -> None:
    """Leave the calls that can be compiled as one, and put ops in the place of the others."""
    if not block_calls(module):
        return
    return_updates(module)
    for body, calls in bodies_in(module).items():
        _drop_unused_results(module, body, calls)
    general = next(_reasons_in_graph(module, inputs), None)
    written, returned = written_storages(module), set(module.graph.output_node().all_input_nodes)
    for body, calls in bodies_in(module).items():
        common = general or next(_reasons_in_body(body), None)
        for call in calls:
            if reason := common or next(_reasons_at(call, body, written, returned), None):
                body.meta["block"].note_retrace(journal, f"after Dynamo, since {reason}")
                inline_blocks(module, [call])


def _drop_unused_results(module: GraphModule, body: GraphModule, calls: Sequence[Node]) -> None:
    """One that needs a gradient is dropped call by call, or backward would be given zeros."""
    ends = results_of(body.graph)
    used = {call: {position_of(pick) for pick in call.users if pick.users} for call in calls}
    shared = {n for each in used.values() for n in each if not needs_gradient(ends[n])}
    names: dict[tuple[Any, ...], str] = {}
    for call in calls:
        kept = tuple(sorted(used[call] | shared))
        if len(kept) == len(ends):
            continue
        held: Any = call.args[0]
        if kept not in names:
            graph = Graph()
            copies: Any = graph.graph_copy(body.graph, {})
            graph.output(tuple(copies[position] for position in kept))
            names[kept] = f"{held.target}_{len(names)}"
            setattr(module, names[kept], variant := _LazyGraphModule(body, graph))
            variant.meta.update(body.meta)
        held.target = names[kept]
        call.meta["example_value"] = tuple(example_of(call)[position] for position in kept)
        for pick in list(call.users):
            if pick.users:
                pick.update_arg(1, kept.index(position_of(pick)))
            else:
                module.graph.erase_node(pick)
        module.recompile()


def _reasons_in_graph(module: GraphModule, inputs: Sequence[Any]) -> Iterator[str]:
    ops = [node for part in (module, *bodies_in(module)) for node in ops_of(part.graph)]
    if any(is_custom_op(node.target) and written_by(node) for node in ops):
        yield "a custom op writes to a tensor"
    if torch._functorch.config.activation_memory_budget != 1:
        yield "the memory budget is for the whole graph"
    if hasattr(module, "saved_tensors_hooks_pack_0"):
        yield "hooks for saved tensors are traced into the graph"
    yield from _rules_that_fire(module, inputs)


def _reasons_in_body(body: GraphModule) -> Iterator[str]:
    return _rules_that_fire(body, [example_of(node) for node in placeholders_of(body.graph)])


def _rules_that_fire(module: GraphModule, inputs: Sequence[Any]) -> Iterator[str]:
    ops = ops_of(module.graph)
    for rule in EagerRule:
        if rule.action == EAGER_OPS and rule.find and any(rule.find(ops, inputs)):
            yield f"a rule leaves some ops to eager mode ({rule.reason})"


def _reasons_at(
    call: Node, body: GraphModule, written: set[int], returned: set[Node]
) -> Iterator[str]:
    given = [node for node in call.all_input_nodes if torch.is_tensor(example_of(node))]
    own = set(map(storage_of, written_by(call)))
    if any(node.op != "placeholder" and storage_of(example_of(node)) in own for node in given):
        yield "it writes to a tensor that the graph has made"
    results = list(map(storage_of, example_of(call)))
    leaving = {storage_of(example_of(node)) for node in returned}
    if any(results.count(each) > 1 and each in written | leaving for each in results):
        yield "its results share memory, and are written to or returned"
    if needs_gradient(call):
        inputs = {storage_of(example_of(node)) for node in given if node.op == "placeholder"}
        if (inputs - own) & written:
            yield "an input that backward may need is written to"
        is_returned = any(pick in returned and needs_gradient(pick) for pick in call.users)
        if is_returned and any(EagerRule.RESULT_IN_USE.find(ops_of(body.graph), ())):  # type: ignore[misc]
            yield "the graph returns a tensor that the block also uses"
