"""Each scalar op of the IR, as a C expression. Operands are names or literals."""

import math
import struct

from firesteel.ir.dtypes import DType
from firesteel.ir.scalar import MATH
from firesteel.targets.torch_casts import float64_rounds_once

C_TYPE: dict[DType, str] = {
    **{dtype: f"{'i' if dtype.is_signed else 'u'}{8 * dtype.size}" for dtype in DType},
    DType.bool: "bool",
    DType.float32: "float",
    DType.float64: "double",
}

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
# CUDA's own functions, which eager calls too.
_FUNCTIONS = {
    **{op: op for op in (*MATH, "sqrt", "rsqrt", "floor", "ceil", "trunc", "copysign")},
    **{"round": "rint", "abs": "fabs"},
}


def stored_as(dtype: DType) -> str:
    return "u8" if dtype is DType.bool else C_TYPE[dtype]


def literal(number: float, dtype: DType) -> str:
    if dtype is DType.bool:
        return "true" if number else "false"
    if dtype.is_integer:
        digits = f"{number}" if abs(number) < 1 << 31 else f"{int(number) % (1 << 64)}ull"
        return f"{C_TYPE[dtype]}({digits})"
    if math.isfinite(number):
        return f"({number!r}{'f' if dtype is DType.float32 else ''})"
    if dtype is DType.float32:
        return f"__uint_as_float({struct.unpack('I', struct.pack('f', number))[0]:#x})"
    return f"__longlong_as_double({struct.unpack('Q', struct.pack('d', number))[0]:#x})"


def convert(value: str, source: DType, target: DType) -> str:
    """As in eager, narrow floats go through float32, and a float goes to uint8 through int64."""
    if source is target:
        return value
    if source.is_narrow:
        return convert(f"from_{source}({value})", DType.float32, target)
    if target.is_narrow and source is DType.float64 and float64_rounds_once():
        return f"to_{target}(to_odd_float32({value}))"
    if target.is_narrow:
        return f"to_{target}({convert(value, source, DType.float32)})"
    if source in (DType.int8, DType.uint8) and target is DType.float32:
        return from_byte(value, 0, source)
    if source.is_float and target.is_integer and target.size < 4:
        value = f"{'i64' if target is DType.uint8 else 'i32'}({value})"
    return f"{C_TYPE[target]}({value})"


def from_byte(word: str, place: int, dtype: DType, less: float = 0) -> str:
    """A byte of a word as a float. The instruction for that is slower than memory, so the byte goes
    into the last bits of 2^23."""
    word, bias = (f"{word} ^ 0x80808080", 128) if dtype.is_signed else (word, 0)
    bits = f"__byte_perm({word}, 0x4B000000, {0x7540 + place:#x})"
    return f"(__uint_as_float({bits}) - {(1 << 23) + bias + int(less)}.0f)"


def operate(op: str, dtype: DType, *args: str) -> str:
    """`dtype` is that of the operands. The caller converts the result to its own type."""
    if op in ("min", "max"):
        return f"{op}imum({args[0]}, {args[1]})"
    if dtype.is_integer and (text := _on_integers(op, dtype, *args)):
        return text
    if op in _INFIX:
        return f"{args[0]} {_INFIX[op]} {args[1]}"
    if op in ("neg", "not"):
        return f"{'-' if op == 'neg' else '!'}{args[0]}"
    return f"{_FUNCTIONS[op]}{'f' if dtype is DType.float32 else ''}({', '.join(args)})"


def _on_integers(op: str, dtype: DType, a: str, b: str = "") -> str | None:
    """In C, signed overflow, a long shift and a zero divisor are all undefined."""
    bits = max(8 * dtype.size, 32)
    unsigned = f"u{bits}({a})"
    match op:
        case "add" | "sub" | "mul":
            return f"{unsigned} {_INFIX[op]} u{bits}({b})"
        case "neg":
            return f"0 - {unsigned}"
        case "abs":
            return f"{a} < 0 ? 0 - {unsigned} : {unsigned}" if dtype.is_signed else a
        case "not":
            return f"~{a}"
        case "shl":
            return f"{unsigned} << ({b} & {bits - 1})"
        case "shr":
            return f"{a} >> ({b} & {bits - 1})"
        case "quot" | "rem":
            plain = f"{a} {'/' if op == 'quot' else '%'} ({b} == 0 ? 1 : {b})"
            by_minus_one = f"0 - {unsigned}" if op == "quot" else "0"
            return f"{b} == -1 ? {by_minus_one} : {plain}" if dtype.is_signed else plain
    return None
