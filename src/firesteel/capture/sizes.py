"""The door at which sympy stops: torch's symbolic sizes become our indices."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from firesteel.ir.algebra import floor_divide, is_nonnegative, maximum, minimum, modulo
from firesteel.ir.index import INFINITY, Index, product, symbol, total

# What a size that depends on data is taken to be when a schedule is chosen.
UNKNOWN_SIZE_HINT = 1024


@dataclass(frozen=True)
class Formula:
    """An integer that our algebra cannot express, as Python source for the host to evaluate."""

    name: str
    source: str
    variables: tuple[str, ...]


class SizeReader:
    def __init__(self) -> None:
        self.formulas: list[Formula] = []
        self._known: dict[sympy.Expr, Index] = {}
        self._shapes: Any = None

    def size(self, size: int | torch.SymInt) -> Index:
        if not isinstance(size, torch.SymInt):
            return size
        self._shapes = size.node.shape_env
        return self._convert(size.node.expr)

    def stride(self, stride: int | torch.SymInt) -> Index:
        """Torch writes `max(1, size)` in strides, which matters only where there is no element."""
        if not isinstance(stride, torch.SymInt):
            return stride
        self._shapes = stride.node.shape_env
        expression = stride.node.expr
        if expression not in self._known:
            plain = expression.replace(_is_at_least_one, lambda largest: largest.args[1])
            if plain != expression:
                return self._convert(plain)
        return self._convert(expression)

    def _convert(self, expression: sympy.Expr) -> Index:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            index = self._translate(expression)
            self._known[expression] = self._formula(expression) if index is None else index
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
                return total(args)
            case "Mul", _:
                return product(args)
            case "Max" | "Min", _:
                return reduce(maximum if kind == "Max" else minimum, args)
            case "Pow" | "PowByNatural", [base, int(power)] if 0 <= power <= 8:
                return product([base] * power)
            case "FloorDiv" | "CleanDiv", [dividend, divisor] if is_nonnegative(divisor):
                return floor_divide(dividend, divisor)
            case "Mod" | "PythonMod", [dividend, divisor] if is_nonnegative(divisor):
                return modulo(dividend, divisor)
        return None

    def _symbol(self, name: str, expression: sympy.Expr) -> Index:
        lower = self._shapes.bound_sympy(expression).lower
        lowest = int(min(lower, 2)) if lower >= 0 else -INFINITY
        values = getattr(self._shapes, "backed_var_to_val", None)
        typical = expression.xreplace(self._shapes.var_to_val if values is None else values)
        return symbol(name, lowest, int(typical) if typical.is_number else UNKNOWN_SIZE_HINT)

    def _formula(self, expression: sympy.Expr) -> Index:
        name = f"derived{len(self.formulas)}"
        variables = tuple(sorted(free.name for free in expression.free_symbols))
        self.formulas.append(Formula(name, PythonPrinter().doprint(expression), variables))
        return self._symbol(name, expression)


_INTEGER_KINDS = frozenset(
    ["Add", "Mul", "Max", "Min", "Pow", "PowByNatural", "FloorDiv", "CleanDiv", "Mod", "PythonMod"]
)


def _is_at_least_one(part: sympy.Basic) -> bool:
    return type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1


def solve(value: Any) -> tuple[str, str] | None:
    """For a number that is `a * symbol + b`: the symbol, and the source that gets it from `x`."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return None
    expression = value.node.expr
    if len(expression.free_symbols) != 1:
        return None
    (unknown,) = expression.free_symbols
    if isinstance(value, torch.SymBool):
        return (unknown.name, "int({x})") if expression == sympy.Eq(unknown, 1) else None
    if expression == unknown:
        return unknown.name, "{x}"
    shift, rest = expression.as_coeff_Add()
    scale, rest = rest.as_coeff_Mul()
    if rest == unknown and unknown.is_integer and scale.is_Integer and shift.is_Integer:
        return unknown.name, f"({{x}} - {shift}) // {scale}"
    return None
