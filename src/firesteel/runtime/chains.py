"""Makes one launch of consecutive ones, with the buffers that live only between them in an arena.

The result is a host program like any other, for any values of its symbols.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from firesteel.ir.algebra import maximum
from firesteel.ir.dtypes import DType
from firesteel.ir.host import Doubt, HostProgram, Launch, Value, Work
from firesteel.ir.index import Index, hint
from firesteel.ir.memory import Buffer
from firesteel.schedule.arena import Lifetime, plan_arena, plan_blocks
from firesteel.schedule.host_memory import host_program
from firesteel.schedule.segments import Segments
from firesteel.targets import target
from firesteel.targets.target import Target

Argument = tuple[Value | Index, int]  # a base, and an offset from it in bytes


def chain_launches(
    program: HostProgram, kernels: Sequence[target.LoadedKernel], targets: Mapping[str, Target]
) -> tuple[HostProgram, list[target.LoadedKernel]]:
    """The new program and its kernels, among which are the chains."""

    def chained_on(step: Work) -> str | None:
        if not isinstance(step, Launch):
            return None
        device = step.stored[0].device
        return device if targets[device].can_chain(kernels[step.unit]) else None

    segments, linked = Segments(program), list(kernels)
    guarded = _guarded_inputs(program)
    steps: list[Work] = []
    for device, positions in segments.cut(chained_on):
        members = [segments.work[position] for position in positions]
        launches = [step for step in members if isinstance(step, Launch)]
        if device is None or not launches:
            steps += members
            continue
        homes = dict(_homes(segments.passing(positions), f"arena{len(steps)}", device))
        bases: dict[Value | Index, int] = {}
        calls = []
        for launch in launches:
            arguments = [homes.get(each, (each, 0)) for each in launch.members[0]]
            numbered = [(bases.setdefault(base, len(bases)), offset) for base, offset in arguments]
            calls.append((kernels[launch.unit], numbered))
        stored = {each: None for launch in launches for each in launch.stored if each not in homes}
        origins = {origin: None for launch in launches for origin in launch.origins}
        tensors = {
            n: base for base, n in bases.items() if base in guarded and isinstance(base, Buffer)
        }
        handles = frozenset(tensors.values())
        steps.append(
            Launch(len(linked), (tuple(bases),), False, tuple(stored), tuple(origins), handles)
        )
        linked.append(targets[device].chain(calls, tensors))
    return host_program(program.inputs, program.constants, steps, program.outputs), linked


def _guarded_inputs(program: HostProgram) -> set[Buffer]:
    """Those of fixed sizes, of which only the storage is in doubt at any step."""
    doubted = {item for step in program.work for item in step.doubts}
    inputs = (item for item, doubt in program.inputs.items() if doubt is Doubt.STORAGE)
    sized = ((item, _bytes(item)) for item in inputs if isinstance(item, Buffer))
    return {item for item, size in sized if isinstance(size, int) and size and item not in doubted}


def _homes(
    spans: Mapping[Buffer, tuple[int, int]], name: str, device: str
) -> Iterator[tuple[Value | Index, Argument]]:
    def block(suffix: str, size: Index) -> Buffer:
        return Buffer(f"{name}_{suffix}", f"{name}_{suffix}", DType.uint8, device, (size,), (1,))

    sizes = {item: _bytes(item) for item in spans}
    lifetimes = {item: Lifetime(hint(sizes[item]), *span) for item, span in spans.items()}
    fixed = {item: each for item, each in lifetimes.items() if isinstance(sizes[item], int)}
    lengths, places = plan_arena(fixed)
    blocks = [block(f"fixed{number}", length) for number, length in enumerate(lengths)]
    yield from ((item, (blocks[place.block], place.offset)) for item, place in places.items())
    sharing: dict[int, list[Buffer]] = {}
    sized = sorted(lifetimes.keys() - fixed.keys(), key=lambda k: (-lifetimes[k].size, k.name))
    for item, number in plan_blocks({item: lifetimes[item] for item in sized}).items():
        sharing.setdefault(number, []).append(item)
    for number, items in sharing.items():
        home = block(
            f"sized{number}", reduce(maximum, dict.fromkeys([0, *(sizes[item] for item in items)]))
        )
        yield from ((item, (home, 0)) for item in items)


def _bytes(buffer: Buffer) -> Index:
    return 0 if 0 in buffer.sizes else buffer.whole.end * buffer.dtype.size
