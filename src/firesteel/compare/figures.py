"""A function's times and memory in both runs, and what they come to."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from firesteel.compare.observations import Call, Function, Profile, pairs_of
from firesteel.reporting.measured import Spent, Work
from firesteel.reporting.records import Place

_ENOUGH_CALLS = 3
NOISE = 0.02  # A smaller gain cannot be told from none.

Both = tuple[float, float]  # uncompiled, and compiled
Pair = tuple[Call, Call]


@dataclass(frozen=True)
class Figures:
    call_seconds: Both | None  # with its backward pass
    step_seconds: Both | None  # from one call to the next
    peak_bytes: Both | None
    compile_seconds: float
    spread: float = 0.0  # how far half of the calls' own speed-ups lie from their median

    @property
    def speedup(self) -> float | None:
        return self.call_seconds[0] / self.call_seconds[1] if self.call_seconds else None

    @property
    def break_even_calls(self) -> int | None:
        if not self.call_seconds or (self.speedup or 0) <= 1 + NOISE:
            return None
        return math.ceil(self.compile_seconds / (self.call_seconds[0] - self.call_seconds[1]))


def figures_of(eager: Sequence[Call], compiled: Sequence[Call]) -> Figures:
    """Both runs count the same calls, since the sizes may differ from one call to the next."""
    pairs = pairs_of(eager, compiled)
    settled = [(old, new) for old, new in pairs if new.number > 1 and not new.has_compiled]
    steady = [(old, new) for old, new in settled if not (old.is_profiled or new.is_profiled)]
    quiet = [pair for pair in steady if not pair[0].is_thorough]
    timed = quiet if len({old.number for old, _ in quiet}) >= _ENOUGH_CALLS else steady
    calls = _medians([(old.seconds, new.seconds) for old, new in timed])
    peaks = [(o.peak_bytes, n.peak_bytes) for o, n in settled if o.peak_bytes and n.peak_bytes]
    waits = [call.seconds - (calls[1] if calls else 0) for call in compiled if call.has_compiled]
    peak, spread = peaks[-1] if peaks else None, _spread(timed) if calls else 0.0
    return Figures(calls, _steps(timed), peak, max(0.0, sum(waits)), spread)


def _spread(timed: Sequence[Pair]) -> float:
    speedups = [old.seconds / new.seconds for old, new in timed if old.seconds and new.seconds]
    median = statistics.median(speedups or [1])
    return statistics.median([abs(each / median - 1) for each in speedups] or [0])


def _steps(timed: Sequence[Pair]) -> Both | None:
    first = [pair for pair in timed if pair[0].instance == timed[0][0].instance]
    return _medians(
        [
            ((later[0].start or 0) - (old.start or 0), (later[1].start or 0) - (new.start or 0))
            for (old, new), later in pairwise(first)
            if later[0].number == old.number + 1
        ]
    )


def _medians(values: Sequence[Both]) -> Both | None:
    if not values:
        return None
    old, new = map(statistics.median, zip(*values, strict=True))
    return (old, new) if old > 0 and new > 0 else None


def in_steady_seconds(
    profile: Profile, figures: Mapping[Function, Figures]
) -> tuple[dict[Spent, float], dict[Place, float]]:
    """What a step spends, and what each record's place costs it, without the profiler's own toll.

    That falls on the host, and most of all on a graph's launches, which go one by one. So each kind
    of time gets what those before it leave of a steady step. On a GPU, that is the device's wait.
    """
    timed = {function: each.call_seconds for function, each in figures.items()}
    step = sum(n * both[1] for f, n in profile.calls.items() if (both := timed.get(f)))
    order = [set(Work) - {Work.PYTHON, Work.LAUNCHING}, {Work.PYTHON}, {Work.LAUNCHING}]
    if not profile.is_on_gpu:  # Ops vary from step to step by more than all of Python takes.
        order = [order[0] | order[1], order[2]]
    factors, left = dict[Work, float](), step or math.inf
    for works in order:
        total = sum(seconds for spent, seconds in profile.spent.items() if spent.work in works)
        factors |= dict.fromkeys(works, min(1.0, left / total) if total else 1.0)
        left = max(0.0, left - total)

    lost: dict[Place, float] = defaultdict(float)
    for (spent, place), seconds in profile.blamed.items():
        lost[place] += seconds * factors[spent.work]
    return {spent: seconds * factors[spent.work] for spent, seconds in profile.spent.items()}, lost
