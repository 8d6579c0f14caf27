"""The door at which sympy stops: torch's symbolic sizes become our indices.

A size is a polynomial in symbols. Every other step, such as a quotient or a maximum, is a symbol of
its own that the host works out with Python's integers. So no such step can overflow in a kernel,
and a size stays short however many others it is derived from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import PythonMod
from torch.utils._sympy.printers import PythonPrinter

from firesteel.capture.nodes import SCALARS
from firesteel.capture.tensors import symbol_values
from firesteel.ir.algebra import (
    Substitution,
    exact_quotient,
    floor_divide,
    is_nonnegative,
    maximum,
    minimum,
    modulo,
)
from firesteel.ir.index import (
    INFINITY,
    Index,
    Poly,
    product,
    stand_in,
    symbol,
    symbols_of,
    total,
)
from firesteel.ir.program import SizeFormula, Source

Size = int | torch.SymInt

# What a size that depends on data is taken to be when a schedule is chosen.
UNKNOWN_SIZE_HINT = 1024
# No tensor has a stride like this, and a kernel's 64 bits may not hold its multiples.
HUGE_COEFFICIENT = 1 << 40


@dataclass(frozen=True)
class Definition:
    """How the host gets a symbol's value from those of others."""

    name: str
    function: SizeFormula | Source
    variables: tuple[str, ...]


class SizeReader:
    def __init__(self) -> None:
        self.formulas: list[Definition] = []  # each after those that it uses
        self._known: dict[sympy.Expr, Index] = {}
        self._derived: dict[Poly, Poly] = {}
        self._shapes: Any = None

    def size(self, size: Size) -> Index:
        if not isinstance(size, torch.SymInt):
            return size
        self._shapes = size.node.shape_env
        return self._convert(size.node.expr)

    def stride(self, stride: Size, sizes: Sequence[Size]) -> Index:
        """A stride or an offset of a tensor that has no element unless all of `sizes` have one.

        Torch writes `max(1, size)` in strides. For one of these sizes, that is the size itself
        wherever there is an element to address. It stays in a divisor, which the host works out
        for an empty tensor too.
        """
        if not isinstance(stride, torch.SymInt):
            return stride
        self._shapes, expression = stride.node.shape_env, stride.node.expr
        parts = list(sympy.preorder_traversal(expression))
        divisors = [part.args[1] for part in parts if type(part).__name__ in _DIVISIONS]
        idle = {
            part: part.args[1]
            for part in parts
            if _is_at_least_one(part) and self._is_factor(part.args[1], sizes)
            if not any(divisor.has(part) for divisor in divisors)
        }
        return self._convert(expression.xreplace(idle))

    def _is_factor(self, expression: sympy.Expr, sizes: Sequence[Size]) -> bool:
        if not expression.is_integer:
            return False
        factor, lengths = self._convert(expression), [self.size(size) for size in sizes]
        return factor in lengths or (
            is_nonnegative(factor) and exact_quotient(product(lengths), factor) is not None
        )

    def _convert(self, expression: sympy.Expr) -> Index:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            index = self._translate(expression)
            self._known[expression] = self._opaque(expression) if index is None else index
        return self._known[expression]

    def _translate(self, expression: sympy.Expr) -> Index | None:
        kind = type(expression).__name__
        if expression.is_Symbol:
            return self._symbol(expression.name, expression)
        if kind not in _INTEGER_KINDS or not all(arg.is_integer for arg in expression.args):
            return None
        args = [self._convert(arg) for arg in expression.args]
        match kind, args:
            case "Add", _:
                index = total(args)
            case "Mul", _:
                index = product(args)
            case "Max" | "Min", _:
                index = reduce(maximum if kind == "Max" else minimum, args)
            case "Pow" | "PowByNatural", [base, int(power)] if 0 <= power <= 8:
                index = product([base] * power)
            case "FloorDiv" | "CleanDiv", [dividend, divisor] if _can_divide(divisor):
                index = floor_divide(dividend, divisor)
            case "Mod" | "PythonMod", [dividend, divisor] if _can_divide(divisor):
                index = modulo(dividend, divisor)
            case _:
                return None
        return self._polynomial(index)

    def _polynomial(self, index: Index) -> Index:
        """The algebra has put `index` in normal form, so equal steps get the same symbol."""
        if not isinstance(index, Poly):
            return index
        if max(map(abs, index.terms.values())) >= HUGE_COEFFICIENT:
            return self._derive(index)
        steps = sorted((atom for atom in index.atoms if atom.kind != "symbol"), key=repr)
        return Substitution({step: self._derive(step.index) for step in steps})(index)

    def _derive(self, index: Poly) -> Poly:
        if index not in self._derived:
            name = self._define(SizeFormula(index), [repr(each) for each in symbols_of([index])])
            self._derived[index] = stand_in(name, index)
        return self._derived[index]

    def _opaque(self, expression: sympy.Expr) -> Index:
        """For what the algebra cannot express."""
        source = Source(f"int({PythonPrinter().doprint(expression)})")
        name = self._define(source, [free.name for free in expression.free_symbols])
        return self._symbol(name, expression)

    def _define(self, function: SizeFormula | Source, variables: list[str]) -> str:
        name = f"derived{len(self.formulas)}"
        self.formulas.append(Definition(name, function, tuple(sorted(variables))))
        return name

    def _symbol(self, name: str, expression: sympy.Expr) -> Index:
        """A symbol's range is guarded. Torch's bounds for other expressions may be wrong where an
        operand is negative."""
        ranges = [self._shapes.bound_sympy(free).lower for free in expression.free_symbols]
        divisors = [each.args[1] for each in expression.atoms(PythonMod)]
        ranges += [self._shapes.bound_sympy(each).lower for each in divisors]
        is_natural = all(lower >= 0 for lower in ranges)
        lower = self._shapes.bound_sympy(expression).lower if is_natural else -1
        typical = expression.xreplace(symbol_values(self._shapes))
        hint = int(typical) if typical.is_number else UNKNOWN_SIZE_HINT
        return symbol(name, int(lower) if lower >= 0 else -INFINITY, hint)


_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")
_INTEGER_KINDS = frozenset(["Add", "Mul", "Max", "Min", "Pow", "PowByNatural", *_DIVISIONS])


def _can_divide(divisor: Index) -> bool:
    """The algebra takes divisors to be positive. At zero the host raises, as Python does."""
    return divisor != 0 and is_nonnegative(divisor)


def _is_at_least_one(part: sympy.Basic) -> bool:
    return type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1


def solve(value: Any) -> tuple[str, int, int] | None:
    """For a number that is `scale * symbol + shift`: the symbol, the shift and the scale."""
    if not isinstance(value, SCALARS):
        return None
    expression = value.node.expr
    if len(expression.free_symbols) != 1:
        return None
    (unknown,) = expression.free_symbols
    if isinstance(value, torch.SymBool):
        return (unknown.name, 0, 1) if expression == sympy.Eq(unknown, 1) else None
    if expression == unknown:
        return unknown.name, 0, 1
    shift, rest = expression.as_coeff_Add()
    scale, rest = rest.as_coeff_Mul()
    if rest == unknown and unknown.is_integer and scale.is_Integer and shift.is_Integer:
        return unknown.name, int(shift), int(scale)
    return None
