"""A pool of processes that build kernels, so that a compiler's crash costs one kernel.

`multiprocessing` does not suit: it forks a process full of threads or imports the user's
`__main__` again, and one worker's death breaks its whole pool.
"""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast
from weakref import WeakValueDictionary

from firesteel.runtime.worker_main import GREETING, Outcome, Request, receive, send

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from firesteel.runtime.worker_main import serve; serve(sys.argv[1])"
)
_POLL_SECONDS = 0.1  # on Windows, Ctrl-C does not interrupt a wait
_LONGEST_ERROR = 8000
# Being killed says something about the machine (out of memory, say), and nothing about the kernel.
_KILLED = {-1, -2, -9, -15}
# So does this, which NVRTC's parts call an error in the kernel, or print before they fail or abort.
_LACK_OF_MEMORY = re.compile("out of memory|memory allocation failure|bad_alloc", re.IGNORECASE)


class _Worker:
    def __init__(self, builder: str) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("this program has no Python interpreter to run it in")
        paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
        self._errors = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._greeted = False
        # A group of its own keeps Ctrl-C away from it: the parent decides what that means.
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, builder, *paths],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError:
            self._errors.close()
            raise
        self._requests = cast(IO[bytes], self.process.stdin)
        self._replies = cast(IO[bytes], self.process.stdout)

    def ask(self, message: bytes) -> Outcome:
        try:
            while not self._greeted:
                if not (line := self._replies.readline()):
                    raise EOFError
                self._greeted = line.endswith(GREETING)
            send(self._requests, message)
            outcome = pickle.loads(receive(self._replies))
        except (EOFError, OSError):
            outcome = self._post_mortem()
        if outcome.error and (lack := _LACK_OF_MEMORY.search(outcome.error + self.last_words())):
            return Outcome(error=f"{lack[0]}: {outcome.error}")
        return outcome

    def _post_mortem(self) -> Outcome:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=5)
        self.process.kill()
        status = self.process.wait()
        try:
            cause = signal.Signals(-status).name
        except ValueError:
            cause = f"exit status {status}"
        error = f"the build worker died ({cause})\n{self.last_words()}".strip()
        return Outcome(error=error, repeatable=self._greeted and status not in _KILLED)

    def last_words(self) -> str:
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _LONGEST_ERROR))
        return self._errors.read().decode(errors="replace")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        for file in (self._requests, self._replies, self._errors):
            file.close()


@dataclass(eq=False)
class _Task:
    builder: str
    message: bytes
    outcome: Outcome | None = None


@dataclass(eq=False)
class _Seat:
    """One place in the pool. A thread attends it, and replaces its worker when that dies."""

    worker: _Worker | None = None
    task: _Task | None = None
    deadline: float = 0.0
    dismissed: bool = False


class Pool:
    def __init__(self, size: int, idle_seconds: float = 30, hang_seconds: float = 180) -> None:
        self._size, self._idle_seconds, self._hang_seconds = size, idle_seconds, hang_seconds
        self._changed = threading.Condition()
        self._waiting: deque[_Task] = deque()
        self._seats: list[_Seat] = []
        self._ahead = WeakValueDictionary[str, _Task]()  # started, and not yet asked for
        if sys.platform != "win32":
            # Holding the lock means that no fork happens while a worker's pipes are being made.
            os.register_at_fork(
                before=lambda: self._changed.acquire(),
                after_in_parent=lambda: self._changed.release(),
                after_in_child=self._forget_the_parents_workers,
            )

    def warm_up(self, builder: str) -> None:
        with self._changed:
            self._hire(self._size, builder)

    def start(self, requests: Mapping[str, Request]) -> object:
        """Begin without waiting. While what this gives is kept, `run` can take the work over."""
        with self._changed:
            tasks = {n: self._ahead.get(n) or self._enqueue(each) for n, each in requests.items()}
            self._ahead.update(tasks)
        return tasks

    def run(self, requests: Mapping[str, Request]) -> list[Outcome]:
        tasks: list[_Task] = []
        with self._changed:
            try:
                for name, request in requests.items():
                    started = self._ahead.pop(name, None)
                    tasks.append(started or self._enqueue(request))
                for task in tasks:
                    while task.outcome is None:
                        self._hire_enough(task.builder)
                        self._end_hung_tasks()
                        self._changed.wait(_POLL_SECONDS)
            except BaseException:
                self._abandon(set(tasks))
                raise
        return [cast(Outcome, task.outcome) for task in tasks]

    def _enqueue(self, request: Request) -> _Task:
        self._waiting.append(task := _Task(request.builder, pickle.dumps(request)))
        self._hire_enough(task.builder)
        self._changed.notify_all()
        return task

    def _hire_enough(self, builder: str) -> None:
        busy = sum(seat.task is not None for seat in self._seats)
        self._hire(busy + len(self._waiting), builder)

    def _hire(self, wanted: int, builder: str) -> None:
        while len(self._seats) < min(wanted, self._size):
            seat = _Seat()
            name = "firesteel-builds"
            threading.Thread(None, self._attend, name, (seat, builder), daemon=True).start()
            self._seats.append(seat)

    def _dismiss(self, seat: _Seat) -> None:
        if not seat.dismissed:
            seat.dismissed = True
            if seat.worker:
                seat.worker.stop()
            self._changed.notify_all()
        if seat in self._seats:
            self._seats.remove(seat)

    def _end_hung_tasks(self) -> None:
        for seat in list(self._seats):
            if seat.task and time.monotonic() > seat.deadline:
                self._dismiss(seat)
                said = seat.worker.last_words() if seat.worker else ""
                error = f"the build did not finish in {self._hang_seconds:g} s\n{said}"
                seat.task.outcome = Outcome(error=error.strip())

    def _abandon(self, tasks: set[_Task]) -> None:
        """After Ctrl-C, only workers that are building for other threads stay."""
        self._waiting = deque(task for task in self._waiting if task not in tasks)
        for seat in list(self._seats):
            if seat.task is None or seat.task in tasks:
                self._dismiss(seat)

    def _attend(self, seat: _Seat, builder: str) -> None:
        try:
            with contextlib.suppress(OSError):  # the first task will try again, and report it
                self._living_worker(seat, builder)
            while task := self._next_task(seat):
                outcome = self._perform(seat, task)
                with self._changed:
                    task.outcome, seat.task = task.outcome or outcome, None
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._dismiss(seat)
                if seat.task and not seat.task.outcome:
                    seat.task.outcome = Outcome(error=f"the build failed: {sys.exc_info()[1]!r}")
                if seat.worker:
                    seat.worker.close()

    def _next_task(self, seat: _Seat) -> _Task | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or seat.dismissed, self._idle_seconds)
            if seat.dismissed or not self._waiting:
                self._dismiss(seat)
                return None
            seat.task = self._waiting.popleft()
            seat.deadline = time.monotonic() + self._hang_seconds
            return seat.task

    def _perform(self, seat: _Seat, task: _Task) -> Outcome:
        try:
            worker = self._living_worker(seat, task.builder)
            outcome = worker.ask(task.message)
            if outcome.error and worker.process.returncode is not None:
                # Only a second death, in a fresh worker, shows that this kernel is the cause.
                return self._living_worker(seat, task.builder).ask(task.message)
            return outcome
        except OSError as error:
            return Outcome(error=f"a build worker could not start: {error}")

    def _living_worker(self, seat: _Seat, builder: str) -> _Worker:
        with self._changed:
            if seat.dismissed:
                raise InterruptedError("the build was called off")
            if seat.worker and seat.worker.process.poll() is not None:
                seat.worker.close()
                seat.worker = None
            seat.worker = seat.worker or _Worker(builder)
            return seat.worker

    def _forget_the_parents_workers(self) -> None:
        """An inherited pipe would keep a worker alive after its parent has died."""
        for seat in self._seats:
            if seat.worker:
                seat.worker.close()
                seat.worker.process.returncode = 0  # it is not this process's child to wait for
        self._changed, self._waiting, self._seats = threading.Condition(), deque(), []
        self._ahead.clear()
