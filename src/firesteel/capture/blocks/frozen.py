"""Keeps the weights that blocks only read out of AOTAutograd's trace of the graph around them.

It would copy, wrap and unwrap the fake of each several times, and learn nothing. So it is given a
name in each one's place, which it passes on as it would any value that is no tensor. The weight
itself goes the same way at run time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from firesteel.capture.nodes import block_calls, body_of, example_of, fake_mode_of, placeholders_of
from firesteel.capture.tensors import empty_fake, storage_of


class WeightsNeeded(Exception):
    """A call must be traced through after all."""


class FrozenWeights:
    def __init__(self, module: GraphModule | None = None) -> None:
        """Of a graph whose bodies have been traced. Without one, nothing is hidden."""
        self._fakes = _frozen_in(module) if module and block_calls(module) else {}

    def hide(self, inputs: Sequence[Any]) -> list[Any]:
        return [str(n) if n in self._fakes else each for n, each in enumerate(inputs)]

    def reveal(self, aten: GraphModule) -> GraphModule:
        """Have each call take the inputs that it names."""
        if not self._fakes:
            return aten
        inputs, mode = {}, fake_mode_of(aten)
        for node in placeholders_of(aten.graph):
            kind = node.meta["desc"]
            is_plain = type(kind).__name__ == "PlainAOTInput"
            if is_plain and (fake := self._fakes.get(kind.idx)) is not None:
                node.meta["val"] = empty_fake(mode, fake.shape, fake.stride(), fake)
                inputs[str(kind.idx)] = node
        for call in block_calls(aten):
            call.args = tuple(inputs[each] if isinstance(each, str) else each for each in call.args)
        aten.recompile()
        return aten


def _frozen_in(module: GraphModule) -> dict[int, torch.Tensor]:
    inputs = placeholders_of(module.graph)
    storages = [each for each in map(storage_of, map(example_of, inputs)) if each is not None]
    # AOTAutograd must see all that may share memory, and would put such inputs in another order.
    if len(set(storages)) < len(storages) or [*module.parameters(), *module.buffers()]:
        return {}
    traced = {call: body_of(call).meta["traced"] for call in block_calls(module)}

    def is_only_read(node: Node, call: Node) -> bool:
        if not (body := traced.get(call)):
            return False
        fake = example_of(node)
        has_gradient = fake.requires_grad and (body.backward or not fake.is_leaf)
        written = (call.args[1 + position] for position in body.forward.meta["written"])
        return not has_gradient and node not in written

    return {
        position: example_of(node)
        for position, node in enumerate(inputs)
        if _is_plain(example_of(node)) and node.users
        if all(is_only_read(node, user) for user in node.users)
    }


def _is_plain(fake: Any) -> bool:
    is_fixed = type(fake) is torch._subclasses.FakeTensor and not fake._has_symbolic_sizes_strides
    return is_fixed and not (fake.storage_offset() or fake.is_conj() or fake.is_neg())
