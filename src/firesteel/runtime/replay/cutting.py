"""Cuts a host program into segments that can be recorded, and the steps between them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from firesteel.ir.host import Bind, Doubt, HostProgram, LibraryCall, Subprogram, Value, Work
from firesteel.ir.memory import Buffer, Handle
from firesteel.runtime.replay.reshapes import Reshapes
from firesteel.runtime.replay.steps import symbols_for, tensors_among
from firesteel.schedule.host_memory import host_program, numbers_of
from firesteel.schedule.memory_reuse import last_uses
from firesteel.targets.target import Run

FEWEST_STEPS = 3  # a replay costs the host about as much as these
_MOST_STEPS = 512  # so that the GPU starts on one segment while the host prepares the next
# A replay allocates its outputs first and frees its inputs last. That may add this to the peak.
_SPARE_SHARE, _SPARE_BYTES = 0.01, 16 << 20

DeviceOf = Callable[[Work], str | None]


def cut(
    program: HostProgram, device_of: DeviceOf, run_of: Callable[[HostProgram, str], Run]
) -> HostProgram:
    """The same program, with a subprogram for each segment. A segment's inputs and outputs begin
    with the tensors that it addresses."""
    work = program.work
    memory, reshapes = _Memory(program, work), Reshapes(program)
    numbers = {handle.name: handle for handle in numbers_of(program.inputs, work)}
    doubts = {**program.inputs, **dict.fromkeys(program.constants, Doubt.ALL)}
    steps: list[Work] = []
    for device, run in _runs(work, device_of):
        for positions in memory.segments(run) if device else [run]:
            members = [work[position] for position in positions]
            touched = {item: None for step in members for item in (*step.reads, *step.writes)}
            given = {item: doubts[item] for item in touched if item in doubts}
            doubts |= dict.fromkeys(touched.keys() - given.keys(), Doubt.NONE)
            for step in members:
                doubts |= step.doubts
            if device is None or len(members) < FEWEST_STEPS:
                steps += members
                continue
            made = [i for i in touched if i not in given and memory.last[i] > positions[-1]]
            changed = {item: None for step in members for item in step.mutates}
            checked = [item for item in changed if Doubt.LAYOUT in given.get(item, Doubt.NONE)]
            symbols = [numbers[repr(symbol)] for step in members for symbol in symbols_for(step)]
            handles = [item for item in (*given, *symbols) if isinstance(item, Handle)]
            inputs = _tensors_first(
                given | dict.fromkeys([*checked, *handles], Doubt.NONE), members, device
            )
            outputs = _tensors_first({item: doubts[item] for item in made}, members, device)
            returned, received = reshapes.of_segment(outputs, positions[-1])
            segment = run_of(host_program(inputs, {}, members, returned, program.saved), device)
            steps.append(Subprogram(segment, tuple(inputs), tuple(checked), received))
    return host_program(program.inputs, program.constants, steps, reshapes.of_program())


def _tensors_first(
    values: Mapping[Value, Doubt], work: list[Work], device: str
) -> dict[Value, Doubt]:
    return {item: values[item] for item in (*tensors_among(values, work, device), *values)}


@dataclass
class _Run:
    device: str | None
    positions: list[int] = field(default_factory=list)
    read: set[str] = field(default_factory=set)  # storages
    written: set[str] = field(default_factory=set)

    def add(self, position: int, step: Work) -> None:
        self.positions.append(position)
        self.read.update(item.storage for item in step.reads)
        self.written.update(item.storage for item in step.writes)

    def lets_pass(self, step: Work) -> bool:
        """Whether a step is the host's own work, which can as well come before this run."""
        if isinstance(step, LibraryCall) and step.has_effects:
            return False
        touched = (*step.reads, *step.writes)
        if not isinstance(step, Bind) and self.device in [getattr(i, "device", 0) for i in touched]:
            return False
        return self.written.isdisjoint(item.storage for item in touched) and self.read.isdisjoint(
            item.storage for item in step.writes
        )


def _runs(work: list[Work], device_of: DeviceOf) -> Iterator[tuple[str | None, list[int]]]:
    run = _Run(None)
    for position, step in enumerate(work):
        device = device_of(step)
        if device is None and run.lets_pass(step):
            yield None, [position]
            continue
        if device != run.device:
            yield run.device, run.positions
            run = _Run(device)
        if device is None:
            yield None, [position]
        else:
            run.add(position, step)
    yield run.device, run.positions


class _Memory:
    """What is in use at each step, for typical sizes, if all is freed at its last use."""

    def __init__(self, program: HostProgram, work: list[Work]) -> None:
        self.last = last_uses(program.inputs, work, program.outputs)
        self._first = dict.fromkeys([*program.inputs, *program.constants], -1)
        self._born: list[list[Buffer]] = [[] for _ in work]
        self._dying: list[list[Buffer]] = [[] for _ in range(len(work) + 1)]
        for position, step in enumerate(work):
            for item in (*step.reads, *step.writes):
                if item not in self._first and isinstance(item, Buffer):
                    self._born[position].append(item)
                self._first.setdefault(item, position)
        # The caller holds on to inputs that guards have checked.
        held = {item for item, doubt in program.inputs.items() if doubt is Doubt.STORAGE}
        for item, position in self.last.items():
            if isinstance(item, Buffer) and item not in held:
                self._dying[position].append(item)
        self._before = [_bytes([item for item in program.inputs if isinstance(item, Buffer)])]
        peak = 0
        for born, dying in zip(self._born, self._dying, strict=False):
            peak = max(peak, self._before[-1] + _bytes(born))
            self._before.append(self._before[-1] + _bytes(born) - _bytes(dying))
        self._allowed = peak + max(_SPARE_BYTES, _SPARE_SHARE * peak)

    def segments(self, run: list[int]) -> Iterator[list[int]]:
        while run:
            length = self._longest(run[:_MOST_STEPS])
            yield run[:length]
            run = run[length:]

    def _longest(self, run: list[int]) -> int:
        start, longest, outputs = run[0], 1, 0
        arena = np.zeros(run[-1] - start + 1)  # at each step
        for length, position in enumerate(run, 1):
            outputs += _bytes(self._born[position])
            for item in self._dying[position]:
                if self._first.get(item, -1) >= start:
                    outputs -= item.typical_bytes
                    arena[self._first[item] - start : position - start + 1] += item.typical_bytes
            room = self._allowed - self._before[start] - arena.max()
            if room < 0:  # The arena only grows, whereas an output may yet die inside.
                break
            if outputs <= room:
                longest = length
        return longest


def _bytes(buffers: list[Buffer]) -> int:
    return sum(buffer.typical_bytes for buffer in buffers)
