"""A block that updates its activations in place, as by `x += update`, returns them instead.

AOTAutograd lets a call write only to the graph's own inputs, and would trace through any other.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from firesteel.capture.nodes import bodies_in, example_of, needs_gradient, results_of
from firesteel.capture.tensors import MemoryOrder, storage_of

_FROM_OUTSIDE = ("placeholder", "get_attr")


def return_updates(module: GraphModule) -> None:
    for body, calls in bodies_in(module).items():
        if not body.meta["written"]:
            continue
        order = {node: number for number, node in enumerate(module.graph.nodes)}
        sharers: dict[int | None, list[Node]] = {}
        for node in order:
            sharers.setdefault(storage_of(example_of(node)), []).append(node)
        for position in list(body.meta["written"]):
            if all(_is_seen_only_by_name(call, position, sharers, order) for call in calls):
                _return_update(body, position)
                for call in reversed(calls):  # An earlier call's result is a later one's input.
                    _take_update(call, position, order)
                module.recompile()


def _is_seen_only_by_name(
    call: Node, position: int, sharers: dict[int | None, list[Node]], order: dict[Node, int]
) -> bool:
    """Whether the write shows nowhere but in later uses of the very node that the call takes."""
    given: Any = call.args[1 + position]
    fake = example_of(given)
    others = [each for each in sharers[storage_of(fake)] if each is not given]
    if needs_gradient(call) or fake.requires_grad or not MemoryOrder.of(fake).is_dense:
        return False
    if call.args.count(given) > 1 or any(each.op in _FROM_OUTSIDE for each in (given, *others)):
        return False
    earlier = (each for each in others if order[each] < order[call])
    return all(order.get(user, 0) < order[call] for each in earlier for user in each.users)


def _return_update(body: GraphModule, position: int) -> None:
    graph = body.graph
    inputs: Sequence[Node] = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        copy = graph.call_method("clone", (inputs[position],))
    copy.meta = dict(inputs[position].meta)
    inputs[position].replace_all_uses_with(copy, lambda user: user is not copy)
    graph.output_node().args = ((*results_of(graph), copy),)
    body.meta["written"] = [each for each in body.meta["written"] if each != position]
    body.recompile()


def _take_update(call: Node, position: int, order: dict[Node, int]) -> None:
    given: Any = call.args[1 + position]
    with call.graph.inserting_after(call):
        pick = call.graph.call_function(operator.getitem, (call, len(example_of(call))))
    pick.meta["example_value"] = example_of(given)
    call.meta["example_value"] = (*example_of(call), example_of(given))
    given.replace_all_uses_with(pick, lambda user: order.get(user, 0) > order[call])
