"""A compiler for PyTorch programs: a drop-in for `torch.compile`."""

from collections.abc import Callable
from typing import Any

from firesteel.api.process import ADAPTER, JOURNAL
from firesteel.reporting.summary import Report
from firesteel.version import __version__

__all__ = ["__version__", "compile", "enable", "report", "reset"]


def compile(
    model: Callable[..., Any] | None = None,
    *,
    backend: str | Callable[..., Any] = "firesteel",
    strict: bool = False,
    verify: bool = False,
    **torch_compile_arguments: Any,
) -> Any:
    """Compile a module or a function. Without one, return a decorator.

    A compiler fault gives a warning, and the smallest piece around it runs uncompiled;
    `strict=True` raises instead. `verify=True` checks each graph against eager mode on its first
    inputs. `backend` is any of `torch.compile`'s backends, or `"module:function"`. The other
    arguments are those of `torch.compile`.
    """
    from firesteel.compat.releases import is_supported, left_as_it_is

    if not is_supported():
        return left_as_it_is(model)
    from firesteel.capture.speedups import collecting_rarely

    with collecting_rarely():  # The first use imports most of the compiler.
        from firesteel.api.compile import Compiler

        asked = {"backend": backend, "strict": strict, "verify": verify, **torch_compile_arguments}
        given = ADAPTER.arguments(asked, "firesteel") if ADAPTER.arguments else asked
        compiler = Compiler(given.pop("backend"), given.pop("strict"), given.pop("verify"), given)
        return compiler.compile if model is None else compiler.compile(model)


def enable(
    backend: str | Callable[..., Any] = "firesteel", strict: bool = False, verify: bool = False
) -> None:
    """From now on `torch.compile` uses Firesteel, here and in the processes that this one starts.

    It is what `firesteel run` does from outside, and takes the arguments of `compile`.
    """
    from firesteel.launch import adapt

    adapt.enable(backend, strict, verify)


def report() -> Report:
    """What has been compiled, and what has not, since the process began or `reset()`."""
    return Report(JOURNAL.snapshot())


def reset() -> None:
    """Forget the report and all code compiled in this process. The disk cache stays."""
    import torch

    from firesteel.compat.releases import is_supported

    if is_supported():
        torch.compiler.reset()
    JOURNAL.clear()
