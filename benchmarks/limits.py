"""What this CPU can do at most, on torch's number of threads: multiply-adds, and reads."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from benchmarks.process import until_quiet
from firesteel.targets.cpu.build import build, host_chip
from firesteel.targets.cpu.builder import Module
from firesteel.targets.cpu.link import link
from firesteel.targets.cpu.memory import prefetch
from firesteel.targets.cpu.plan import native_lanes
from firesteel.targets.tensors import allocate_large

CHAINS = 12  # independent sums, enough to hide the latency of each
STEPS = 1 << 25
READ_BYTES = 1 << 30  # far more than a cache holds
LANES = native_lanes(host_chip().features)


@cache
def _loop(streams: int) -> Callable[[int, int], None]:
    """A function of an address and a count of steps. With no streams, it only multiplies."""
    module = Module(host_chip().features)
    function = module.define("limit", "void", ["ptr", "i64"], exported=True)
    start, count = function.parameters
    first = [function.offset(start, "float", n * LANES) for n in range(streams or CHAINS)]
    sums = [function.variable(function.load(each, "float", LANES)) for each in first]
    factor = sums[0].get()
    with function.loop(0, count) as step:
        for number, total in enumerate(sums):
            if streams:
                place = function.offset(start, "float", (count * number + step) * LANES)
                prefetch(function.offset(place, "i8", 2048), level=2)
                total.set(total.get() + function.load(place, "float", LANES))
            else:
                total.set(function.intrinsic("fmuladd", total.get(), factor, factor))
    for place, total in zip(first, sums, strict=True):
        function.store(place, total.get())
    function.do("ret void")
    linked = link(build(str(module), host_chip()), "limit", {})
    entry = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_int64)(linked.address)
    entry.keeps_loaded = linked
    return entry


def _seconds(streams: int, parts: torch.Tensor, steps: int) -> float:
    loop = _loop(streams)
    until_quiet()
    with ThreadPoolExecutor(len(parts)) as threads:
        start = time.perf_counter()
        list(threads.map(lambda part: loop(part.data_ptr(), steps), parts))
        return time.perf_counter() - start


def peak_flops() -> float:
    """In float32, with two for each multiply-add."""
    parts = torch.zeros(torch.get_num_threads(), CHAINS * LANES)
    return 2 * parts.numel() * STEPS / _seconds(0, parts, STEPS)


def read_bandwidth() -> float:
    """Bytes a second, from huge pages, with as many streams for each thread as do best."""
    threads = torch.get_num_threads()
    length = READ_BYTES // 4 // threads // 1024 * 1024 - 8 * LANES  # Streams share no cache set.
    parts = allocate_large((threads, length), (length, 1), torch.float32).zero_()
    return parts.nbytes / min(_seconds(n, parts, length // LANES // n) for n in (1, 2, 4))
