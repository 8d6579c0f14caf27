"""Which of the user's lines is running, from moment to moment, and whether inside a graph."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch._dynamo.eval_frame import skip_code

from firesteel.capture.nodes import is_in_python, is_in_torch, is_ours
from firesteel.contain.call import GuardedCall
from firesteel.contain.captured import Captured
from firesteel.installed import is_installed
from firesteel.reporting.records import Place

_COMPILED = GuardedCall.run.__code__
_IN_EAGER_MODE = GuardedCall._run_eagerly.__code__, Captured.run_eagerly.__code__

Link = tuple[CodeType, Any, Any] | None  # with a line or a graph's owner, and the caller's link


class Inside(Enum):
    PYTHON = auto()
    GRAPH = auto()  # The frame's place is that of its first op.
    CUSTOM_OP = auto()


class Frame(NamedTuple):
    place: Place
    lines: range  # of its function
    inside: Inside = Inside.PYTHON


class LineTracer:
    """Dynamo would compile any function that this calls while it traces, so it skips each."""

    def __init__(self) -> None:
        self.moments: list[tuple[int, Link]] = []  # in nanoseconds
        self._link: Link = None
        self._is_inside = False
        self._is_followed: dict[CodeType, bool] = dict.fromkeys((_COMPILED, *_IN_EAGER_MODE), True)
        own = self._on_call.__code__
        helpers = is_in_python, is_in_torch, is_ours, is_installed
        inner = [each for each in own.co_consts if isinstance(each, CodeType)]
        for code in (own, *inner, *(each.__code__ for each in helpers)):
            skip_code(code)

    @contextmanager
    def following(self) -> Iterator[None]:
        usual = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(usual)

    @contextmanager
    def inside_a_call(self) -> Iterator[None]:
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if not self._is_inside:
            return None
        code, caller = frame.f_code, self._link
        if (is_followed := self._is_followed.get(code)) is None:
            file = code.co_filename
            is_generated = file.startswith("<") or "torchinductor" in file
            is_followed = not (
                is_generated or is_in_torch(file) or is_in_python(file) or is_ours(file)
            )
            self._is_followed[code] = is_followed
        if not is_followed:
            return None
        owner = frame.f_locals["self"] if code is _COMPILED or code in _IN_EAGER_MODE else None

        def on_line(frame: FrameType, event: str, _argument: Any) -> Any:
            self._link = caller if event == "return" else (code, owner or frame.f_lineno, caller)
            self.moments.append((perf_counter_ns(), self._link))
            return on_line

        return on_line(frame, "line", None)


def frames_of(link: Link) -> tuple[Frame, ...]:
    """Innermost first."""
    frames = []
    while link is not None:
        code, at, link = link
        if at is None or isinstance(at, int):
            frames.append(Frame((code.co_filename, at or code.co_firstlineno), _lines_of(code)))
            continue
        graph = at if isinstance(at, Captured) else at.graph
        places = [(each.file, each.line) for each in graph.beginning]
        inside = Inside.GRAPH if code is _COMPILED else Inside.PYTHON
        frames.append(Frame(places[0] if places else (None, None), range(0), inside))
    return tuple(frames)


@cache
def _lines_of(code: CodeType) -> range:
    last = max((line for _, _, line in code.co_lines() if line), default=code.co_firstlineno)
    return range(code.co_firstlineno, last + 1)
