"""Decides, call by call, between running a program's launcher and replaying a CUDA graph of it.

A case is all that a recording bakes in, except the addresses of inputs that are only read. Its
first call warms the libraries up, its second is timed, and its third is recorded if that pays.
"""

import ctypes
import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firesteel.compat import private
from firesteel.targets.cuda.graphs import arena
from firesteel.targets.cuda.graphs.profile import Profile
from firesteel.targets.cuda.graphs.recording import NUMBERS, Recording
from firesteel.targets.target import Launch, Run
from firesteel.targets.tensors import is_addressable, is_freed, span_bytes

_FEWEST_LAUNCHES = 6  # a replay, with its copies, costs the host about this many
_MOST_SCRATCH_BYTES = 512 << 20
_FREE_COPY_BYTES = 16 << 20
_COPIED_SHARE_OF_MEMORY = 0.05
_LARGEST_HOST_BYTES = 1 << 14
_MOST_CASES = 128
_MOST_RECORDINGS = 32
# Other work on the GPU can spoil a trial, so the next comes soon, and then ever more rarely.
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 256
# The GPU is waiting for the host if it finishes this soon after the last launch.
_LAG_SHARE, _LAG_SECONDS = 0.1, 50e-6

_log = logging.getLogger(__name__)


def with_graphs(run: Run, profile: Profile, mode: str, copier: Callable[[], Launch]) -> Run:
    if mode == "max-autotune-no-cudagraphs" or not arena.allocator_has_pools():
        return run
    is_asked = mode == "reduce-overhead"
    is_small = profile.scratch_bytes <= _MOST_SCRATCH_BYTES
    if profile.launches > 1 and (is_asked or (profile.launches >= _FEWEST_LAUNCHES and is_small)):
        return Replayer(run, profile, is_asked, copier)
    return run


@dataclass(frozen=True)
class _Trial:
    thread: int  # libraries have a handle for each thread, and cannot make one while recording
    start: torch.cuda.Event
    end: torch.cuda.Event
    host_seconds: float
    output_bytes: int


@dataclass
class _Case:
    addresses: dict[int, int]
    moving: set[int] = field(default_factory=set)
    calls_to_skip: int = 0
    pause: int = _FIRST_PAUSE
    trial: _Trial | None = None
    recording: Recording | None = None


class Replayer:
    def __init__(
        self, run: Run, profile: Profile, is_asked: bool, copier: Callable[[], Launch]
    ) -> None:
        self._run, self._profile, self._is_asked, self._copier = run, profile, is_asked, copier
        self._device = torch.device(profile.device).index
        self._cases: dict[Hashable, _Case] = {}
        self._recordings_left = _MOST_RECORDINGS
        self._deciding = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        key = self._key(inputs)
        case = self._cases.get(key)
        recording = case and case.recording
        if recording and recording.fits(inputs):
            return recording.replay(inputs)
        if key is None or not self._recordings_left or not self._deciding.acquire(blocking=False):
            return self._run(inputs)
        try:
            return self._advance(key, case, inputs)
        finally:
            self._deciding.release()

    def _key(self, inputs: list[Any]) -> Hashable:
        """None for a call that must not be replayed."""
        profile, stream = self._profile, private.current_cuda_stream(self._device)
        is_watched = private.count_dispatch_modes() > 0
        # All graphs read the generator's state from one place, so two streams would race for it.
        if is_watched or (profile.is_random and stream) or torch.cuda.is_current_stream_capturing():
            return None
        values = [_value(inputs[position]) for position in profile.on_host]
        if None in values or not all(
            map(is_addressable, map(inputs.__getitem__, profile.unguarded))
        ):
            return None
        return (
            stream,
            *values,
            *[inputs[position].data_ptr() for position in profile.written],
            *[(inputs[n].shape, inputs[n].stride(), inputs[n].dtype) for n in profile.reshaped],
            *private.cuda_library_settings(),
        )

    def _advance(self, key: Any, case: _Case | None, inputs: list[Any]) -> Sequence[Any]:
        if case and case.calls_to_skip:
            case.calls_to_skip -= 1
            return self._run(inputs)
        on_gpu = [inputs[position] for position in self._profile.on_gpu]
        if any(tensor.get_device() != self._device or is_freed(tensor) for tensor in on_gpu):
            return self._run(inputs)
        addresses = {position: inputs[position].data_ptr() for position in self._profile.on_gpu}
        if case is None:
            if len(self._cases) >= _MOST_CASES:
                self._cases = {k: each for k, each in self._cases.items() if each.recording}
            self._cases[key] = _Case(addresses)
            return self._run(inputs)
        case.moving.update(n for n in addresses if addresses[n] != case.addresses[n])
        case.addresses, case.recording = addresses, None
        trial = case.trial
        if trial is None or trial.thread != threading.get_ident():
            return self._run_trial(case, inputs)
        if self._is_asked or trial.end.query():
            if not self._pays(case, trial, inputs):
                # Weights that were swapped once may stay where they are from now on.
                case.calls_to_skip, case.trial, case.moving = case.pause, None, set()
                case.pause = min(4 * case.pause, _LONGEST_PAUSE)
            elif arena.other_threads_are_waiting():
                case.recording = self._record(key[0], case, inputs)
        return case.recording.replay(inputs) if case.recording else self._run(inputs)

    def _run_trial(self, case: _Case, inputs: list[Any]) -> Sequence[Any]:
        stream = torch.cuda.current_stream(self._device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        began = time.perf_counter()
        outputs = self._run(inputs)
        seconds = time.perf_counter() - began
        end.record(stream)
        fresh = [each for n, each in enumerate(outputs) if n not in self._profile.aliases]
        size = sum(span_bytes(each) for each in fresh if torch.is_tensor(each))
        case.trial = _Trial(threading.get_ident(), start, end, seconds, size)
        return outputs

    def _pays(self, case: _Case, trial: _Trial, inputs: list[Any]) -> bool:
        if self._is_asked:
            return True
        gpu_seconds = trial.start.elapsed_time(trial.end) / 1000
        if gpu_seconds > trial.host_seconds * (1 + _LAG_SHARE) + _LAG_SECONDS:
            return False
        copied = trial.output_bytes + sum(span_bytes(inputs[n]) for n in case.moving)
        in_use = torch.cuda.memory_allocated(self._device)
        return copied <= max(_FREE_COPY_BYTES, _COPIED_SHARE_OF_MEMORY * in_use)

    def _record(self, stream: int, case: _Case, inputs: list[Any]) -> Recording | None:
        self._recordings_left -= 1
        try:
            if memory := arena.arena_for(self._device, stream):
                moving = sorted(case.moving)
                return Recording(self._run, inputs, moving, self._profile, memory, self._copier())
        except Exception:  # The launcher does the same work, and raises what is the user's.
            _log.debug("did not record a CUDA graph", exc_info=True)
            self._recordings_left = 0
        case.calls_to_skip = _LONGEST_PAUSE
        return None


def _value(item: Any) -> Hashable:
    """What tells one host input from another, or None if it is too much to compare."""
    if isinstance(item, NUMBERS):
        return repr(item)  # 0.0 equals -0.0, and 1 equals True
    if type(item) not in (torch.Tensor, torch.nn.Parameter) or item.layout is not torch.strided:
        return None
    if not item.is_cpu or item.is_complex() or span_bytes(item) > _LARGEST_HOST_BYTES:
        return None
    if not is_addressable(item) or is_freed(item):
        return None
    return ctypes.string_at(item.data_ptr(), span_bytes(item)) if item.numel() else b""
