"""Spares compiling the work that nobody asked for."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch._dynamo.convert_frame import compile_lock

from firesteel.compat.patching import Original

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
_TRACE_LOGS = ("output_graph.__trace_call", "symbolic_convert.__trace_source")


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raise the garbage collector's threshold. Compiling makes millions of objects that stay
    alive, and Python would scan them again and again for a tenth of the whole time."""
    with ExitStack() as stack:
        # Only under this lock, as torch does. Or two threads could each restore the other's value.
        if compile_lock.acquire(blocking=False):
            stack.callback(compile_lock.release)
            first, *others = gc.get_threshold()
            stack.callback(gc.set_threshold, first, *others)
            gc.set_threshold(first and max(first, _ALLOCATIONS_BETWEEN_COLLECTIONS), *others)
        yield


def name_only_if_logged(original: Original, *args: Any) -> Any:
    logs = (logging.getLogger(f"torch._dynamo.{name}") for name in _TRACE_LOGS)
    return original(*args) if any(log.isEnabledFor(logging.DEBUG) for log in logs) else None
