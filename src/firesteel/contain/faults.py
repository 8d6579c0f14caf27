"""The one place through which every contained fault passes."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import GraphModule

from firesteel.contain.captured import Captured
from firesteel.diagnose.catalogue import cause_of
from firesteel.ir.origin import Caution, CompilerError, Origin
from firesteel.reporting.journal import Journal
from firesteel.reporting.records import EagerByDesign, Fallback
from firesteel.settings import Settings

COMPILED_ANEW = "No op fails when it is tried again, so the graph is compiled anew."

_LONGEST_LINE = 240
_TORCHS_POSTSCRIPT = re.compile(
    r"\n\s*(?:from user code:|While executing %|Exception raised from|Set TORCHDYNAMO_VERBOSE)"
)


class FallbackWarning(UserWarning):
    """A part of the program runs uncompiled because of a fault in a compiler."""


@dataclass(frozen=True)
class Fault:
    stage: str
    error: BaseException
    origins: Sequence[Origin]  # the ops to blame, where they are known
    outcome: str  # what runs uncompiled from now on, as a sentence
    # The graph that fails, with real or fake inputs. A fault in capture has none.
    graph: GraphModule | None = None
    inputs: Sequence[Any] = ()


@dataclass(frozen=True)
class Reporter:
    backend: str
    settings: Settings
    journal: Journal = field(repr=False)
    keep: Callable[["Reporter", Fault], bool]  # saves it for `firesteel minify`, if it can
    restore: Callable[..., Any] = field(repr=False)  # a graph of a stored frame, from its ticket
    captured: Captured | None = field(default=None, repr=False)  # the source of an ATen graph

    @property
    def is_own(self) -> bool:
        return self.backend == "firesteel"

    def caution(self, caution: Caution) -> None:
        """Warn of it and record it, once for each line. It is no fault, even in strict mode."""
        op, file, line = caution.origin.op, caution.origin.file, caution.origin.line
        record = EagerByDesign(file, line, caution.text, "no_kernel", op)
        if self.journal.record(record, key=(record.rule, file, line)):
            warnings.warn_explicit(caution.text, UserWarning, file or "<unknown>", line or 0)

    def report(self, fault: Fault) -> None:
        """Warn of the fault and record it, once. In strict mode, raise it."""
        text = error_text(fault.error)
        if self.settings.strict:
            self.keep(self, fault)
            if isinstance(fault.error, CompilerError):
                raise fault.error
            raise CompilerError(fault.stage, text, fault.origins) from fault.error
        fallback = _record(fault, text)
        # The same fault comes back with each recompile, under other names for its symbols.
        if not self.journal.record(fallback, key=replace(fallback, error="")):
            return
        message = self._message(fault, fallback, is_saved=self.keep(self, fault))
        if fallback.file and fallback.line:
            warnings.warn_explicit(message, FallbackWarning, fallback.file, fallback.line)
        else:
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def _message(self, fault: Fault, fallback: Fallback, is_saved: bool) -> str:
        """At most five lines, because Python prints the user's line of source as a sixth."""
        subject = f" for {_one_line(fallback.op)}" if fallback.op else ""
        place = f" at {fallback.file}:{fallback.line}" if fallback.file else ""
        lines = [f"Firesteel: {fault.stage} failed{subject}{place}", _one_line(fallback.error)]
        if cause := cause_of(fallback.error):
            lines.append(_one_line(" ".join([cause.summary, *cause.fixes[:1]])))
        lines.append(fault.outcome)
        if is_saved:
            lines.append("To shrink it to a short script, run: firesteel minify")
        else:
            lines.append("To shrink it, run: firesteel minify YOUR_SCRIPT.py")
        return "\n  ".join(lines)


def error_text(error: BaseException) -> str:
    if isinstance(error, CompilerError):
        return error.error
    return _TORCHS_POSTSCRIPT.split(f"{type(error).__name__}: {error}")[0].strip()


def op_names(origins: Sequence[Origin]) -> str:
    return ", ".join(dict.fromkeys(origin.op for origin in origins))


def _record(fault: Fault, text: str) -> Fallback:
    placed = next((origin for origin in fault.origins if origin.file), None)
    file, line = (placed.file, placed.line) if placed else (None, None)
    return Fallback(fault.stage, op_names(fault.origins) or None, file, line, text)


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."
