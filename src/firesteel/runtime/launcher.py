"""Writes a scheduled program as one Python function, which allocates, launches, calls and frees."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.ir.index import Poly
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.printer import origin_lines
from firesteel.ir.program import Call, Kernel, Program, Source, leaves
from firesteel.schedule.batching import Batch
from firesteel.schedule.memory_reuse import last_uses
from firesteel.targets.tensors import HUGE_PAGE

aten = torch.ops.aten
# Torch's own bindings parse their arguments quicker than the generic ones.
_DIRECT = {
    aten.mm.default: "torch.mm",
    aten.addmm.default: "torch.addmm",
    aten.bmm.default: "torch.bmm",
}


@dataclass(frozen=True)
class Launcher:
    """The source of `run(inputs)`, and the objects that it names."""

    source: str
    objects: dict[str, Any]


def allocator_name(device: str) -> str:
    return f"ALLOCATE_{device.replace(':', '')}"


def write_launcher(
    program: Program,
    launches: Mapping[Kernel, str],
    batches: Mapping[Kernel, Batch],
    trusts_inputs: bool,
) -> Launcher:
    """`launches` names the function for each kernel. Every tensor that the launcher did not make
    is checked before a kernel gets it. Guards have checked all of a trusted input but its storage.
    """
    writer = _Writer(program, launches, batches, trusts_inputs)
    writer.write()
    body = "\n".join(f"    {line}" for line in writer.lines)
    return Launcher(f"def run(inputs):\n{body}\n", writer.objects)


class _Writer:
    def __init__(
        self,
        program: Program,
        launches: Mapping[Kernel, str],
        batches: Mapping[Kernel, Batch],
        trusts_inputs: bool,
    ) -> None:
        self.program, self.launches, self.batches = program, launches, batches
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self.made: set[Buffer | Handle] = {*program.inputs, *program.constants}
        self.fresh: set[Buffer | Handle] = set()  # what ATen has allocated for its results
        self._devices: dict[str, torch.device] = {}
        self.trusted = set(program.inputs) if trusts_inputs else set()
        self.unchecked = {*program.inputs, *program.constants}

    def write(self) -> None:
        program = self.program
        dying: dict[int, list[Buffer | Handle]] = defaultdict(list)
        symbols = {step.result for step in program.steps if _is_bookkeeping(step)}  # type: ignore[union-attr]
        for item, position in last_uses(program).items():
            if item not in program.constants and item not in symbols:
                dying[position].append(item)
        self.lines += [
            f"[{', '.join(item.name for item in program.inputs)}] = inputs",
            "inputs.clear()",
            *(f"{item} = {self._object(value)}" for item, value in program.constants.items()),
        ]
        self._free(dying[-1])
        for position, step in enumerate(program.steps):
            self._admit(_addressed_by(step))
            if not isinstance(step, Kernel):
                self._call(step)
            elif step not in self.batches:
                self._launch(step)
            elif step is self.batches[step].members[-1]:
                self._launch_together(self.batches[step].members)
            else:  # its launch is yet to come
                dying[position + 1] += dying.pop(position, [])
            self._free(dying[position])
        self._admit(_viewed_in(program.outputs))
        self._return()

    def _admit(self, items: Iterable[Buffer | Handle]) -> None:
        """Check tensors when they are first addressed, by when their symbols have values. Those
        that only pass between library calls can be anything."""
        for item in items:
            if isinstance(item, Buffer) and item in self.unchecked:
                self.unchecked.remove(item)
                self._check(item)

    def _check(self, item: Buffer) -> None:
        if item not in self.trusted:
            device = self._object(self._devices.setdefault(item.device, torch.device(item.device)))
            kind = f"torch.{item.dtype}, {device}"
            self.lines.append(f"{item} = CONFORM({item}, {_layout(item)}, {kind})")
        if item not in self.fresh:
            reach = f"({item}.storage_offset() + {item.whole.end}) * {item.dtype.size}"
            is_short = f"{item}.untyped_storage().nbytes() < {reach}"
            self.lines.append(f"if {is_short}: REQUIRE_STORAGE({item})")

    def _free(self, items: list[Buffer | Handle]) -> None:
        if items:
            self.lines.append(f"del {', '.join(item.name for item in items)}")

    def _allocate(self, items: tuple[Buffer | Handle, ...]) -> None:
        for item in items:
            if isinstance(item, Buffer) and item not in self.made:
                self.made.add(item)
                is_large = item.device == "cpu" and item.typical_bytes >= 2 * HUGE_PAGE
                allocate = "ALLOCATE_LARGE" if is_large else allocator_name(item.device)
                self.lines.append(f"{item} = {allocate}({_layout(item)}, torch.{item.dtype})")

    def _launch(self, kernel: Kernel) -> None:
        self.lines += origin_lines(kernel.origins)
        self._allocate(kernel.parameters)
        self.lines.append(f"{self.launches[kernel]}({_arguments(kernel, kernel.symbols)})")

    def _launch_together(self, members: list[Kernel]) -> None:
        self._allocate(tuple(item for kernel in members for item in kernel.parameters))
        self.lines += origin_lines(members[0].origins)
        self.lines.append(f"{self.launches[members[0]]}(")
        for kernel in members:
            self.lines.append(f"    ({_arguments(kernel, [a.extent for a in kernel.outer])},),")
        self.lines.append(")")

    def _call(self, call: Call) -> None:
        self._allocate(call.reads)
        self.made.add(call.result)
        args = [self._text(arg) for arg in call.args]
        args += [f"{key}={self._text(value)}" for key, value in call.kwargs.items()]
        if isinstance(call.function, Source):
            self.lines.append(f"{call.result} = {call.function.text.format(*args)}")
        else:
            function = _DIRECT.get(call.function) or self._text(call.function)
            self.lines += origin_lines((call.origin,)) if call.origin else []
            self.lines.append(f"{call.result} = {function}({', '.join(args)})")
        self.unchecked.add(call.result)
        if getattr(call.function, "namespace", None) != "aten":  # It may resize what it writes.
            self.unchecked.update(call.mutates)
            self.trusted.difference_update(call.mutates)
            self.fresh.difference_update(call.mutates)
        elif not call.may_alias:
            self.fresh.add(call.result)

    def _return(self) -> None:
        outputs = self.program.outputs
        buffers = [leaf.buffer for leaf in leaves(outputs) if isinstance(leaf, View)]
        self._allocate(tuple(buffers))
        holders = Counter([*buffers, *self.program.inputs])
        texts, handed_out = [], set()
        for output in outputs:
            is_shared = isinstance(output, View) and holders[output.buffer] > 1
            if is_shared and (not output.is_whole or output in handed_out):
                texts.append(f"ALIAS({output.buffer}, {_layout(output)}, {output.offset})")
            else:
                texts.append(self._text(output))
                handed_out.update([output] if is_shared else [])
        self.lines.append(f"return [{', '.join(texts)}]")

    def _text(self, value: Any) -> str:
        if isinstance(value, View):
            if value.is_whole:
                return value.buffer.name
            return f"REINTERPRET({value.buffer}, {_layout(value)}, {value.offset})"
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if type(value) is tuple:
            return f"({''.join(self._text(item) + ', ' for item in value)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._text(k)}: {self._text(v)}' for k, v in value.items())}}}"
        is_literal = value is None or type(value) in (bool, int, str)
        if (
            is_literal
            or isinstance(value, Poly | Handle)
            or (type(value) is float and math.isfinite(value))
        ):
            return repr(value)
        return self._object(value)

    def _object(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"OBJECT{len(self._names)}"
            self.objects[self._names[id(value)]] = value
        return self._names[id(value)]


def _arguments(kernel: Kernel, sizes: list[Any]) -> str:
    values = [f"{p}.data_ptr()" if isinstance(p, Buffer) else p.name for p in kernel.parameters]
    return ", ".join([*values, *map(repr, sizes)])


def _layout(tensor: Buffer | View) -> str:
    return f"{tensor.sizes}, {tensor.strides}"


def _is_bookkeeping(step: Kernel | Call) -> bool:
    return isinstance(step, Call) and step.is_bookkeeping


def _addressed_by(step: Kernel | Call) -> Iterable[Buffer | Handle]:
    if isinstance(step, Kernel):
        return step.parameters
    if step.function is aten.as_strided.default:
        return step.reads
    return () if step.is_bookkeeping else _viewed_in((step.args, step.kwargs))


def _viewed_in(tree: Any) -> list[Buffer]:
    return [leaf.buffer for leaf in leaves(tree) if isinstance(leaf, View) and not leaf.is_whole]
