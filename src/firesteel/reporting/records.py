"""The facts that a report is made of."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from firesteel.ir.origin import Origin

Place = tuple[str | None, int | None]  # a file and a line
_TORCHS_OWN = "aten.", "prims.", "profiler.", "c10d", "_c10d", "_dtensor.", "firesteel."


@dataclass(frozen=True)
class KernelRecord:
    name: str
    device: str
    origins: tuple[Origin, ...]
    ir: str
    code: str


@dataclass(frozen=True)
class GraphRecord:
    """One compiled ATen graph. It has a kernel record for each launch, so names can repeat."""

    role: str  # "inference", "forward" or "backward"
    kernels: tuple[KernelRecord, ...]
    library_calls: tuple[Origin, ...]
    cache_hits: int
    seconds: Mapping[str, float]  # by stage

    def without_sources(self) -> "GraphRecord":
        """Equal kernels can still be told by their `ir`, which becomes a hash."""
        bare = (replace(kernel, ir=f"{hash(kernel.ir):x}", code="") for kernel in self.kernels)
        return replace(self, kernels=tuple(bare))


@dataclass(frozen=True)
class Fallback:
    stage: str
    op: str | None
    file: str | None
    line: int | None
    error: str


@dataclass(frozen=True)
class Event:
    file: str | None
    line: int | None
    reason: str


@dataclass(frozen=True)
class GraphBreak(Event):
    stack: tuple[Place, ...] = ()  # all the lines that it splits, outermost first


@dataclass(frozen=True)
class Recompile(Event):
    guard: str = ""  # in Dynamo's words
    cause: str = ""  # the reason without its figures
    remedy: str = ""
    seconds: float = 0.0  # of its frame


@dataclass(frozen=True)
class Uncompiled:
    """A function that runs as Python from now on. The place is that of the record that says why."""

    name: str
    file: str | None
    line: int | None


@dataclass(frozen=True)
class FrameTime:
    """How long Dynamo took over frames, with all that it waited for. Other records hold it too."""

    seconds: float


@dataclass(frozen=True)
class Reused:
    """A block that was traced once for so many calls. The place is that of its `forward`."""

    name: str
    file: str | None
    line: int | None
    calls: int


class Retraced(Event):
    """A block that repeats, but for which no earlier trace could stand."""


@dataclass(frozen=True)
class EagerByDesign(Event):
    """A rule has left something to eager mode. That is no fault."""

    rule: str
    op: str


@dataclass(frozen=True)
class Time:
    """Work outside any one graph's record. Reports add the two, so no time may be in both."""

    stage: str
    seconds: float


Record = GraphRecord | Fallback | Event | Reused | Uncompiled | FrameTime | Time


class Records:
    """Records by kind, as reports read them."""

    def __init__(self, records: Iterable[Record]) -> None:
        by_kind: dict[type, list[Any]] = defaultdict(list)
        for record in records:
            by_kind[type(record)].append(record)
        self.graphs, self.fallbacks = by_kind[GraphRecord], by_kind[Fallback]
        self.graph_breaks, self.recompiles = by_kind[GraphBreak], by_kind[Recompile]
        self.eager_by_design = by_kind[EagerByDesign]
        self.uncompiled, self.frames = by_kind[Uncompiled], by_kind[FrameTime]
        self.reused, self.retraced = by_kind[Reused], by_kind[Retraced]
        self.seconds: dict[str, float] = defaultdict(float)
        times = [(time.stage, time.seconds) for time in by_kind[Time]]
        for stage, spent in times + [item for g in self.graphs for item in g.seconds.items()]:
            self.seconds[stage] += spent

    @property
    def custom_ops(self) -> list[Origin]:
        calls = (call for graph in self.graphs for call in graph.library_calls)
        return [call for call in calls if "." in call.op and not call.op.startswith(_TORCHS_OWN)]


def place_of(record: Any) -> Place:
    return record.file, record.line
