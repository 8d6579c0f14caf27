"""An op over a list of tensors is one kernel for each. On a GPU, they are launched together. So are
the counters that a model's layers each keep."""

import heapq
from collections import defaultdict
from dataclasses import dataclass

from firesteel.ir.device import Devices
from firesteel.ir.index import axis, symbol
from firesteel.ir.printer import canonical_text
from firesteel.ir.program import Kernel, Program, Step
from firesteel.schedule.fusion import Dependencies, Group

# A template is scheduled for one of these lengths: one that suits wide accesses, and one not.
_EVEN_LENGTH, _ODD_LENGTH, _WIDEST = 1 << 20, (1 << 20) + 1, 8


@dataclass(frozen=True)
class Batch:
    """Independent kernels that follow each other, and differ only in their buffers and length."""

    template: Kernel  # if it has a loop, its length is its one symbol
    members: list[Kernel]


def _template(step: Step, devices: Devices) -> Kernel | None:
    if not isinstance(step, Kernel) or not devices[step.device].tuning.shares_launches:
        return None
    is_flat = len(step.outer) <= 1 and not (step.inner or step.symbols or step.has_computed_stores)
    is_counter = not step.outer and step.writes == step.reads
    if not is_flat or not (is_counter or any("._foreach_" in each.op for each in step.origins)):
        return None
    if not step.outer:
        return step
    (old,) = step.outer
    typical = _ODD_LENGTH if step.typical_points % _WIDEST else _EVEN_LENGTH
    new = axis(0, symbol("length", 0, typical))
    return step.over([new], [], {old: new.index})


def _kind(template: Kernel) -> tuple[object, ...]:
    return canonical_text(template), template.outer


def gather_batches(program: Program, devices: Devices) -> Program:
    """Put kernels that can share a launch side by side. They wait until nothing else can run."""
    kinds = {step: _kind(each) for step in program.steps if (each := _template(step, devices))}
    if len(kinds) < 2:
        return program
    graph = Dependencies()
    missing = {group: len(group.before) for group in map(graph.add, program.steps)}
    others: list[int] = []
    waiting: dict[object, list[Group]] = defaultdict(list)
    batched: list[int] = []  # a heap, like `others`

    def release(group: Group) -> None:
        if group.step in kinds:
            waiting[kinds[group.step]].append(group)
        heapq.heappush(batched if group.step in kinds else others, group.position)

    for group in graph.groups:
        if not group.before:
            release(group)
    steps: list[Step] = []
    while others or waiting:
        if others:
            chosen = [graph.groups[heapq.heappop(others)]]
        else:
            first = graph.groups[heapq.heappop(batched)]
            kind = [] if first not in missing else waiting.pop(kinds[first.step])
            chosen = sorted(kind, key=lambda each: each.position)
        for group in chosen:
            steps.append(group.step)
            del missing[group]
            for later in sorted(group.after, key=lambda each: each.position):
                missing[later] -= 1
                if not missing[later]:
                    release(later)
    return program.with_steps(steps)


def batches_of(program: Program, devices: Devices) -> dict[Kernel, Batch]:
    """The batch of each kernel that shares a launch."""
    batches: list[Batch] = []
    kind: object = None
    read: set[str] = set()
    written: set[str] = set()
    for step in program.steps:
        template = _template(step, devices)
        if template is None or not isinstance(step, Kernel):
            kind = None
            continue
        reads, writes = set(step.needs), {buffer.storage for buffer in step.writes}
        if _kind(template) != kind or written & (reads | writes) or read & writes:
            kind, read, written = _kind(template), set(), set()
            batches.append(Batch(template, []))
        batches[-1].members.append(step)
        read |= reads
        written |= writes
    return {kernel: batch for batch in batches if batch.members[1:] for kernel in batch.members}
