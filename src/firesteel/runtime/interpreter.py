"""Runs a program as the IR defines it, with no target: the reference for passes and kernels.

An expression is evaluated at all points of its kernel at once, as a tensor with a dimension for
each axis. All memory is on the CPU, whatever device a buffer names. It is slow, and it checks
every access. A structured kernel runs as its expansion.
"""

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, Poly, evaluate, symbols_of
from firesteel.ir.kinds.scatter import Scatter
from firesteel.ir.kinds.structured import Structured
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.origin import CompilerError
from firesteel.ir.program import Arithmetic, Call, Kernel, Program, map_leaves
from firesteel.ir.scalar import MATH, Expr
from firesteel.targets.tensors import conform

_NAMED_AS_IN_TORCH = (
    "add sub mul div neg abs sqrt rsqrt floor ceil trunc round copysign eq ne lt le"
)
_OPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*MATH, *_NAMED_AS_IN_TORCH.split(), "where")},
    **{"min": torch.minimum, "max": torch.maximum},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"shl": operator.lshift, "shr": operator.rshift},
    "quot": lambda a, b: torch.div(a, b + (b == 0), rounding_mode="trunc"),
    "rem": lambda a, b: torch.fmod(a, b + (b == 0)),
}
# Each takes the inner points along the last dimension.
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: partial(getattr(torch, name), dim=-1) for name in ("sum", "prod", "any", "all")},
    **{"min": partial(torch.amin, dim=-1), "max": partial(torch.amax, dim=-1)},
    "m2": lambda terms: (terms - terms.mean(-1, keepdim=True)).square().sum(-1),
}
_INDEX_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "//": lambda left, right: left // right.clamp(min=1),
    "%": lambda left, right: left % right.clamp(min=1),
    "min": torch.minimum,
    "max": torch.maximum,
    # Breaking its promise must show, unless the load is masked off there.
    "within": lambda index, extent: index.where((index >= 0) & (index < extent), -(1 << 40)),
}


def interpret(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """The program's outputs. It writes to `inputs` as its compiled form would."""
    machine = _Machine({**program.constants, **dict(zip(program.inputs, inputs, strict=True))})
    for step in program.steps:
        if isinstance(step, Kernel):
            machine.run(step)
        else:
            machine.call(step)
    return list(map_leaves(program.outputs, machine.value_of))


class _Machine:
    """The host's side: the value of each buffer and handle."""

    def __init__(self, given: dict[Buffer | Handle, Any]) -> None:
        self._values = {item.name: value for item, value in given.items()}

    def size(self, size: Index) -> int:
        return evaluate(size, {atom: self._values[repr(atom)] for atom in symbols_of([size])})

    def value_of(self, leaf: Any) -> Any:
        if isinstance(leaf, View) and leaf.is_whole and leaf.buffer.name in self._values:
            return self._values[leaf.buffer.name]  # Its sizes may be what is being read off it.
        if isinstance(leaf, View):
            memory = self.memory_of(leaf.buffer)
            sizes, strides = map_leaves((leaf.sizes, leaf.strides), self.size)
            return memory.as_strided(
                sizes, strides, memory.storage_offset() + self.size(leaf.offset)
            )
        if isinstance(leaf, Handle):
            return self._values[leaf.name]
        return self.size(leaf) if isinstance(leaf, Poly) else leaf

    def memory_of(self, buffer: Buffer) -> Tensor:
        """All that a buffer spans, in a row. New memory is NaN, to show what is never written."""
        sizes, strides = map_leaves((buffer.sizes, buffer.strides), self.size)
        reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        span, dtype = 0 if 0 in sizes else reach + 1, _torch_type(buffer.dtype)
        if buffer.name not in self._values:
            poison = torch.full([span * buffer.dtype.size], int(dtype is torch.bool) or 0xFF)
            self._values[buffer.name] = poison.byte().view(dtype).as_strided(sizes, strides)
        tensor = self._values[buffer.name]
        self._values[buffer.name] = conform(tensor, sizes, strides, dtype, tensor.device)
        return self._values[buffer.name].detach().as_strided([span], [1])

    def run(self, kernel: Kernel) -> None:
        turn = kernel.turn if isinstance(kernel, Scatter) else {}
        expansion = kernel.expansion() if isinstance(kernel, Structured) else [kernel]
        for place in itertools.product(*(range(self.size(axis.extent)) for axis in turn)):
            self._values.update(zip(map(repr, turn.values()), place, strict=True))
            for loops in expansion:
                _Points(loops, self).run()

    def call(self, call: Call) -> None:
        args, kwargs = map_leaves((call.args, call.kwargs), self.value_of)
        if isinstance(call.function, Arithmetic):
            names = {f"argument{n}": value for n, value in enumerate(args)}
            scope = {**self._values, **names, "math": math, "torch": torch}
            self._values[call.result.name] = eval(call.function.text.format(*names), scope)
        else:
            self._values[call.result.name] = call.function(*args, **kwargs)


class _Points:
    """One kernel's side: the value of each expression at every point."""

    def __init__(self, kernel: Kernel, machine: _Machine) -> None:
        self._kernel, self._machine = kernel, machine
        self._shape = [machine.size(axis.extent) for axis in kernel.axes]
        self._values: dict[Expr, Tensor] = {}

    def run(self) -> None:
        if 0 in self._shape[: len(self._kernel.outer)]:
            return
        for node in self._kernel.nodes:  # Every load comes before every store.
            self._values[node] = self._evaluate(node)
        for store in self._kernel.stores:
            memory = self._machine.memory_of(store.buffer)
            index, value = torch.broadcast_tensors(
                self._index(store.index), self._values[store.value]
            )
            self._require_inside(store.buffer, index, len(memory))
            memory[index] = value

    def _evaluate(self, node: Expr) -> Tensor:
        args, dtype = [self._values[arg] for arg in node.args], _torch_type(node.dtype)
        match node.op:
            case "const":
                return torch.tensor(node.number, dtype=dtype)
            case "argument":
                return torch.tensor(self._machine.value_of(node.attr), dtype=dtype)
            case "index" | "holds":
                assert node.index is not None
                index = self._index(node.index)
                return index if node.op == "index" else index >= 0
            case "load":
                return self._load(node, *args)
            case "check":
                value, is_fine = torch.broadcast_tensors(*args)
                if not is_fine.all():
                    message = node.attr.message.format(value=int(value[~is_fine][0]))
                    raise getattr(builtins, node.attr.exception)(message)
                return value
            case "reduce":
                return self._reduce(node, args[0]).to(dtype)
            case "cast":
                return args[0].to(dtype)
        return _OPS[node.op](*args)

    def _load(self, node: Expr, mask: Tensor | None = None) -> Tensor:
        assert node.index is not None
        memory, index = self._machine.memory_of(node.attr), self._index(node.index)
        index, mask = torch.broadcast_tensors(index, torch.tensor(True) if mask is None else mask)
        self._require_inside(node.attr, index[mask], len(memory))
        unspecified = torch.full([1], math.nan if node.dtype.is_float else 1).to(memory.dtype)
        values = torch.cat([memory, unspecified])
        bits = values.view(torch.uint8) if values.itemsize == 1 else values  # Not all index float8.
        return bits[index.where(mask, -1)].view(values.dtype)

    def _reduce(self, node: Expr, terms: Tensor) -> Tensor:
        outer = self._shape[: len(self._kernel.outer)]
        inner = math.prod(self._shape[len(outer) :])
        total = _REDUCTIONS[node.attr](terms.expand(self._shape).reshape(*outer, inner))
        return total.reshape(outer + [1] * len(self._kernel.inner))

    def _index(self, index: Index) -> Tensor:
        terms = index.terms.items() if isinstance(index, Poly) else [((), index)]
        products = (
            reduce(torch.mul, map(self._atom, atoms), torch.tensor(scale)) for atoms, scale in terms
        )
        return reduce(torch.add, products)

    def _atom(self, atom: Atom) -> Tensor:
        if atom.kind == "symbol":
            return torch.tensor(self._machine.size(atom.index))
        if atom.kind == "axis":
            shape = [-1 if axis is atom else 1 for axis in self._kernel.axes]
            return torch.arange(self._machine.size(atom.extent)).reshape(shape)
        if atom.kind == "value":
            return self._values[atom.args[0]]
        return _INDEX_OPS[atom.kind](*map(self._index, atom.args))

    def _require_inside(self, buffer: Buffer, index: Tensor, span: int) -> None:
        if len(outside := index[(index < 0) | (index >= span)]):
            problem = f"{buffer}[{int(outside[0])}] is out of bounds: it spans {span} elements"
            raise CompilerError("interpreting", problem, self._kernel.origins)


def _torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)
