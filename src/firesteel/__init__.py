"""A compiler for PyTorch programs: a drop-in for `torch.compile`."""

from collections.abc import Callable
from typing import Any

from firesteel.api.process import JOURNAL
from firesteel.reporting.summary import Report
from firesteel.version import __version__

__all__ = ["__version__", "compile", "report", "reset"]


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
    from firesteel.capture.speedups import collecting_rarely

    with collecting_rarely():  # The first use imports most of the compiler.
        from firesteel.api.compile import Compiler

        compiler = Compiler(backend, strict, verify, torch_compile_arguments)
        return compiler.compile if model is None else compiler.compile(model)


def report() -> Report:
    """What has been compiled, and what has not, since the process began or `reset()`."""
    return Report(JOURNAL.snapshot())


def reset() -> None:
    """Forget the report and all code compiled in this process. The disk cache stays."""
    import torch

    torch.compiler.reset()
    JOURNAL.clear()
