"""Makes a stored graph's fake tensors again, for the search for a fault."""

from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from firesteel.cache.shape_guards import ShapeGuards
from firesteel.cache.uncacheable import Uncacheable
from firesteel.capture.blocks.calls import run_on_fakes
from firesteel.capture.modes import Modes
from firesteel.capture.nodes import bodies_in, example_of, placeholders_of
from firesteel.capture.tensors import empty_fake, spelt


class StoredFakes:
    """The inputs' layouts, and all that was known of their symbols, as plain data."""

    def __init__(self, module: GraphModule) -> None:
        examples = [example_of(node) for node in placeholders_of(module.graph)]
        self._inputs = list(map(_Input, examples))
        owners = (getattr(each, "fake_mode", getattr(each, "node", None)) for each in examples)
        shapes = next((each.shape_env for each in owners if each), None)
        self._hints, self._facts = ShapeGuards(shapes).everything() if shapes else ({}, [])

    def attach(self, module: GraphModule, modes: Modes) -> None:
        shapes = ShapeEnv()
        for symbol, (hint, bounds) in self._hints.items():
            getattr(shapes, "add_backed_var_to_val", shapes.add_var_to_val)(symbol, hint)
            shapes.var_to_range[symbol] = bounds
            shapes.var_to_sources[symbol] = [ConstantSource(symbol.name)]
        ShapeGuards(shapes).assume(self._facts)
        mode = FakeTensorMode(shape_env=shapes)
        with torch.inference_mode(False):
            fakes = [each.make(mode) for each in self._inputs]
        _attach(module, fakes, mode, modes)


class _Input:
    def __init__(self, example: Any) -> None:
        self._kind = type(example)
        if isinstance(example, torch.SymInt):
            self._sizes = spelt([example])
        elif type(example) is FakeTensor and example.layout == torch.strided:
            self._sizes, self._strides = spelt(example.shape), spelt(example.stride())
            self.dtype, self.device = example.dtype, example.device
            self._history = example.requires_grad, example.is_leaf
            self._is_weight = isinstance(example, torch.nn.Parameter)
        else:
            self._kind = object

    def make(self, mode: Any) -> Any:
        def sizes(numbers: list[Any]) -> list[Any]:
            make = mode.shape_env.create_symintnode
            return [n if isinstance(n, int) else make(n, hint=None) for n in numbers]

        if self._kind is object:
            raise Uncacheable("an input's fake cannot be made again")
        if self._kind is torch.SymInt:
            return sizes(self._sizes)[0]
        fake: Any = empty_fake(mode, sizes(self._sizes), sizes(self._strides), self)
        requires_grad, is_leaf = self._history
        with mode, torch.enable_grad():
            fake._is_param = self._is_weight
            fake.requires_grad_(requires_grad)
            return fake if is_leaf else _Earlier.apply(fake)


class _Earlier(torch.autograd.Function):
    """Stands for the ops that made an input."""

    @staticmethod
    def forward(_context: Any, leaf: Any) -> torch.Tensor:
        return empty_fake(leaf.fake_mode, leaf.shape, leaf.stride(), leaf)


def _attach(module: GraphModule, inputs: list[Any], mode: Any, modes: Modes) -> None:
    """A block's body gets the fakes of its first call."""
    for node, value in run_on_fakes(module, inputs, mode, modes).items():
        if node.op not in ("get_attr", "output"):
            node.meta["example_value"] = value
    for body, (call, *_) in bodies_in(module).items():
        given: Any = map_arg(list(call.args[1:]), example_of)
        _attach(body, given, mode, body.meta["block"].modes)
