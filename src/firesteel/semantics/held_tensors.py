"""Guards for the tensors that a graph holds itself, such as an optimizer's state."""

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import is_constant_source
from torch.fx import GraphModule


def guard_held_tensors(module: GraphModule) -> None:
    """Dynamo checks only their identity, which outlasts `tensor.data = other` and `module.to`."""
    sources = getattr(module, "_param_name_to_source", None) or {}
    for name, source in sources.items():
        if torch.is_tensor(getattr(module, name, None)) and not is_constant_source(source):
            install_guard(source.make_guard(GuardBuilder.TENSOR_MATCH))
