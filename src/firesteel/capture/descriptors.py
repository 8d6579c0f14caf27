"""What the inputs and results of AOTAutograd's graphs are for. Before 2.9, torch does not say."""

from typing import Any

from torch.fx import Graph, Node

from firesteel.capture.nodes import placeholders_of, results_of
from firesteel.compat.patching import Original
from firesteel.compat.releases import RELEASE


def saved_positions(graph: Graph) -> frozenset[int]:
    """Of the results that a forward graph gives only to its backward graph."""
    meta = graph.output_node().meta
    if RELEASE < (2, 9):
        return meta.get("saved", frozenset())
    kinds = [type(kind).__name__ for kind in meta.get("desc", ())]
    return frozenset(n for n, kind in enumerate(kinds) if kind == "SavedForBackwardsAOTOutput")


def note_saved(forward: Graph, result_count: int) -> None:
    forward.output_node().meta["saved"] = frozenset(range(result_count, len(results_of(forward))))


def copied_over(joint: Graph) -> list[Node]:
    """The inputs over which AOTAutograd's wrapper copies a result."""
    if RELEASE < (2, 9):
        return [node for node in placeholders_of(joint) if node.meta.get("is_copied_over")]
    results = joint.output_node().meta.get("desc", ())
    outside = [each.mutated_input for each in results if hasattr(each, "mutated_input")]
    return [node for node in placeholders_of(joint) if node.meta.get("desc") in outside]


def note_copied_over(trace_joint: Original, *args: Any, fw_metadata: Any) -> Any:
    """A row of `compat/patches.py`."""
    joint, *_, subclasses = traced = trace_joint(*args, fw_metadata=fw_metadata)
    facts = subclasses.fw_metadata if subclasses else fw_metadata
    inputs = placeholders_of(joint.graph)[len(facts.tokens) :]
    for position in facts.mutated_inp_runtime_indices:
        inputs[position].meta["is_copied_over"] = True
    return traced
