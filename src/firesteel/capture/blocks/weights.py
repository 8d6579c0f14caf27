"""Makes an input of a weight that the guards of a `Likeness` already cover.

Dynamo's own way would guard it again, and takes a millisecond to find out what is known here.
"""

import re
from typing import Any

import torch
from torch._dynamo.variables.builder import GraphArg
from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext

from firesteel.capture.blocks.variables import Variable, tensor_like


def add_weight(tx: Any, source: Source, weight: torch.Tensor, like: Variable) -> Variable:
    output = tx.output
    context = StatefulSymbolicContext([DimDynamic.STATIC] * weight.dim(), tensor_source=source)
    fake = output.fake_mode.from_tensor(weight, source=source, symbolic_context=context)
    output.tracing_context.tensor_to_context[weight] = context
    output.input_source_to_sizes_strides[source] = {"size": fake.size(), "stride": fake.stride()}
    name = re.sub(r"\W+", "_", source.name)
    proxy = output.root_tracer.create_graph_input(name, type(weight), fake, source=source)
    proxy.node.meta["grapharg"] = GraphArg(source, weight, False, fake)
    proxy.node.meta["tensor_dict"] = dict(like.proxy.node.meta["tensor_dict"])
    output.input_source_to_var[source] = variable = tensor_like(like, proxy, source=source)
    return output.side_effects.track_object_existing(weight, variable)
