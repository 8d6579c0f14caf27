"""Keeps our compiles from rewinding the global random generators, which all threads share.

Tracing on fake tensors draws nothing, so there is nothing to put back. Another backend may run
the graph, and so keeps torch's way. `compat/patches.py` has the rows for these.
"""

import random
import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import wraps
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from firesteel.compat import patching
from firesteel.compat.patching import Original

Site = tuple[int, CodeType, int]  # a running frame, and its instruction

# The call for which Dynamo last turned to its callback in this thread, if that was for us.
_own_compile: ContextVar[Site | None] = ContextVar("firesteel_own_compile", default=None)


def note_compile(caller: FrameType, is_own: bool) -> None:
    _own_compile.set(_site_of(caller) if is_own else None)


def spare_pythons_generator(_reporter_of: Any, setstate: Original) -> Original:
    """Dynamo's C++ code calls it straight after the callback, so both have the same caller."""

    def setstate_unless_after_compile(state: Any) -> None:
        if _own_compile.get() == _site_of(sys._getframe(1)):
            _own_compile.set(None)
        else:
            setstate(state)

    skip_code(setstate_unless_after_compile.__code__)
    return wraps(setstate)(setstate_unless_after_compile)


class TraceWithoutRewinding:
    """Dynamo knows the functions that set a state by identity, so they cannot be replaced. Its
    code that calls them is run with modules in which they do nothing."""

    def __init__(self, _reporter_of: Any, trace: Any) -> None:
        self.__wrapped__ = trace

    @property
    def __call__(self) -> Original:
        """A property leaves no frame of ours in the tracebacks of another backend."""
        trace = self.__wrapped__
        return _without_rewinding(trace) if patching.is_any_applied() else trace


def preserve_without_rewinding(preserve: Original, trace: Original) -> Original:
    return wraps(trace)(_without_rewinding(preserve(trace)))


def _without_rewinding(trace: Any) -> Original:
    if _own_compile.get() is None:
        return trace
    names = {**trace.__globals__, **_WITHOUT_REWINDING}
    return FunctionType(trace.__code__, names, closure=trace.__closure__)


def leave_generators_alone(_original: Original, *_device: Any) -> AbstractContextManager[None]:
    return nullcontext()


def _site_of(frame: FrameType) -> Site:
    return id(frame), frame.f_code, frame.f_lasti


class _Overlay:
    """A module, with other values for some of its names."""

    def __init__(self, module: Any, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _ignore(_state: Any) -> None:
    pass


_WITHOUT_REWINDING = {
    "random": _Overlay(random, setstate=_ignore),
    "torch": _Overlay(
        torch,
        random=_Overlay(torch.random, set_rng_state=_ignore),
        cuda=_Overlay(torch.cuda, set_rng_state=_ignore),
    ),
}
