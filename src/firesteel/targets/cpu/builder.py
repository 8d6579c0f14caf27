"""Writes LLVM IR as text. Whether a result is a scalar or a vector follows from its operands."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}
FLOATS = {"half": "f16", "float": "f32", "double": "f64"}
SCALAR = 0  # the `lanes` of a value that is not a vector


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """An SSA value. Integer operators are signed; `Function.binary` reaches the others."""

    function: Function
    text: str
    element: str
    lanes: int = SCALAR

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """This type as the name of an overloaded intrinsic spells it."""
        element = "p0" if self.element == "ptr" else FLOATS.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def _pick(self, for_floats: str, for_integers: str) -> str:
        return for_floats if self.element in FLOATS else for_integers

    def __add__(self, other: Operand) -> Value:
        return self.function.binary(self._pick("fadd", "add"), self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.function.binary(self._pick("fsub", "sub"), self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.function.binary(self._pick("fsub", "sub"), other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.function.binary(self._pick("fmul", "mul"), self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.function.binary("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.function.binary("fdiv", other, self)

    def __and__(self, other: Operand) -> Value:
        return self.function.binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.function.binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.function.binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.function.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.function.binary("ashr", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        if self.element in FLOATS:
            return self.function.emit(f"fneg {self}", self.element, self.lanes)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.function.compare(self._pick("olt", "slt"), self, other)

    def __le__(self, other: Operand) -> Value:
        return self.function.compare(self._pick("ole", "sle"), self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.function.compare(self._pick("ogt", "sgt"), self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.function.compare(self._pick("oge", "sge"), self, other)

    def eq(self, other: Operand) -> Value:
        return self.function.compare(self._pick("oeq", "eq"), self, other)

    def ne(self, other: Operand) -> Value:
        return self.function.compare(self._pick("une", "ne"), self, other)

    def cast(self, instruction: str, element: str) -> Value:
        """Apply one of LLVM's conversions (`zext`, `fptosi`, `bitcast`, ...) to each lane."""
        if element == self.element:
            return self
        target = type_name(element, self.lanes)
        return self.function.emit(f"{instruction} {self} to {target}", element, self.lanes)


Operand = Value | int | float


@dataclass(frozen=True)
class Variable:
    """A mutable slot, which LLVM turns back into SSA form."""

    address: Value
    element: str
    lanes: int

    def get(self) -> Value:
        return self.address.function.load(self.address, self.element, self.lanes)

    def set(self, value: Value) -> None:
        function = self.address.function
        function.store(self.address, function.splat(value, self.lanes))


class Module:
    """`features` are the chip's, as LLVM names them: "avx2", "fma", "f16c", "neon", ..."""

    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}  # declarations and tables, by name
        self.shared: dict[str, str] = {}  # the sources of shared functions, by name

    def define(
        self, name: str, result: str, parameters: Sequence[str], exported: bool = False
    ) -> Function:
        """Parameters are scalars or pointers, which every platform passes alike."""
        self.functions[name] = Function(self, name, result, parameters, exported)
        return self.functions[name]

    def share(self, write: Callable[..., None], parameters: tuple[str, ...], *settings: Any) -> str:
        """The name of a function without a result that is built apart, once for all kernels.
        `write(function, *settings)` gives it its body."""
        name = "_".join([write.__name__.strip("_"), *map(str, settings)])
        self.shared[name] = _shared_source(name, self.features, write, parameters, settings)
        return name

    def __str__(self) -> str:
        return "\n".join([*self.globals.values(), *map(str, self.functions.values())])


@cache
def _shared_source(
    name: str,
    features: frozenset[str],
    write: Callable[..., None],
    parameters: tuple[str, ...],
    settings: tuple[Any, ...],
) -> str:
    module = Module(features)
    function = module.define(name, "void", parameters, exported=True)
    write(function, *settings)
    function.do("ret void")
    return str(module)


class Function:
    def __init__(
        self, module: Module, name: str, result: str, parameters: Sequence[str], exported: bool
    ) -> None:
        self.module, self.name, self.result, self.exported = module, name, result, exported
        self.parameters = [Value(self, f"%p{i}", kind) for i, kind in enumerate(parameters)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        linkage = "" if self.exported else "internal "
        signature = f"{self.result} @{self.name}({', '.join(map(str, self.parameters))})"
        # Without the last attribute, LLVM splits 512-bit vectors on chips that "prefer" 256.
        attributes = 'nounwind "probe-stack"="inline-asm" "min-legal-vector-width"="512"'
        body = "\n".join(self._slots + self._lines)
        return f"define {linkage}{signature} {attributes} {{\n{body}\n}}"

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, instruction: str, element: str, lanes: int = SCALAR) -> Value:
        name = self._fresh("%v")
        self._lines.append(f"  {name} = {instruction}")
        return Value(self, name, element, lanes)

    def constant(self, number: float, element: str, lanes: int = SCALAR) -> Value:
        if element in FLOATS:
            rounded = ctypes.c_float(number).value if element == "float" else float(number)
            text = "0x" + struct.pack(">d", rounded).hex().upper()
        elif element == "i1":
            text = "true" if number else "false"
        else:
            half = 1 << (int(element.removeprefix("i")) - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return self.splat(Value(self, text, element), lanes)

    def vector(self, numbers: Sequence[float], element: str) -> Value:
        items = ", ".join(str(self.constant(number, element)) for number in numbers)
        return Value(self, f"<{items}>", element, len(numbers))

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == SCALAR, f"{value.type} cannot become {lanes} lanes"
        if not value.text.startswith(("%", "@")):
            return Value(self, f"splat ({value})", value.element, lanes)
        kind = type_name(value.element, lanes)
        first = self.emit(f"insertelement {kind} poison, {value}, i32 0", value.element, lanes)
        spread = f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(spread, value.element, lanes)

    def unify(self, *operands: Operand, lanes: int = SCALAR) -> list[Value]:
        """Give numbers and scalars the type and width of the other operands."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        element, lanes = values[0].element, max(lanes, *(value.lanes for value in values))
        assert all(value.element == element for value in values), [v.type for v in values]
        return [
            self.splat(o, lanes) if isinstance(o, Value) else self.constant(o, element, lanes)
            for o in operands
        ]

    def binary(self, instruction: str, left: Operand, right: Operand) -> Value:
        a, b = self.unify(left, right)
        return self.emit(f"{instruction} {a}, {b.text}", a.element, a.lanes)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        a, b = self.unify(left, right)
        instruction = "fcmp" if a.element in FLOATS else "icmp"
        return self.emit(f"{instruction} {predicate} {a}, {b.text}", "i1", a.lanes)

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        a, b = self.unify(chosen, otherwise, lanes=condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        picks = self.vector(order, "i32")
        return self.emit(f"shufflevector {first}, {second}, {picks}", first.element, len(order))

    def in_pieces(self, lanes: int, operation: Callable[..., Value], *vectors: Value) -> Value:
        """For an instruction that takes only vectors of this width."""
        whole = vectors[0].lanes
        if whole == lanes:
            return operation(*vectors)
        result = Value(self, "poison", vectors[0].element, whole)
        for start in range(0, whole, lanes):
            piece = operation(*(self.shuffle(v, v, range(start, start + lanes)) for v in vectors))
            spread = self.shuffle(piece, piece, [lane % lanes for lane in range(whole)])
            order = [lane + whole * (0 <= lane - start < lanes) for lane in range(whole)]
            result = self.shuffle(result, spread, order)
        return result

    def call(self, name: str, element: str, lanes: int, *arguments: Value) -> Value:
        """Call a function of this module, or declare and call an outside one."""
        result = type_name(element, lanes)
        if name not in self.module.functions:
            types = ", ".join(argument.type for argument in arguments)
            self.module.globals[name] = f"declare {result} @{name}({types})"
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if element != "void":
            return self.emit(instruction, element, lanes)
        self.do(instruction)
        return Value(self, "", "void")

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """A lane-wise intrinsic whose operands and result have one type, as `fabs` or `smin`."""
        values = self.unify(*operands)
        first = values[0]
        return self.call(f"llvm.{name}.{first.suffix}", first.element, first.lanes, *values)

    def opaque(self, value: Value) -> Value:
        """The same scalar. This is no instruction, but LLVM cannot see through it."""
        hidden = f'call {value.type} asm "", "=r,0"({value}) nounwind willreturn memory(none)'
        return self.emit(hidden, value.element)

    def any(self, mask: Value) -> Value:
        if mask.lanes == SCALAR:
            return mask
        return self.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", SCALAR, mask)

    def offset(self, pointer: Value, element: str, count: Value | int) -> Value:
        steps = count if isinstance(count, Value) else self.constant(count, "i64")
        return self.emit(f"getelementptr {element}, {pointer}, {steps}", "ptr", steps.lanes)

    def load(self, pointer: Value, element: str, lanes: int = SCALAR) -> Value:
        return self.emit(f"load {type_name(element, lanes)}, {pointer}, align 1", element, lanes)

    def store(self, pointer: Value, value: Value) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def clear(self, pointer: Value, size: Value) -> None:
        zero, is_volatile = self.constant(0, "i8"), self.constant(False, "i1")
        self.call("llvm.memset.p0.i64", "void", SCALAR, pointer, zero, size, is_volatile)

    def array(self, element: str, count: int) -> Value:
        """Stack memory that lasts as long as the function's call."""
        name = self._fresh("%s")
        self._slots.append(f"  {name} = alloca [{count} x {element}], align 64")
        return Value(self, name, "ptr")

    def variable(self, initial: Value) -> Variable:
        name = self._fresh("%s")
        self._slots.append(f"  {name} = alloca {initial.type}")
        variable = Variable(Value(self, name, "ptr"), initial.element, initial.lanes)
        variable.set(initial)
        return variable

    def _label(self, name: str) -> None:
        self._lines.append(f"{name}:")

    @contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        then, after = self._fresh("then"), self._fresh("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.do(f"br {condition}, label %{then}, label %{after}{weights}")
        self._label(then)
        yield
        self.do(f"br label %{after}")
        self._label(after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Like `while True`. It gives the function that leaves the loop on a condition."""
        body, after = self._fresh("loop"), self._fresh("after")

        def leave_if(condition: Value) -> None:
            rest = self._fresh("rest")
            self.do(f"br {condition}, label %{after}, label %{rest}")
            self._label(rest)

        self.do(f"br label %{body}")
        self._label(body)
        yield leave_if
        self.do(f"br label %{body}")
        self._label(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Like `for i in range(start, stop, step)`, on 64-bit integers."""
        first, last = (
            bound if isinstance(bound, Value) else self.constant(bound, "i64")
            for bound in (start, stop)
        )
        body, after = self._fresh("loop"), self._fresh("after")
        counter = self.variable(first)
        self.do(f"br {first < last}, label %{body}, label %{after}")
        self._label(body)
        position = counter.get()
        yield position
        following = self.binary("add nsw", position, step)
        counter.set(following)
        self.do(f"br {following < last}, label %{body}, label %{after}")
        self._label(after)
