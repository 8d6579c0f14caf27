"""The devices of a graph for which no target generates code."""

from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from firesteel.capture.nodes import calls_of, example_of
from firesteel.capture.tensors import tensors_in
from firesteel.targets.choose import TARGETS, name_of_other_device


def other_device_of(module: GraphModule) -> str | None:
    """The name of the one that its ops run on, unless some run on a GPU that we do know."""
    results = tree_leaves(list(map(example_of, calls_of(module.graph))))
    kinds = {tensor.device.type for tensor in tensors_in(results)}
    others = sorted(kinds - TARGETS.keys())
    has_our_gpu = not kinds.isdisjoint(TARGETS.keys() - {"cpu"})
    return name_of_other_device(others[0]) if others and not has_our_gpu else None
