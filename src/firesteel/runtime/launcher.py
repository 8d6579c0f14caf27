"""Prints a host program as one Python function, its launcher, and links that."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.compat import private
from firesteel.diagnose.kernel_map import announce_launcher
from firesteel.ir import host
from firesteel.ir.host import Doubt, HostProgram, HostStep, Value
from firesteel.ir.index import Poly
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.origin import Origin
from firesteel.ir.printer import origin_lines
from firesteel.ir.program import Source, leaves
from firesteel.targets import tensors
from firesteel.targets.target import Allocate, LoadedKernel, Run

aten = torch.ops.aten
# Torch's own bindings parse their arguments quicker than the generic ones.
_DIRECT = {
    aten.mm.default: "torch.mm",
    aten.addmm.default: "torch.addmm",
    aten.bmm.default: "torch.bmm",
}
_HELPERS = {
    "ALLOCATE_LARGE": tensors.allocate_large,
    "ALIAS": tensors.alias,
    "CONFORM": tensors.conform,
    "RANGE": private.profiler_range,
    "REINTERPRET": private.reinterpret,
    "REQUIRE_STORAGE": tensors.require_storage,
    "math": math,
    "torch": torch,
}


@dataclass(frozen=True)
class Linker:
    """What the host programs of one plan call: its kernels by unit, and allocators by device."""

    kernels: Sequence[LoadedKernel]
    allocators: Mapping[str, Allocate]

    def link(self, program: HostProgram, labels: Mapping[HostStep, str] | None = None) -> Run:
        printed = Printer(program, labels)
        namespace = {
            **_HELPERS,
            **printed.objects,
            **{f"KERNEL{unit}": kernel for unit, kernel in enumerate(self.kernels)},
            **{_allocator_name(name): each for name, each in self.allocators.items()},
        }
        source = printed.source
        exec(compile(source, announce_launcher(source, printed.places), "exec"), namespace)
        return namespace.pop("run")  # without a cycle through its globals, it is freed at once


class Printer:
    """The source of `run(inputs)`, the objects that it names, and the user's line for its own."""

    def __init__(self, program: HostProgram, labels: Mapping[HostStep, str] | None = None) -> None:
        """A step with a label becomes a range for the profiler."""
        self.objects: dict[str, Any] = {}
        self.places: list[tuple[int, str | None, int | None]] = []
        self._names: dict[int, str] = {}
        self._devices: dict[str, torch.device] = {}
        self._inputs = program.inputs
        self._lines = [f"[{_listed(program.inputs)}] = inputs", "inputs.clear()"]
        self._lines += [f"{item} = {self._object(v)}" for item, v in program.constants.items()]
        for step in program.steps:
            if labels and isinstance(step, host.Work) and step in labels:
                self._labelled(step, labels[step])
            else:
                self._step(step)
        self.source = "\n    ".join(["def run(inputs):", *self._lines]) + "\n"

    def _labelled(self, step: HostStep, label: str) -> None:
        self._lines.append(f"with RANGE({label!r}):")
        first = len(self._lines)
        self._step(step)
        self._lines[first:] = [f"    {line}" for line in self._lines[first:]]

    def _step(self, step: HostStep) -> None:
        match step:
            case host.Allocate(item):
                is_large = item.device == "cpu" and item.typical_bytes >= 2 * tensors.HUGE_PAGE
                allocate = "ALLOCATE_LARGE" if is_large else _allocator_name(item.device)
                self._lines.append(f"{item} = {allocate}({_layout(item)}, torch.{item.dtype})")
            case host.Free(values):
                self._lines.append(f"del {_listed(values)}")
            case host.Check(item, doubt):
                self._check(item, doubt)
            case host.Bind(number, function, args):
                self._lines.append(f"{number} = {function.text.format(*map(self._text, args))}")
            case host.Launch():
                self._launch(step)
            case host.LibraryCall():
                self._call(step)
            case host.Subprogram(run, inputs, _, outputs, released):
                self._lines.append(f"GIVEN = [{_listed(inputs)}]")
                self._lines += [f"del {_listed(released)}"] if released else []
                self._lines.append(f"[{_listed(outputs)}] = {self._object(run)}(GIVEN)")
            case host.Return(outputs):
                self._return(outputs)

    def _check(self, item: Buffer, doubt: Doubt) -> None:
        if Doubt.LAYOUT in doubt:
            device = self._object(self._devices.setdefault(item.device, torch.device(item.device)))
            kind = f"torch.{item.dtype}, {device}"
            self._lines.append(f"{item} = CONFORM({item}, {_layout(item)}, {kind})")
        if Doubt.STORAGE in doubt:
            reach = f"({item}.storage_offset() + {item.whole.end}) * {item.dtype.size}"
            is_short = f"{item}.untyped_storage().nbytes() < {reach}"
            self._lines.append(f"if {is_short}: REQUIRE_STORAGE({item})")

    def _launch(self, launch: host.Launch) -> None:
        self._comment(launch.origins)

        def text(argument: Any) -> str:
            if not isinstance(argument, Buffer):
                return repr(argument)
            return f"{argument}.{private.HANDLE if argument in launch.handles else 'data_ptr()'}"

        members = [", ".join(map(text, member)) for member in launch.members]
        if launch.is_batch:
            self._lines += [f"KERNEL{launch.unit}(", *(f"    ({m},)," for m in members), ")"]
        else:
            self._lines.append(f"KERNEL{launch.unit}({members[0]})")

    def _call(self, call: host.LibraryCall) -> None:
        args = [self._text(arg) for arg in call.args]
        args += [f"{key}={self._text(value)}" for key, value in call.kwargs.items()]
        if isinstance(call.function, Source):
            text = call.function.text.format(*args)
        else:
            text = f"{_DIRECT.get(call.function) or self._text(call.function)}({', '.join(args)})"
        self._comment((call.origin,) if call.origin else ())
        if not any(call.picks.values()):
            self._lines.append(" = ".join([*map(repr, call.picks), text]))
            return
        self._lines.append(f"RESULTS = {text}")
        for item, path in call.picks.items():
            self._lines.append(f"{item} = RESULTS{''.join(f'[{index}]' for index in path)}")
        self._lines.append("del RESULTS")

    def _return(self, outputs: tuple[Any, ...]) -> None:
        buffers = [leaf.buffer for leaf in leaves(outputs) if isinstance(leaf, View)]
        holders = Counter([*buffers, *self._inputs])
        texts, handed_out = [], set()
        for output in outputs:
            is_shared = isinstance(output, View) and holders[output.buffer] > 1
            if is_shared and (not output.is_whole or output in handed_out):
                texts.append(f"ALIAS({output.buffer}, {_layout(output)}, {output.offset})")
            else:
                texts.append(self._text(output))
                handed_out.update([output] if is_shared else [])
        self._lines.append(f"return [{', '.join(texts)}]")

    def _comment(self, origins: tuple[Origin, ...]) -> None:
        self._lines += origin_lines(origins)
        if origins:
            self.places.append((len(self._lines) + 1, origins[-1].file, origins[-1].line))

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


def _allocator_name(device: str) -> str:
    return f"ALLOCATE_{device.replace(':', '')}"


def _listed(values: Iterable[Value]) -> str:
    return ", ".join(item.name for item in values)


def _layout(tensor: Buffer | View) -> str:
    return f"{tensor.sizes}, {tensor.strides}"
