"""Fuses kernels that feed each other or read the same memory, without breaking any dependency."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from firesteel.ir.program import Call, Kernel, Program, Step
from firesteel.schedule import merging
from firesteel.schedule.heuristics import FARTHEST_FUSION, LONGEST_SEARCH
from firesteel.schedule.pruning import prune

Merge = Callable[[Kernel, Kernel], Kernel | str]  # gives one for both, or the reason for none

_WORLD = "<effects>"
_MEMORY = "<memory>"  # every step reads it, and a barrier writes it
_NEAREST_READERS = 4


@dataclass(eq=False)
class Group:
    """Steps that have become one."""

    step: Step
    position: int
    calls_before: int
    before: set[Group] = field(default_factory=set)
    after: set[Group] = field(default_factory=set)
    merged_into: Group | None = None

    @property
    def current(self) -> Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def fuse(
    program: Program,
    refusals: list[str] | None = None,
    settled: Mapping[Step, object] = {},
    merge: Merge = merging.merge,
) -> Program:
    """Each pair that stays apart adds its reason to `refusals`. Kernels with one value in `settled`
    have been through this together already."""
    fuser = _Fuser({item.storage for item in program.inputs}, refusals, settled, merge)
    for step in program.steps:
        fuser.add(step)
    return prune(program.with_steps(in_order(fuser.groups)))


class Dependencies:
    """Builds the graph of what must run before what, a step at a time."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.writer: dict[str, Group] = {}
        self.readers: dict[str, list[Group]] = defaultdict(list)
        self.calls = 0

    def add(self, step: Step) -> Group:
        group = Group(step, len(self.groups), self.calls)
        self.groups.append(group)
        reads = {*step.needs, _MEMORY}
        if isinstance(step, Call):
            self.calls += step.origin is not None
            writes = {step.result.name, *(item.storage for item in step.mutates)}
            writes.update([_WORLD] if step.has_effects else [])
            writes.update([_MEMORY] if step.is_barrier else [])
        else:
            writes = {buffer.storage for buffer in step.writes}
        earlier = [self.writer[name] for name in reads | writes if name in self.writer]
        earlier += [reader for name in writes for reader in self.readers.pop(name, ())]
        if isinstance(step, Kernel):  # a check of a size must not be overtaken by what trusts it
            earlier += [self.writer[_WORLD]] if step.symbols and _WORLD in self.writer else []
        for other in {each.current for each in earlier}:
            group.before.add(other)
            other.after.add(group)
        for name in reads - writes:
            self.readers[name].append(group)
        self.writer.update(dict.fromkeys(writes, group))
        return group


class _Fuser(Dependencies):
    def __init__(
        self,
        inputs: set[str],
        refusals: list[str] | None,
        settled: Mapping[Step, object],
        merge: Merge,
    ) -> None:
        super().__init__()
        self.inputs, self.refusals, self.settled, self.merge = inputs, refusals, settled, merge

    def add(self, step: Step) -> Group:
        group = super().add(step)
        if isinstance(step, Kernel):
            for other in self._partners(group, step):
                group = self._try_merge(other.current, group)
        return group

    def _partners(self, group: Group, kernel: Kernel) -> list[Group]:
        """What feeds the kernel, then what reads the same memory; the nearest first."""
        sharing = {
            reader.current
            for buffer, index in kernel.loaded
            if index != 0
            for reader in self.readers[buffer.storage][-_NEAREST_READERS - 1 :]
        }
        nearest = [
            sorted(each, key=lambda g: -g.position)
            for each in (group.before, sharing - group.before)
        ]
        return [other for other in nearest[0] + nearest[1] if isinstance(other.step, Kernel)]

    def _try_merge(self, other: Group, group: Group) -> Group:
        if other is group or self.settled.get(other.step, other) is self.settled.get(group.step):
            return group
        first, second = (group, other) if other in group.after else (other, group)
        assert isinstance(first.step, Kernel) and isinstance(second.step, Kernel)
        only_updates = all(buffer.storage in self.inputs for buffer in second.step.writes)
        merged: Kernel | str
        if abs(first.calls_before - second.calls_before) > FARTHEST_FUSION and not (
            only_updates and second.before <= {first}
        ):
            merged = "they are too far apart"
        elif _may_lead_to(first, second) or (
            first not in second.before and _may_lead_to(second, first)
        ):
            merged = "another step must run between them"
        else:
            merged = self.merge(first.step, second.step)
        if isinstance(merged, Kernel):
            return _absorb(first, second, merged)
        if self.refusals is not None:
            self.refusals.append(
                f"{list(first.step.writes)} and {list(second.step.writes)}: {merged}"
            )
        return group


def _may_lead_to(first: Group, second: Group) -> bool:
    """Whether `second` needs `first` by way of a third group, or that is too long to rule out.

    The search goes from both ends by turns, and is over once either has run out.
    """
    searches = _beyond(first, second, "after"), _beyond(second, first, "before")
    for steps, (later, earlier) in enumerate(zip(*searches, strict=False)):
        if later is second or earlier is first or steps == LONGEST_SEARCH:
            return True
    return False


def _beyond(start: Group, skipped: Group, direction: str) -> Iterator[Group]:
    """The end of each dependency that can be followed from `start`, but for one to `skipped`."""
    reached, seen = [start], {start}
    for group in reached:
        for other in getattr(group, direction):
            if group is not start or other is not skipped:
                yield other
                if other not in seen:
                    seen.add(other)
                    reached.append(other)


def _absorb(first: Group, second: Group, merged: Step) -> Group:
    first.step, second.merged_into = merged, first
    first.position = min(first.position, second.position)
    for other in second.before:
        other.after.discard(second)
        other.after.add(first)
    for other in second.after:
        other.before.discard(second)
        other.before.add(first)
    for ours, theirs in (first.before, second.before), (first.after, second.after):
        ours |= theirs
        ours -= {first, second}
    return first


def in_order(groups: list[Group]) -> list[Step]:
    """The steps, each as near to its first position as its dependencies allow."""
    live = {group.position: group for group in groups if group.merged_into is None}
    missing = {group: len(group.before) for group in live.values()}
    ready = sorted(position for position, group in live.items() if not group.before)
    steps = []
    while ready:
        group = live[heapq.heappop(ready)]
        steps.append(group.step)
        for later in group.after:
            missing[later] -= 1
            if not missing[later]:
                heapq.heappush(ready, later.position)
    assert len(steps) == len(live), "fusion made a cycle"
    return steps
