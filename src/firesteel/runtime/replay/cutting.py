"""Cuts a host program into segments that can be recorded, and the steps between them."""

from collections.abc import Callable, Mapping

from firesteel.ir.host import Doubt, HostProgram, Subprogram, Value, Work
from firesteel.ir.memory import Handle
from firesteel.runtime.replay.reshapes import Reshapes
from firesteel.runtime.replay.steps import symbols_for, tensors_among
from firesteel.schedule.host_memory import host_program, numbers_of
from firesteel.schedule.segments import DeviceOf, Segments
from firesteel.targets.target import Run

FEWEST_STEPS = 3  # a replay costs the host about as much as these


def cut(
    program: HostProgram, device_of: DeviceOf, run_of: Callable[[HostProgram, str], Run]
) -> HostProgram:
    """The same program, with a subprogram for each segment. A segment's inputs and outputs begin
    with the tensors that it addresses."""
    work = program.work
    segments, reshapes = Segments(program), Reshapes(program)
    numbers = {handle.name: handle for handle in numbers_of(program.inputs, work)}
    doubts = {**program.inputs, **dict.fromkeys(program.constants, Doubt.ALL)}
    steps: list[Work] = []
    for device, positions in segments.cut(device_of):
        members = [work[position] for position in positions]
        touched = {item: None for step in members for item in (*step.reads, *step.writes)}
        given = {item: doubts[item] for item in touched if item in doubts}
        doubts |= dict.fromkeys(touched.keys() - given.keys(), Doubt.NONE)
        for step in members:
            doubts |= step.doubts
        if device is None or len(members) < FEWEST_STEPS:
            steps += members
            continue
        made = [i for i in touched if i not in given and segments.last[i] > positions[-1]]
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
