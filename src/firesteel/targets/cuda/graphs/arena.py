"""The memory and the stream in which CUDA graphs are recorded.

No graph keeps anything in an arena between its replays, so all that replay on one stream share one.
"""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from firesteel.targets.cuda import driver

_MOST_ARENAS_ON_A_DEVICE = 4
# A thread whose innermost frame is in one of these is waiting, for work or for us.
_WAITING_IN = frozenset(
    """
    threading queue selectors socket subprocess multiprocessing.connection asyncio.windows_events
    concurrent.futures.thread torch.autograd.graph
    firesteel.targets.cuda.graphs.arena firesteel.targets.cuda.graphs.recording
    """.split()
)

# Like the allocator's own pools, these belong to the process.
_arenas: dict[tuple[int, int], "Arena"] = {}
_one_recording_at_a_time = threading.RLock()


class Arena:
    def __init__(self, device: int) -> None:
        self.device, self.lock = device, threading.Lock()
        self._stream = torch.cuda.ExternalStream(driver.new_stream(device), device)
        self._pool = torch.cuda.graph_pool_handle()
        # cuBLAS keeps a workspace in the pool for our stream, so the pool must outlive every graph.
        with self.recording() as self._anchor:
            torch.zeros(1, device=torch.device("cuda", device))

    @contextmanager
    def recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        with _one_recording_at_a_time, self.lock, _no_collection():
            # The generator's state on the GPU is written here, on the user's stream.
            users_stream = torch.cuda.current_stream(self.device)
            self._stream.wait_stream(users_stream)
            try:
                with torch.cuda.stream(self._stream):
                    with torch.inference_mode(False):  # or that state could not be written later
                        graph.capture_begin(self._pool, capture_error_mode="thread_local")
                    try:
                        yield graph
                    finally:
                        graph.capture_end()
            finally:
                users_stream.wait_stream(self._stream)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting another graph would spoil the one that is being recorded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def arena_for(device: int, stream: int) -> Arena | None:
    with _one_recording_at_a_time:
        if (device, stream) not in _arenas:
            if sum(each == device for each, _ in _arenas) >= _MOST_ARENAS_ON_A_DEVICE:
                return None
            _arenas[device, stream] = Arena(device)
        return _arenas[device, stream]


def allocator_has_pools() -> bool:
    is_caching = not os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
    return is_caching and torch.cuda.get_allocator_backend() == "native"


def other_threads_are_waiting() -> bool:
    """While a graph is recorded, no thread may synchronise the device or draw random numbers."""
    frames = sys._current_frames()  # noqa: SLF001
    del frames[threading.get_ident()]
    return not any(map(_may_use_torch, frames.values()))


def _may_use_torch(innermost: FrameType) -> bool:
    if innermost.f_globals.get("__name__") in _WAITING_IN:
        return False
    return any("torch" in frame.f_globals for frame, _line in traceback.walk_stack(innermost))
