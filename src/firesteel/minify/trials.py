"""Trying cases in a process that may crash or hang. It is replaced only when it does."""

import multiprocessing
import re
import signal
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from firesteel.minify.case import Case
from firesteel.minify.script import render_script
from firesteel.minify.symptom import CRASH, HANG, Symptom, Unfit

Outcome = Symptom | Unfit | None  # None: the case passes
_PRELOADED = ["firesteel.minify.trial_process", "torch._dynamo", "torch._dynamo.debug_utils"]
_INNERMOST_FRAME = re.compile(r"^(Current t|T)hread .*\n +File .* in (.*)", re.MULTILINE)


class Trials:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.script = folder / "trial.py"
        self._process: Any = None
        self._pipe: Any = None
        # The whole graph and its file, from which a smaller case's real values are computed.
        self._origin: tuple[Case, Path] | None = None
        # A fork server has torch imported already, so that a crash costs little.
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        self._method = "forkserver" if can_fork else "spawn"
        if can_fork:
            multiprocessing.set_forkserver_preload(_PRELOADED)

    def start(self, method: str | None = None) -> None:
        if self._process is None:
            context: Any = multiprocessing.get_context(method or self._method)
            self._pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(far_end, self._folder))
            self._process.start()
            far_end.close()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def begin_with(self, case: Case, path: Path) -> None:
        """Later cases are parts of this one, which was saved at `path`."""
        self._origin = case, path

    def attempt(self, case: Case, seconds: float) -> Outcome:
        """Write the case to `self.script`, with its values where it has any, and run it."""
        self.script.write_text(render_script(case), encoding="utf-8")
        outcome = self._ask(case, self.script, self._origin, seconds)
        # Settings outlive a script, and an error on a GPU spoils the rest of the process.
        is_spoiled = outcome is not None and "CUDA" in repr(outcome)
        if case.settings or is_spoiled:
            self.stop()
        return outcome

    def confirm(self, case: Case, script: Path, seconds: float) -> Outcome:
        """Run a finished script as it is, in a process that shares nothing with earlier trials."""
        self.stop()
        self.start("spawn")
        try:
            return self._ask(case, script, None, seconds)
        finally:
            self.stop()

    def _ask(self, case: Case, script: Path, origin: object, seconds: float) -> Outcome:
        self.start()
        with suppress(EOFError, OSError):
            self._pipe.send((case, script, origin, seconds))
            wait([self._pipe, self._process.sentinel])
            if self._pipe.poll():
                return self._pipe.recv()
        self._process.join()
        status = self._process.exitcode
        self.stop()
        return _symptom_of_death(status, (self._folder / "stack").read_text(errors="replace"))


def _serve(pipe: Connection, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    if "fork" in multiprocessing.get_all_start_methods():
        # Under any other method, a library's locks outlive a crash, and Python warns of them.
        multiprocessing.set_start_method("fork", force=True)
    from firesteel.minify.trial_process import serve

    serve(pipe, folder)


def _symptom_of_death(status: int, stack: str) -> Symptom:
    """`stack` is faulthandler's. It marks the thread that crashed, and ends with the main one."""
    frames = _INNERMOST_FRAME.findall(stack)
    current = [function for marker, function in frames if marker != "T"]
    place = next(iter(current), frames[-1][1] if frames else "")
    if stack.startswith("Timeout"):
        return Symptom(HANG, f"stuck in {place}", place)
    names = {-member.value: member.name for member in signal.Signals}
    how = f"was killed by {names[status]}" if status in names else f"exited with status {status}"
    return Symptom(CRASH, f"the process {how}", place)
