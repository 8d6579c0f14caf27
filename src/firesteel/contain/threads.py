"""Keeps one thread's compile from ending the calls that other threads make meanwhile."""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import skip_code

from firesteel.compat.patching import Original
from firesteel.contain.frame import backend_of


def overlook_other_compiles(reporter_of: Callable[[Any], Any], wrap: Original) -> Original:
    """Dynamo's wrapper refuses a call while fx traces, and fx has one flag for all threads.
    Dynamo knows fx's test by identity, so it is replaced only in our own wrappers' closures."""

    def wrap_for_threads(context: Any, fn: Any) -> Any:
        wrapper = wrap(context, fn)
        if isinstance(wrapper, FunctionType) and reporter_of(backend_of(context.callback)):
            cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
            if cell := cells.get("is_fx_symbolic_tracing") or cells.get("is_fx_tracing"):
                cell.cell_contents = partial(_is_tracing_here, cell.cell_contents)
        return wrapper

    skip_code(wrap_for_threads.__code__)
    return wraps(wrap)(wrap_for_threads)


def _is_tracing_here(is_tracing: Callable[[], bool]) -> bool:
    if not is_tracing() or not compile_lock.acquire(blocking=False):
        return False
    try:
        return is_tracing()  # A compile may have ended since we first asked.
    finally:
        compile_lock.release()
