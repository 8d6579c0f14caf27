"""Fitting real inputs to the fakes that a graph was traced with, where Dynamo does not guard it."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from firesteel.capture.eager import function_of
from firesteel.capture.effects import written_inputs
from firesteel.capture.nodes import GraphFunction, example_of, placeholders_of
from firesteel.capture.tensors import is_plain
from firesteel.targets.tensors import has_strides, with_strides

_REMEMBERED_LAYOUTS = 256


class SizeBindings:
    """The values that symbolic sizes have in one call."""

    def __init__(self, examples: Sequence[Any], values: Sequence[Any]) -> None:
        self._values: dict[sympy.Expr, sympy.Expr] = {}
        for example, value in zip(examples, values, strict=True):
            is_tensor = isinstance(example, torch.Tensor)
            pairs = (
                zip(example.shape, value.shape, strict=False) if is_tensor else [(example, value)]
            )
            for symbolic, number in pairs:
                if isinstance(symbolic, torch.SymInt):
                    # A guard may since have replaced the symbol, so keep both its spellings.
                    for expression in (symbolic.node._expr, symbolic.node.expr):
                        if not expression.is_number:
                            self._values.setdefault(expression, sympy.Integer(number))

    def evaluate(self, sizes: Iterable[int | torch.SymInt]) -> tuple[int, ...] | None:
        """None if a size depends on a symbol that the inputs do not show."""
        expressions = [size if isinstance(size, int) else size.node.expr for size in sizes]
        numbers = [sympy.sympify(size).xreplace(self._values) for size in expressions]
        return tuple(map(int, numbers)) if all(number.is_number for number in numbers) else None

    def satisfy(self, conditions: Iterable[sympy.Basic]) -> bool:
        return all(condition.xreplace(self._values) is sympy.true for condition in conditions)


def with_traced_strides(
    nodes: Sequence[Node], values: Sequence[Any], untouched: Collection[int] = ()
) -> list[Any]:
    """The real values of these nodes, copied where they do not lie in memory as their fakes do."""
    examples = list(map(example_of, nodes))
    symbols = SizeBindings(examples, values)
    fitted = list(values)
    for index, (example, value) in enumerate(zip(examples, values, strict=True)):
        if torch.is_tensor(value) and is_plain(value) and index not in untouched:
            fitted[index] = with_strides(
                value, symbols.evaluate(example.stride()) or value.stride()
            )
    return fitted


def first_misfit(nodes: Sequence[Node], values: Sequence[Any]) -> str | None:
    """Dynamo does not guard the tensors that it makes itself, and can make them otherwise."""
    for node, value in zip(nodes, values, strict=True):
        if torch.is_tensor(example := example_of(node)) and torch.is_tensor(value):
            traced, given = (
                (each.dtype, each.dim(), each.device.type) for each in (example, value)
            )
            if traced != given:
                return f"the type, rank and device of {node.name} are {given}, and not {traced}"
    return None


class FittedPiece:
    """Stands in for Dynamo's guards, which know nothing of what passes between pieces.

    An op run eagerly need not give the strides that its fake implementation foretold.
    """

    def __init__(
        self, piece: GraphModule, compiled: GraphFunction, conditions: Sequence[Any]
    ) -> None:
        self._piece, self._compiled, self._conditions = piece, compiled, conditions
        self._examples = [example_of(node) for node in placeholders_of(piece.graph)]
        self._written = written_inputs(piece)
        self._sizes = [
            i for i, value in enumerate(self._examples) if isinstance(value, torch.SymInt)
        ]
        self._tensors = [
            index
            for index, value in enumerate(self._examples)
            if isinstance(value, torch.Tensor) and value.layout == torch.strided
            if not isinstance(value, torch.nn.Parameter) and not value.is_nested
        ]
        self._repairs: dict[Any, dict[int, Sequence[int]] | None] = {}

    @cached_property
    def _eager(self) -> GraphFunction:
        return function_of(self._piece)

    def run(self, *arguments: Any) -> Sequence[Any]:
        layout = (
            *[arguments[index] for index in self._sizes],
            *[(arguments[index].shape, arguments[index].stride()) for index in self._tensors],
        )
        if layout not in self._repairs:
            if len(self._repairs) == _REMEMBERED_LAYOUTS:
                self._repairs = {}
            self._repairs[layout] = self._find_repairs(arguments)
        repairs = self._repairs.get(layout)
        if repairs is None:
            return self._eager(*arguments)
        if not repairs:
            return self._compiled(*arguments)
        fitted = list(arguments)
        for index, strides in repairs.items():
            fitted[index] = with_strides(fitted[index], strides)
        return self._compiled(*fitted)

    def _find_repairs(self, arguments: Sequence[Any]) -> dict[int, Sequence[int]] | None:
        """The strides to copy inputs to, or None if the compiled piece cannot take these inputs."""
        symbols = SizeBindings(self._examples, arguments)
        if not symbols.satisfy(self._conditions):
            return None
        repairs: dict[int, Sequence[int]] = {}
        for index in self._tensors:
            example, value = self._examples[index], arguments[index]
            strides = symbols.evaluate(example.stride())
            expected = symbols.evaluate(example.shape), example.dtype, example.requires_grad
            if strides is None or expected != (value.shape, value.dtype, value.requires_grad):
                return None
            if not has_strides(value, strides):
                if index in self._written or not is_plain(value):
                    return None
                repairs[index] = strides
        return repairs
