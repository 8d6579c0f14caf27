"""A whole log, read once: its distinct failures, the most telling first."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from firesteel.diagnose import catalogue, decoding, errors, parser
from firesteel.diagnose.catalogue import Cause
from firesteel.diagnose.facts import facts_in
from firesteel.diagnose.failure import Failure, interpret

MOST_FAILURES = 50  # of each rank of importance

# What launchers and other ranks say once some process has failed.
_AFTERMATH = re.compile(
    r"ChildFailedError|ProcessExitedException|SignalException|CalledProcessError|SystemExit"
    r"|Connection (closed|reset) by peer|Watchdog caught|EngineDeadError|See root cause above"
)


@dataclass(frozen=True)
class Diagnosis:
    failures: list[Failure]
    environment: dict[str, str]

    def cause(self, failure: Failure) -> Cause | None:
        if not failure.kind:
            return None
        context = f"{failure.error}\n{failure.context}\nsystem: {self.environment.get('system')}"
        return catalogue.describe(failure.kind, context, offer_firesteel=_could_help(context))


def _could_help(context: str) -> bool:
    """Not if Firesteel is in use already, or if the program launches a Triton kernel of its own."""
    is_ours = re.search(r"firesteel/(contain|frontend|runtime)|CompilerError: \w+ failed", context)
    is_launch = re.search(r"triton/runtime/(jit|autotuner)\.py", context)
    return not is_ours and not (is_launch and not re.search(r"(?i)inductor", context))


def diagnose(log: IO[bytes]) -> Diagnosis:
    """Raises `decoding.NotALog` if the stream is not text."""
    head: list[str] = []
    tail: deque[str] = deque(maxlen=2)

    def blocks() -> Iterator[str]:
        # Programs and people state versions at the start or the end.
        for block in decoding.blocks(log):
            (head if len(head) < 2 else tail).append(block)
            yield block

    failures: list[Failure] = []
    for incident in parser.incidents(blocks()):
        if failure := interpret(incident):
            _add(failures, failure)
    failures = _without_echoes(failures)
    failures.sort(key=lambda failure: (_rank(failure), failure.position))
    paths = failures[0].context if failures else ""
    return Diagnosis(failures, facts_in("\n".join([*head, *tail]), paths))


def _rank(failure: Failure) -> int:
    if failure.survived:
        return 2
    if failure.stage != "none":
        return 0
    return 1 if failure.has_frames else 3


def _add(failures: list[Failure], new: Failure) -> None:
    for index, old in enumerate(failures):
        if _is_same(old, new):
            failures[index] = _merged(old, new)
            return
    if sum(_rank(old) == _rank(new) for old in failures) < MOST_FAILURES:
        failures.append(new)


def _is_same(old: Failure, new: Failure) -> bool:
    """The same failure on another rank or in another step, or logged once and then raised."""
    if old.kind and old.kind is new.kind and old.survived != new.survived:
        return not (old.user_frame and new.user_frame) or old.kind.name == "recompile-limit"
    if old.aliases.isdisjoint(new.aliases):
        return False
    if old.user_frame and new.user_frame and not old.is_placed_by_warning:
        return old.user_frame.place == new.user_frame.place and old.kind is new.kind
    return True


def _merged(old: Failure, new: Failure) -> Failure:
    def worth(failure: Failure) -> tuple[bool, ...]:
        says_much = not errors.says_little(failure.error)
        return says_much, not failure.survived, failure.has_frames, failure.user_frame is not None

    is_repeat = worth(old) == worth(new)
    best, other = (new, old) if worth(new) > worth(old) else (old, new)
    # Only the warning names the function that was recompiled.
    only_warning_knows = other.survived and other.user_frame and not other.has_frames
    if not best.user_frame or only_warning_knows:
        best.user_frame, best.library_frame = other.user_frame, other.library_frame
        best.is_placed_by_warning = other.survived
    best.position = min(old.position, new.position)
    best.survived = old.survived and new.survived
    best.count = old.count + is_repeat
    if len(best.writers) < 100_000:
        best.writers |= other.writers
    if not is_repeat:
        best.aliases = set(sorted(old.aliases | new.aliases)[:50])
    return best


def _without_echoes(failures: list[Failure]) -> list[Failure]:
    def is_echo(failure: Failure) -> bool:
        if failure.stage == "none" and _AFTERMATH.search(failure.error):
            return True
        if re.match(r"The log is cut off|\w*ExceptionGroup", failure.error):
            return True
        # A line that quotes an error, and the error that torch logs before it raises its own.
        is_bare = not failure.has_frames and not failure.user_frame and not failure.kind
        return is_bare or (failure.survived and not failure.user_frame)

    return [failure for failure in failures if not is_echo(failure)] or [
        failure for failure in failures if not failure.survived or failure.stage != "none"
    ]
