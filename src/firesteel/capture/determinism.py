"""Under `torch.use_deterministic_algorithms`, eager mode leaves no new tensor uninitialised."""

import math

import torch
import torch.utils.deterministic
from torch.fx import GraphModule

from firesteel.capture.nodes import calls_of, example_of

aten = torch.ops.aten

_EMPTY = (
    *(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided),
)


def fill_empty_tensors(module: GraphModule) -> None:
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    if not (fills and torch.are_deterministic_algorithms_enabled()):
        return
    for node in calls_of(module.graph):
        is_empty = getattr(node.target, "overloadpacket", None) in _EMPTY
        if is_empty and not example_of(node).is_complex():  # ATen makes those, and fills them.
            with module.graph.inserting_before(node):
                empty = module.graph.node_copy(node)
            node.target, node.kwargs = aten.fill.Scalar, {}
            node.args = (empty, _filler(example_of(node).dtype))
    module.recompile()


def _filler(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return math.nan
    return True if dtype is torch.bool else torch.iinfo(dtype).max
