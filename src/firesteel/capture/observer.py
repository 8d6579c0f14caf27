"""Listening to Dynamo as it captures a frame: graph breaks, recompiles, and the op that failed."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.fx import Node

from firesteel.capture.nodes import is_in_torch
from firesteel.compat.patching import Original
from firesteel.reporting.journal import Journal
from firesteel.reporting.progress import Compile
from firesteel.reporting.records import GraphBreak, Recompile

_NOISY_LOGGERS = ("torch._dynamo.convert_frame", "torch._guards", "torch._subclasses.fake_tensor")
_KNOWN_LOGS = re.compile(
    "torch._dynamo hit config|failed while attempting to run meta"
    "|Error while creating guard|Created at"
)


class Observer:
    def __init__(self, journal: Journal, code: CodeType, progress: Compile) -> None:
        self._journal, self._code, self._progress = journal, code, progress
        self.failed_call: tuple[Node, Any, Any] | None = None
        self.op_error: BaseException | None = None  # from the last op, run on fake tensors
        self.guard: str | None = None  # why the frame is compiled again
        self.limit: str | None = None  # the limit on recompiles that it has reached

    def run_node(self, original: Original, tracer: Any, node: Node, *call: Any) -> Any:
        self.failed_call = self.op_error = None
        try:
            return original(tracer, node, *call)
        except Exception as error:
            self.failed_call, self.op_error = (node, call[0], call[1]), error.__cause__ or error
            raise

    def log_graph_break(self, original: Original, *args: Any, **more: Any) -> Any:
        self.failed_call = self.op_error = None
        stack = getattr(more.get("exc"), "real_stack", None) or more.get("user_stack")
        file, line = traced_line(stack) or (
            self._code.co_filename,
            InstructionTranslator.current_tx().lineno,
        )
        reason = _summary(
            str(more.get("exc") or more.get("reason", "")).removeprefix("Unsupported: ")
        )
        # A break deep in a call is met again in each frame on the way down.
        self._journal.record(GraphBreak(file, line, reason), key=(file, line))
        return original(*args, **more)

    def failed_guards(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        if reasons:
            guard = re.sub(r"^\S+/\d+: ", "", reasons[0].partition("\n")[0])
            self.guard = guard.partition("  #")[0].strip()
            self._progress.why = f"again, for {self.guard}"
        return reasons

    def exceeds_limit(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        exceeded, setting = original(*args, **kwargs)
        if exceeded:
            self.limit = (
                f"torch._dynamo.config.{setting} is {getattr(torch._dynamo.config, setting)}"
            )
        elif self.guard is not None:
            code = self._code
            self._journal.record(Recompile(code.co_filename, code.co_firstlineno, self.guard))
        return exceeded, setting


def models_in(frame: Any) -> Iterator[torch.nn.Module]:
    """Those among a frame's arguments. A decorator has its method's first among `*args`."""
    for value in frame.f_locals.values():
        values = value[:1] if type(value) is tuple else [value]
        yield from (each for each in values if issubclass(type(each), torch.nn.Module))


def traced_line(stack: Any = None) -> tuple[str, int | None] | None:
    """The innermost line outside torch in a stack, or in the one that Dynamo is tracing."""
    frames = reversed(stack or TracingContext.extract_stack())
    return next(((at.filename, at.lineno) for at in frames if not is_in_torch(at.filename)), None)


@contextmanager
def quietly() -> Iterator[None]:
    """Drop torch's logs of what we warn of ourselves, some of which are a hundred lines long."""
    thread = threading.get_ident()

    def is_news(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or not _KNOWN_LOGS.match(str(record.msg))

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            logger.addFilter(is_news)
            stack.callback(logger.removeFilter, is_news)
        yield


def _summary(message: str) -> str:
    """Dynamo's heading and the first line of its explanation, without hints and links."""
    found = re.search(r"(.+)\n\s*Explanation: *(.+)", message)
    return f"{found[1].strip()}: {found[2]}" if found else message.partition("\n")[0]
