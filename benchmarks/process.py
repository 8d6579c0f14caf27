"""A `Subject` in a process of its own, so that no compiler inherits another's state."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

EXIT_SECONDS = 20


class SubjectError(Exception):
    pass


class SubjectProcess:
    def __init__(
        self, workload: str, compiler: str, device: str, environment: Mapping[str, str]
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        arguments = far_end, environment, workload, compiler, device
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        far_end.close()

    def ask(self, method: str, patience: float | None = None) -> Any:
        """Call a method of the subject. The process is ended if `patience` runs out."""
        try:
            self._pipe.send(method)
            if not self._pipe.poll(patience):
                self._process.kill()
                raise SubjectError(f"not done in {patience:.0f} s")
            error, answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(EXIT_SECONDS)
            raise SubjectError(f"the process ended with status {self._process.exitcode}") from None
        if error:
            raise SubjectError(error)
        return answer

    def dismiss(self) -> None:
        self._pipe.close()

    def close(self) -> None:
        self.dismiss()
        self._process.join(EXIT_SECONDS)
        self._process.kill()


def until_quiet() -> None:
    """Waits until this process's idle threads have stopped spinning, or two seconds."""
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.02)
        if time.process_time() - start < 0.002:
            return


def _serve(
    pipe: Connection, environment: Mapping[str, str], workload: str, compiler: str, device: str
) -> None:
    os.environ.update(environment)
    subject = None
    while True:
        try:
            method = pipe.recv()
        except EOFError:
            return
        try:
            if subject is None:
                from benchmarks.subject import Subject  # torch reads the environment on import

                subject = Subject(workload, compiler, device)
            answer = getattr(subject, method)()
            until_quiet()  # or another compiler's turn would share the cores with them
            pipe.send((None, answer))
        except Exception as error:
            traceback.print_exc()
            pipe.send((f"{type(error).__name__}: {error}".strip()[:500], None))
