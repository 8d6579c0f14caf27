"""Graphs that can be made at any size, each of a shape that a compiler can be quadratic in."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

Program = tuple[Callable[..., Any], list[Tensor]]


@dataclass(frozen=True)
class Shape:
    make: Callable[[int], Program]
    large: int  # ops, or tensors

    def trace(self, size: int) -> GraphModule:
        """The functional ATen graph, as AOTAutograd would give it."""
        function, inputs = self.make(size)
        with _Recorder(inputs) as recorder:
            results = function(*inputs)
        recorder.graph.output([recorder.nodes[id(result)] for result in results])
        return GraphModule({}, recorder.graph)


class _Recorder(TorchDispatchMode):
    """Notes the ops on real tensors, in a tenth of the time that `make_fx` takes."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.nodes = Graph(), dict[int, Node]()
        for position, tensor in enumerate(inputs):
            self._note(self.graph.placeholder(f"arg{position}"), tensor)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = tree_map_only(Tensor, lambda tensor: self.nodes[id(tensor)], (args, kwargs))
        self._note(self.graph.call_function(op, *given), result)
        return result

    def _note(self, node: Node, value: Any) -> None:
        node.meta["val"] = value
        self.nodes.setdefault(id(value), node)
        for position, part in enumerate(value) if isinstance(value, list) else ():
            self._note(self.graph.call_function(operator.getitem, (node, position)), part)


def _vectors(count: int, are_equal: bool = True) -> list[Tensor]:
    return [torch.randn(64 if are_equal else 64 + number) for number in range(count)]


def _repeated(layer: Callable[[Tensor, Tensor], Tensor], ops: int, size: int) -> Program:
    def function(x: Tensor, weight: Tensor) -> list[Tensor]:
        for _ in range(size // ops):
            x = layer(x, weight)
        return [x]

    return function, [torch.randn(32, 32), torch.randn(32, 32)]


def _block(x: Tensor, weight: Tensor) -> Tensor:
    return x + (x * x.square().mean(-1, keepdim=True).rsqrt() @ weight).softmax(-1)


def _residual(x: Tensor, weight: Tensor) -> Tensor:
    return x + (x * weight).tanh() * x.roll(1, 0)


def _with_gradients(make: Callable[[int], Program], share: int, size: int) -> Program:
    forward, inputs = make(size // share)

    def function(*given: Tensor) -> list[Tensor]:
        (result,) = forward(*given)
        return [result, *torch.autograd.grad(result, given, result.detach())]

    return function, [each.requires_grad_() for each in inputs]


def _sum_of_inputs(size: int) -> Program:
    return lambda first, *others: [sum(others, first)], _vectors(size)


def _many_outputs(size: int) -> Program:
    return lambda x, y: [x[n : n + 64] * y for n in range(size // 2)], [
        torch.randn(size + 64),
        *_vectors(1),
    ]


def _slice_writes(size: int) -> Program:
    def function(table: Tensor, row: Tensor) -> list[Tensor]:
        updated = table
        for position in range(len(table)):
            row = row.sin()
            updated = updated.select_scatter(row, 0, position)
        table.copy_(updated)
        return []

    return function, [torch.randn(size // 2, 2), torch.randn(2)]


def _joined(join: Callable[[Sequence[Tensor]], Tensor], are_equal: bool, size: int) -> Program:
    return lambda *pieces: [join(pieces)], _vectors(size, are_equal)


def _cat_of_results(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([piece.sin() for piece in pieces])


def _sgd(ops: Any, weights: Any, grads: Any, means: Any) -> list[Any]:
    means = ops.add(ops.mul(means, 0.9), grads)
    return [ops.add(weights, means, alpha=-0.01), None, means]


def _adamw(ops: Any, weights: Any, grads: Any, means: Any, squares: Any) -> list[Any]:
    means = ops.lerp(means, grads, 0.1)
    squares = ops.addcmul(ops.mul(squares, 0.999), grads, grads, value=0.001)
    spread = ops.add(ops.sqrt(squares), 1e-8)
    return [ops.addcdiv(ops.mul(weights, 0.9999), means, spread, value=-0.01), None, means, squares]


def _optimizer(
    update: Callable[..., list[Any]], lists: int, is_foreach: bool, size: int
) -> Program:
    names = ("add", "addcdiv", "addcmul", "lerp", "mul", "sqrt")
    foreach = SimpleNamespace(**{name: getattr(torch, f"_foreach_{name}") for name in names})

    def function(*given: Tensor) -> list[Tensor]:
        state = [given[start : start + size] for start in range(0, len(given), size)]
        if is_foreach:
            new = [each or [None] * size for each in update(foreach, *state)]
        else:
            new = list(
                zip(*(update(torch, *each) for each in zip(*state, strict=True)), strict=True)
            )
        for old, value in zip(given, (value for each in new for value in each), strict=True):
            if value is not None:
                old.copy_(value)
        return []

    return function, [each for _ in range(lists) for each in _vectors(size, are_equal=False)]


_OPS, _TENSORS = 10_000, 2_000
_blocks = partial(_repeated, _block, 7)
_results = partial(_joined, _cat_of_results, False)
SHAPES = {
    "pointwise_chain": Shape(partial(_repeated, lambda x, weight: (x * weight).sin(), 2), _OPS),
    "blocks": Shape(_blocks, _OPS),
    "blocks_backward": Shape(partial(_with_gradients, _blocks, 4), _OPS),
    "residual": Shape(partial(_repeated, _residual, 5), _OPS),
    "sum_of_inputs": Shape(_sum_of_inputs, _OPS),
    "many_outputs": Shape(_many_outputs, _OPS),
    "slice_writes": Shape(_slice_writes, _OPS),
    "cat": Shape(partial(_joined, torch.cat, False), _TENSORS),
    "stack": Shape(partial(_joined, torch.stack, True), _TENSORS),
    "cat_of_results": Shape(_results, _TENSORS),
    "cat_backward": Shape(partial(_with_gradients, _results, 1), _TENSORS),
    "sgd": Shape(partial(_optimizer, _sgd, 3, False), _TENSORS),
    "sgd_foreach": Shape(partial(_optimizer, _sgd, 3, True), _TENSORS),
    "adamw": Shape(partial(_optimizer, _adamw, 4, False), _TENSORS),
    "adamw_foreach": Shape(partial(_optimizer, _adamw, 4, True), _TENSORS),
}
