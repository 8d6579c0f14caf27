"""What kept code from being compiled once and whole, grouped by cause, the costliest first."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from firesteel.installed import package_of
from firesteel.reporting.records import Place, Records, place_of
from firesteel.reporting.remedies import cause_of_break, remedy_for_rule

HORIZON = 1000  # steps, over which a wait for compiling is weighed against a loss at each step

_FAULT = "`firesteel minify` shrinks it to a script for a bug report."
_CUSTOM = "If it is written with torch's ops, call the function behind it directly."
_AT_THE_LIMIT = "recompiling"  # the stage of that fallback
_LONGEST_LINE = 160


@dataclass
class Advice:
    kind: str  # "break", "recompile", "eager", "fallback", or "loss" for a whole function's
    cause: str
    remedy: str
    places: Counter[Place] = field(default_factory=Counter)
    example: str = ""  # of a recompile
    uncompiled: list[str] = field(default_factory=list)  # the functions that it leaves as Python
    compile_seconds: float = 0.0
    step_seconds: dict[Place, float] | None = None  # lost at each step, if that was measured

    @property
    def seconds_a_step(self) -> float:
        return sum((self.step_seconds or {}).values())

    @property
    def seconds(self) -> float:
        return self.compile_seconds + HORIZON * self.seconds_a_step

    @property
    def costliest_places(self) -> list[Place]:
        lost = self.step_seconds or {}
        return sorted(self.places, key=lambda at: (-lost.get(at, 0), -self.places[at]))

    @property
    def effect(self) -> str:
        count = self.places.total()
        nouns = {"break": "graph break", "recompile": "recompile", "fallback": "fallback"}
        parts = [f"{count} {nouns[self.kind]}{'s' * (count > 1)}"] if self.kind in nouns else []
        parts += ["left to eager mode"] * (self.kind == "eager")
        if self.uncompiled:
            names = ", ".join(re.sub(r"\S+$", r"`\g<0>`", name) for name in self.uncompiled[:3])
            parts.append(f"{names} run{'s' * (len(self.uncompiled) == 1)} uncompiled")
        if self.compile_seconds:
            parts.append(f"{duration(self.compile_seconds)} of compiling")
        if self.seconds_a_step:
            parts.append(f"up to {duration(self.seconds_a_step)} a step")
        return ", ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        return {
            **{"kind": self.kind, "cause": self.cause, "remedy": self.remedy},
            "places": [{"file": file, "line": line} for file, line in self.costliest_places],
            "count": self.places.total(),
            "uncompiled": self.uncompiled,
            "compile_seconds": self.compile_seconds,
            "step_seconds": None if self.step_seconds is None else self.seconds_a_step,
        }


def advice_for(records: Records, lost: Mapping[Place, float] | None = None) -> list[Advice]:
    """`lost` has the seconds of a step that each place was measured to cost."""
    groups = _Groups()
    for each in records.eager_by_design:
        groups.add("eager", each.reason, remedy_for_rule(each.rule), each)
    splits: dict[Place, Advice] = {}
    ruled = dict(groups.owners)  # A break at one of these is the rule's own.
    for each in records.graph_breaks:
        group = ruled.get(place_of(each)) or groups.add("break", *cause_of_break(each.reason), each)
        splits |= dict.fromkeys((place_of(each), *each.stack), group)
    _add_recompiles(groups, records, splits)
    for each in records.fallbacks:
        if each.stage != _AT_THE_LIMIT or place_of(each) not in groups.owners:
            subject = f" for {each.op}" if each.op else ""
            cause = f"A fault in {each.stage}{subject}: {headline(each.error)}"
            groups.add("fallback", cause, _FAULT, each)
    for call in dict.fromkeys(replace(each, node="") for each in records.custom_ops):
        groups.add("eager", f"`{call.op}` is a custom op, which is not fused", _CUSTOM, call)

    for function in records.uncompiled:
        if (owner := groups.owners.get(place_of(function))) is not None:
            owner.uncompiled = list(dict.fromkeys([*owner.uncompiled, function.name]))
    for group in groups.by_cause.values():
        group.remedy += _for_a_library(group)
        if lost is not None:
            owned = (at for at, owner in groups.owners.items() if owner is group)
            group.step_seconds = {at: lost.get(at, 0.0) for at in owned}
    return ranked(list(groups.by_cause.values()))


def ranked(advice: Sequence[Advice]) -> list[Advice]:
    def cost(each: Advice) -> tuple[float, ...]:
        # Unmeasured, a function that is never compiled is taken to cost more than any wait.
        is_unbounded = each.step_seconds is None and bool(each.uncompiled)
        return is_unbounded, each.seconds, each.places.total()

    return sorted(advice, key=cost, reverse=True)


class _Groups:
    def __init__(self) -> None:
        self.by_cause: dict[tuple[str, str], Advice] = {}
        self.owners: dict[Place, Advice] = {}  # which of them takes what is lost at a place

    def add(self, kind: str, cause: str, remedy: str, record: Any) -> Advice:
        group = self.by_cause.setdefault((kind, cause), Advice(kind, cause, remedy))
        group.places[place_of(record)] += 1
        if kind != "recompile":  # Short of the limit, that costs a step nothing.
            self.owners.setdefault(place_of(record), group)
        return group


def _add_recompiles(groups: _Groups, records: Records, splits: Mapping[Place, Advice]) -> None:
    """One for a value that is only carried over a break counts for that break."""
    # Kernels and backward passes are compiled later than their frame, and in proportion to it.
    framed = sum(frame.seconds for frame in records.frames)
    share = max(1.0, sum(records.seconds.values()) / framed) if framed else 1.0
    at_limit = {place_of(each) for each in records.fallbacks if each.stage == _AT_THE_LIMIT}
    often = Counter(each.cause for each in records.recompiles)
    for each in sorted(records.recompiles, key=lambda each: -often[each.cause]):
        group = splits.get(place_of(each)) if "___stack" in each.guard else None
        if group is None:
            group = groups.add("recompile", each.cause or each.reason, each.remedy, each)
            if not (group.example or each.reason.endswith("changed")):  # That would add nothing.
                group.example = each.reason
        group.compile_seconds += share * each.seconds
        if place_of(each) in at_limit:  # The commonest cause has used the limit up.
            at_limit.remove(place_of(each))
            groups.owners[place_of(each)] = group


def _for_a_library(advice: Advice) -> str:
    packages = {package_of(file) for file, _ in advice.places}
    if None in packages or advice.kind == "fallback":
        return ""
    name = min(map(str, packages))
    if advice.kind == "recompile":
        return f" If {name} makes these calls itself, the cache at least keeps each compile."
    return f" The line is in {name}: try its newest release, or compile the parts around it."


def headline(text: str) -> str:
    first = text.strip().partition("\n")[0]
    return first if len(first) <= _LONGEST_LINE else first[: _LONGEST_LINE - 3] + "..."


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.{0 if seconds >= 100 * size else 1}f} {unit}"
    return f"{seconds * 1e6:.0f} us"
