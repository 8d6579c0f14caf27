"""Decides, call by call, between running a segment's steps from Python and replaying them.

A segment is recorded when the sizes and numbers of its library calls come a second time, by when
the libraries have made their plans for them.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from firesteel.diagnose.handlers import is_from_a_handler
from firesteel.ir.host import HostProgram, LibraryCall, Work
from firesteel.runtime.launcher import Linker
from firesteel.runtime.replay.case import Case
from firesteel.runtime.replay.intake import Intake
from firesteel.runtime.replay.recording import Recording
from firesteel.runtime.replay.steps import Op, baked_numbers, symbols_for, tensors_among
from firesteel.targets.commands import Recorder
from firesteel.targets.target import Run

_MOST_RECORDINGS = 64
_REMEMBERED_KEYS = 64  # of those not recorded
_KEYS_THAT_SHOW_CHANGE = 3
_SHORT_PAUSE, _LONGEST_PAUSE = 4, 1024  # calls
_NUMBERS = (int, float, bool, type(None))

log = logging.getLogger(__name__)


@dataclass
class _Recorded:
    """All for one key: the context, and the numbers that the library calls take."""

    intake: Intake
    latest: tuple[list[int], Case]  # with the values of the elastic symbols
    recordings: dict[bytes, Recording] = field(default_factory=dict)  # by the inputs' residues


class Segment:
    def __init__(
        self,
        program: HostProgram,
        device: str,
        linker: Linker,
        recorder: Recorder,
        link_without: Callable[[HostProgram, Collection[Work]], Run],
    ) -> None:
        self._program, self._device = program, device
        self._linker, self._recorder, self._link_without = linker, recorder, link_without
        self._calls = {s: baked_numbers(s) for s in program.work if isinstance(s, LibraryCall)}
        baked = set().union(*self._calls.values())
        self._numbers = {n: item for n, item in enumerate(program.inputs) if item.name in baked}
        positions = {item.name: n for n, item in enumerate(program.inputs)}
        self._symbols = {s: positions[repr(s)] for step in program.work for s in symbols_for(step)}
        self._elastic = {s: n for s, n in self._symbols.items() if repr(s) not in baked}
        self._recorded: dict[Hashable, _Recorded] = {}
        self._recordings_left = _MOST_RECORDINGS
        self._unrecorded: Run | None = None
        self._left_out: set[Work] = set()  # what `_unrecorded` is cut around
        self._seen: dict[tuple[Any, ...], int] = {}  # with the thread that saw each, oldest first
        self._changing, self._weighed = set[str](), set[str]()  # names of numbers
        self._pause, self._calls_to_skip = 1, 0
        self._deciding = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        context = self._recorder.context()
        key = (context, *[_told_apart(inputs[n]) for n in self._numbers])
        outputs = self._replay(key, inputs)
        if outputs is None and context is not None and self._deciding.acquire(blocking=False):
            try:
                outputs = self._replay(key, inputs) if self._learn(key, inputs) else None
            finally:
                self._deciding.release()
        if outputs is not None:
            return outputs
        self._unrecorded = self._unrecorded or self._linker.link(self._program)
        return self._unrecorded(inputs)

    def _replay(self, key: Hashable, inputs: list[Any]) -> Sequence[Any] | None:
        if (recorded := self._recorded.get(key)) is None:
            return None
        (before, case), values = recorded.latest, [inputs[n] for n in self._elastic.values()]
        if values != before:
            changed = dict(zip(self._elastic, values, strict=True))
            case = replace(case, symbols={**case.symbols, **changed})
            recorded.latest = values, case
        if (admitted := recorded.intake.admit(inputs, case)) is None:
            return None
        addresses, residues = admitted
        recording = recorded.recordings.get(residues)
        if recording is None or recording.lease() is None:
            return None
        try:
            with self._recorder.steady_addresses():
                return recording.replay(inputs, addresses, case)
        except torch.OutOfMemoryError:  # Step by step it may fit, as each tensor is freed early.
            self._give_way()
            return None

    def _learn(self, key: tuple[Any, ...], inputs: list[Any]) -> bool:
        """Whether there is a new recording."""
        previous, thread = next(reversed(self._seen), key), self._seen.pop(key, None)
        self._seen[key] = threading.get_ident()
        if len(self._seen) > _REMEMBERED_KEYS:
            del self._seen[next(iter(self._seen))]
        pairs = zip(self._numbers.values(), key[1:], previous[1:], strict=True)
        self._changing.update(item.name for item, new, old in pairs if new != old)
        if len(self._seen) >= _KEYS_THAT_SHOW_CHANGE and self._changing != self._weighed:
            self._leave_out_what_changes()
        # Where most steps are replayed at any size, only sizes that stay get a recording.
        is_due = thread == threading.get_ident() and (key == previous or not self._left_out)
        if not is_due or not self._recordings_left:
            return False
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return False
        try:
            return self._record(key, inputs)
        except torch.OutOfMemoryError:
            self._give_way()
        except Exception as error:
            warn_of_fault(error)
            self._recordings_left = 0
        return False

    def _record(self, key: Hashable, inputs: list[Any]) -> bool:
        program, numbers = self._program, {item: inputs[n] for n, item in self._numbers.items()}
        if odd := {item.name for item, value in numbers.items() if type(value) not in _NUMBERS}:
            return self._refuse([call for call, names in self._calls.items() if names & odd])
        case = Case({symbol: inputs[n] for symbol, n in self._symbols.items()}, numbers, {})
        tensors = tensors_among(program.inputs, program.work, self._device)
        if (recorded := self._recorded.get(key)) is None:
            in_libraries = {item for call in self._calls for item in call.reads}
            doubts = {item: program.inputs[item] for item in tensors}
            values = [inputs[n] for n in self._elastic.values()]
            intake = Intake(doubts, self._device, in_libraries, self._elastic.keys(), case)
            recorded = _Recorded(intake, (values, case))
        if (admitted := recorded.intake.admit(inputs, case)) is None:
            return self._wait()
        _, residues = admitted
        case = replace(case, residues=dict(zip(tensors, residues, strict=True)))
        found = self._recorder.templates([case.signature(Op.of(call)) for call in self._calls])
        if found is None:
            return self._wait()
        templates = {call: each for call, each in zip(self._calls, found, strict=True) if each}
        if len(templates) < len(self._calls):
            return self._refuse([call for call in self._calls if call not in templates])
        elastic, recorder = self._elastic.keys(), self._recorder
        recorded.recordings[residues] = Recording(
            program, self._device, case, elastic, templates, self._linker, recorder
        )
        self._recorded[key] = recorded
        self._recordings_left -= 1
        log.debug("recorded %d steps", len(program.work))
        return True

    def _wait(self) -> bool:
        self._calls_to_skip = _SHORT_PAUSE
        return False

    def _refuse(self, calls: list[LibraryCall]) -> bool:
        """These cost only themselves: the rest is recorded around them."""
        self._recordings_left = 0
        self._leave_out(calls)
        return False

    def _leave_out_what_changes(self) -> None:
        """As a key-value cache grows, most calls keep their sizes."""
        self._weighed = set(self._changing)
        calls = [call for call, names in self._calls.items() if names & self._changing]
        if 2 * len(calls) <= len(self._calls):
            self._leave_out(calls)

    def _leave_out(self, calls: list[LibraryCall]) -> None:
        if not self._left_out.issuperset(calls):
            self._left_out.update(calls)
            self._unrecorded = self._link_without(self._program, self._left_out)

    def _give_way(self) -> None:
        self._recordings_left += sum(len(each.recordings) for each in self._recorded.values())
        self._recorded = {}
        self._recorder.release()
        self._calls_to_skip = self._pause = min(_SHORT_PAUSE * self._pause, _LONGEST_PAUSE)


def warn_of_fault(error: Exception) -> None:
    """Nothing has run yet, and the launcher can do the same work."""
    if is_from_a_handler(error):
        raise error
    problem = f"{type(error).__name__}: {error}"
    message = f"Firesteel could not record some launches, so they stay slower. {problem}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _told_apart(number: Any) -> Hashable:
    """0.0 equals -0.0, and 1 equals True."""
    return number if type(number) is int else repr(number) if type(number) in _NUMBERS else object
