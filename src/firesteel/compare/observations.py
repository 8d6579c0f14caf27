"""What a run leaves on disk for the command to judge. Reading it needs no torch."""

import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from firesteel.reporting.measured import Spent
from firesteel.reporting.records import Place
from firesteel.reporting.spool import pickles_in

RANDOM_STATE = "torch's random state"
_STOPPED = "stopped"


class Function(NamedTuple):
    name: str
    file: str | None
    line: int | None

    @property
    def key(self) -> str:
        return f"{self.file}:{self.line}:{self.name}"


@dataclass
class Digest:
    """A few hundred numbers that stand for a tensor. Two are about as far apart as the tensors."""

    kind: str  # its type and sizes
    count: int  # of its elements
    covered: int  # the elements behind `values`: all, or a sample
    epsilon: float  # 0 for integers
    is_weight: bool
    is_matrix: bool
    values: Any  # two rows: the ordinary numbers, and codes for NaN and the infinities


Values = dict[str, Any]  # by path: a `Digest`, a plain value, or the outline of a container


@dataclass
class Precision:
    """What rounding can do to a function, as far as the ops of one call tell."""

    epsilon: float  # of the coarsest type
    ops: int
    has_kinks: bool  # a rounding can switch a gradient on or off, as in a ReLU
    has_jumps: bool  # it can change a result by a large step, as in an argmax
    runs_backward: bool


@dataclass(eq=False)
class Call:
    function: Function
    instance: int  # which of the modules that share the function
    number: int  # among that instance's calls, from 1
    is_thorough: bool = True  # or only some of what it can reach has been seen
    inputs: Values = field(default_factory=dict)  # all that it can reach, before it
    results: Values = field(default_factory=dict)
    effects: Values = field(default_factory=dict)  # the same as `inputs`, after it
    incoming: Values = field(default_factory=dict)  # the gradients of its results
    gradients: Values = field(default_factory=dict)
    seconds: float = 0.0  # with its backward pass
    start: float | None = None  # on a clock that stands still while we check
    has_compiled: bool = False
    is_profiled: bool = False
    peak_bytes: int | None = None
    precision: Precision | None = None


@dataclass
class Profile:
    """The seconds of one compiled step. `blamed` has those that are lost to a record's place."""

    spent: dict[Spent, float] = field(default_factory=lambda: defaultdict(float))
    blamed: dict[tuple[Spent, Place], float] = field(default_factory=lambda: defaultdict(float))
    calls: Counter[Function] = field(default_factory=Counter)
    is_on_gpu: bool = False


@dataclass
class Ending:
    main: Function | None
    last_call: int
    was_stopped: bool


@dataclass
class Run:
    calls: dict[Function, list[Call]] = field(default_factory=dict)
    profile: Profile | None = None
    ending: Ending | None = None


def pairs_of(eager: Iterable[Call], compiled: Iterable[Call]) -> list[tuple[Call, Call]]:
    """The calls of one function that both runs have made."""
    theirs = {(call.number, call.instance): call for call in compiled}
    return [
        (call, theirs[key]) for call in eager if (key := (call.number, call.instance)) in theirs
    ]


def write(folder: Path, observed: Iterable[Call | Profile | Ending]) -> None:
    rank = os.environ.get("RANK", "0").zfill(6)
    with suppress(OSError), (folder / f"{rank}-{os.getpid():010}.calls").open("ab") as file:
        for each in observed:
            file.write(pickle.dumps(each))


def note_stop(folder: Path) -> None:
    (folder / _STOPPED).touch()


def has_stopped(folder: Path) -> bool:
    return (folder / _STOPPED).exists()


def read(folder: Path) -> Run:
    """Each function as the first process that called it has seen it, the lowest rank first."""
    run = Run()
    for path in sorted(folder.glob("*.calls")):
        calls: dict[Function, list[Call]] = {}
        for each in pickles_in(path):
            match each:
                case Call():
                    calls.setdefault(each.function, []).append(each)
                case Profile():
                    run.profile = run.profile or each
                case Ending() if not run.ending or each.was_stopped > run.ending.was_stopped:
                    run.ending = each
        for function, found in calls.items():
            found.sort(key=lambda call: (call.number, call.instance))
            run.calls.setdefault(function, found)
    return run
