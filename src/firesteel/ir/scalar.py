"""Typed scalar expressions: what a kernel computes at one point of its loops."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from firesteel.ir.algebra import Substitution, is_nonnegative, simplify_sign
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, Poly, axes_of
from firesteel.ir.interned import Interned
from firesteel.ir.memory import Buffer, Handle

# The lane-wise ops, by the types that they take. All operands of one op have the same type.
MATH = frozenset(
    "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sinh cosh asin acos atan erf erfc "
    "atan2 pow fmod".split()
)
FLOAT_OPS = MATH | {"div", "sqrt", "rsqrt", "floor", "ceil", "trunc", "round", "copysign"}
NUMBER_OPS = frozenset(["add", "sub", "mul", "neg", "abs", "min", "max"])  # min, max keep NaN
INTEGER_OPS = frozenset(["quot", "rem", "shl", "shr"])  # as in C; `x quot 0` is unspecified
BIT_OPS = frozenset(["and", "or", "xor", "not"])
COMPARISONS = frozenset(["eq", "ne", "lt", "le"])
COSTLY = MATH | {"div", "sqrt", "rsqrt", "quot", "rem"}

# The op that joins two partial results. "m2", the sum of squared distances from the mean,
# has none: the scheduler rewrites it into sums.
REDUCTIONS = {"sum": "add", "prod": "mul", "min": "min", "max": "max", "any": "or", "all": "and"}
# Each belongs to a kind of kernel, whose file in `kinds/` says what it means.
STRUCTURED = frozenset(["dot", "running", "listed", "peak", "share", "total", "mix"])
LOOSE = "loose"


@dataclass(frozen=True)
class CheckError:
    """The error that eager raises. `{value}` in the message stands for the value at fault."""

    exception: str
    message: str


DIVISION_BY_ZERO = CheckError("RuntimeError", "ZeroDivisionError")


class Expr(Interned):
    """A lane-wise op, `where`, a structured op, or one of these:

    const      `attr` holds the number
    argument   `attr` is the handle of a number on the host
    index      the value of `index`
    holds      whether `index >= 0`
    load       `attr[index]`; with a mask in `args`, unspecified and harmless where that is false
    check      `args[0]` where `args[1]` is true; elsewhere the kernel fails with `attr`, giving 0
    reduce     `args[0]` reduced by `attr` over the kernel's inner axes
    cast       as torch's `.to()`; a loose cast to a 16-bit float and loosely back is skipped
    """

    __slots__ = ("args", "attr", "axes", "children", "dtype", "index", "op")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    index: Index | None
    attr: Any
    children: tuple[Expr, ...]  # `args`, and the expressions inside `index`
    axes: frozenset[Atom]

    def fill(self, *fields: Any) -> None:
        self.op, self.dtype, self.args, self.index, self.attr = fields
        self.children, self.axes = self.args, axes_of(self.index)
        if isinstance(self.index, Poly) and self.index.values:
            self.children += values_in(self.index)
        for arg in self.args:
            if not arg.axes <= self.axes:
                self.axes = self.axes | arg.axes if self.axes else arg.axes

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr.intern, (self.op, self.dtype, self.args, self.index, self.attr)

    @property
    def number(self) -> Any:
        return struct.unpack("d", self.attr)[0] if self.dtype.is_float else self.attr

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return apply("ne", self, other)

    def __bool__(self) -> bool:
        raise TypeError("the truth of an expression is not known at compile time")


Operand = Expr | int | float


def const(number: float, dtype: DType) -> Expr:
    if dtype.is_narrow:
        return cast(const(number, DType.float32), dtype)
    attr: bytes | int
    if dtype.is_float:  # kept as bytes, since 0.0 == -0.0 and NaN != NaN would confuse interning
        attr = struct.pack("d", ctypes.c_float(number).value if dtype.size == 4 else number)
    elif dtype.is_integer:
        attr = (int(number) - int(dtype.lowest)) % (1 << 8 * dtype.size) + int(dtype.lowest)
    else:
        attr = bool(number)
    return Expr.intern("const", dtype, (), None, attr)


TRUE, FALSE = const(True, DType.bool), const(False, DType.bool)


def argument(handle: Handle, dtype: DType) -> Expr:
    return Expr.intern("argument", dtype, (), None, handle)


def value_of(index: Index, dtype: DType = DType.int64) -> Expr:
    if isinstance(index, Poly):
        return cast(Expr.intern("index", DType.int64, (), index, None), dtype)
    return const(index, dtype)


def index_from(value: Expr, extent: Index) -> Index:
    """Use an int64 value, which must lie in `range(extent)`, as an index."""
    return Atom.intern("value", value, extent).index


def values_in(index: Index) -> tuple[Expr, ...]:
    """The expressions that an index is computed from."""
    values = index.values if isinstance(index, Poly) else ()
    return tuple(sorted(values, key=lambda value: value.serial))


def holds(index: Index) -> Expr:
    if is_nonnegative(index):
        return TRUE
    if is_nonnegative(-1 - index):
        return FALSE
    return Expr.intern("holds", DType.bool, (), simplify_sign(index), None)


def inside(index: Index, extent: Index) -> Expr:
    return holds(index) & holds(extent - 1 - index)


def load(buffer: Buffer, index: Index, mask: Expr = TRUE) -> Expr:
    if mask is FALSE:
        return const(0, buffer.dtype)
    return Expr.intern("load", buffer.dtype, () if mask is TRUE else (mask,), index, buffer)


def check(value: Expr, is_fine: Expr, failure: CheckError) -> Expr:
    if is_fine is TRUE:
        return value
    return Expr.intern("check", value.dtype, (value, is_fine), None, failure)


def reduce(kind: str, value: Expr) -> Expr:
    return Expr.intern("reduce", value.dtype, (value,), None, kind)


def structured(
    op: str, dtype: DType, *args: Expr, along: Atom | None = None, attr: Any = None
) -> Expr:
    return Expr.intern(op, dtype, args, None if along is None else along.index, attr)


def identity(kind: str, dtype: DType) -> Expr:
    start = {"prod": 1, "all": 1, "min": dtype.highest, "max": dtype.lowest}.get(kind, 0)
    return const(start, dtype)


def cast(value: Expr, dtype: DType, loose: bool = False) -> Expr:
    if value.dtype is dtype:
        return value
    if loose and value.op == "cast" and value.attr == LOOSE and value.args[0].dtype is dtype:
        return value.args[0]
    is_of_a_byte = value.op == "cast" and value.args[0].dtype.size == 1
    if is_of_a_byte and dtype is DType.float32 and value.dtype in (DType.bfloat16, DType.float16):
        return cast(value.args[0], dtype)  # Both hold every value of a one-byte type.
    if value.op == "const" and not dtype.is_narrow and (dtype.is_float or not value.dtype.is_float):
        return const(value.number, dtype)
    loose = loose and any(side.is_narrow and side.size == 2 for side in (dtype, value.dtype))
    return Expr.intern("cast", dtype, (value,), None, LOOSE if loose else None)


def _typed(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    typed = [operand for operand in operands if isinstance(operand, Expr)]
    if len(typed) == len(operands):
        return tuple(typed)
    return tuple([o if isinstance(o, Expr) else const(o, typed[0].dtype) for o in operands])


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    a, b = _typed((chosen, otherwise))
    if condition.op == "const" or a is b:
        return b if condition is FALSE else a
    return Expr.intern("where", a.dtype, (condition, a, b), None, None)


# Torch does arithmetic on booleans as logic.
_LOGIC = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def apply(op: str, *operands: Operand) -> Expr:
    args = _typed(operands)
    dtype = args[0].dtype
    if dtype is DType.bool:
        op = _LOGIC.get(op, op)
        if op == "not" and args[0].op == "const":
            return const(not args[0].number, dtype)
        if op in ("and", "or"):
            neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
            if absorbing in args:
                return absorbing
            if neutral in args or args[0] is args[1]:
                return args[0] if args[1] is neutral else args[1]
    elif op in ("mul", "div") and args[1].op == "const" and args[1].number == 1:
        return args[0]
    return Expr.intern(op, DType.bool if op in COMPARISONS else dtype, args, None, None)


def walk(roots: Iterable[Expr], descend: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each expression once, after its children. It does not recurse, so depth is no limit."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if descend is None or descend(node):
                stack.extend([(child, False) for child in node.children[::-1] if child not in seen])


def _rebuild(node: Expr, args: tuple[Expr, ...], index: Any) -> Expr:
    match node.op:
        case "index":
            return value_of(index)
        case "holds":
            return holds(index)
        case "load":
            return load(node.attr, index, *args)
        case "check":
            return check(args[0], args[1], node.attr)
        case "reduce":
            return reduce(node.attr, args[0])
        case "cast":
            return cast(args[0], node.dtype, node.attr == LOOSE)
        case "where":
            return where(*args)
        case op if op in STRUCTURED:
            return Expr.intern(op, node.dtype, args, index, node.attr)
    return apply(node.op, *args)


def rewrite(
    roots: Sequence[Expr], substitution: Substitution, visit: Callable[[Expr], Expr] | None = None
) -> list[Expr]:
    """Rebuild from the leaves up. `visit` may replace each node, once its parts are rewritten."""
    return _rewrite(roots, _in_order(*roots), substitution, visit)


def replaced(
    roots: Sequence[Expr],
    given: Mapping[Expr, Expr],
    substitution: Substitution | None = None,
    visit: Callable[[Expr], Expr] | None = None,
) -> list[Expr]:
    """As `rewrite`, but each node in `given` becomes its value there, whatever it holds."""
    substitution = substitution or Substitution({})
    substitution.values.update(given.items())
    rest = [node for node in walk(roots, lambda each: each not in given) if node not in given]
    return _rewrite(roots, rest, substitution, visit)


def _rewrite(
    roots: Sequence[Expr],
    nodes: Iterable[Expr],
    substitution: Substitution,
    visit: Callable[[Expr], Expr] | None,
) -> list[Expr]:
    done: dict[Any, Any] = substitution.values
    for node in nodes:
        args = tuple(map(done.__getitem__, node.args))
        index = None if node.index is None else substitution(node.index)
        new = node if args == node.args and index == node.index else _rebuild(node, args, index)
        done[node] = visit(new) if visit and new.op == node.op else new
    return [done[root] for root in roots]


@lru_cache(maxsize=16)
def _in_order(*roots: Expr) -> tuple[Expr, ...]:
    """The same roots are often rewritten many times in a row, as for each lane."""
    return tuple(walk(roots))


def under(mask: Expr) -> Callable[[Expr], Expr]:
    """A visitor for `rewrite` that makes an expression harmless wherever `mask` is false."""

    def visit(node: Expr) -> Expr:
        if node.op == "load":
            return load(node.attr, node.index, mask & node.args[0] if node.args else mask)  # type: ignore[arg-type]
        if node.op == "check":
            value, is_fine = node.args
            return check(where(mask, value, 0), is_fine | ~mask, node.attr)
        return node

    return visit
