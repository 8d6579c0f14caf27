"""Shows a compile, and its faults, as text on the node and in ComfyUI's log."""

import html
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

_MOST_FAULTS_SHOWN = 3

_starts = logging.getLogger("firesteel.compiles")
_starts.setLevel(logging.DEBUG)
_starts.propagate = False


class Status(logging.Handler):
    """Of one node."""

    def __init__(self, node: str | None) -> None:
        super().__init__()
        self._node = node
        self._start: float | None = None  # of the first compile in this call
        self._known = 0  # faults in the process, before that
        self._faults: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        _starts.addHandler(self)
        try:
            yield
        finally:
            _starts.removeHandler(self)
            if self._start is not None:
                self._sum_up(monotonic() - self._start)
                self._start = None

    def emit(self, record: logging.LogRecord) -> None:
        if self._start is None:
            self._start, self._known = monotonic(), len(_faults())
            logging.info("Firesteel: %s", record.getMessage())
        self._show(f"{record.getMessage()} ...")

    def warn(self, text: str) -> None:
        logging.warning("%s", text)
        self._show(text)

    def _sum_up(self, seconds: float) -> None:
        logging.info("Firesteel: compiled in %.1f s", seconds)
        for text in map(_describe, _faults()[self._known :]):
            logging.warning("Firesteel: %s", text)
            self._faults.append(text)
        self._show("\n".join([f"compiled in {seconds:.1f} s", *self._faults[-_MOST_FAULTS_SHOWN:]]))

    def _show(self, text: str) -> None:
        # A script may use ComfyUI's models without its server.
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server is not None and self._node is not None:
            server.send_progress_text(html.escape(text, quote=False), self._node)


def _faults() -> list[dict[str, Any]]:
    import firesteel

    return firesteel.report().to_dict()["fallbacks"]


def _describe(fault: dict[str, Any]) -> str:
    place = f" at {os.path.basename(fault['file'])}:{fault['line']}" if fault["file"] else ""
    error = fault["error"].partition("\n")[0]
    return f"a part{place} runs uncompiled, because {fault['stage']} failed: {error}"
