"""Finds ATen's threads. A pool of our own would fight them for the cores."""

import ctypes
import functools
import os
import sys
from enum import Enum
from pathlib import Path
from typing import Any

import torch

_SOFT_PAUSE = 1  # OpenMP's `omp_pause_soft`, which keeps the number of threads
# `at::get_num_threads`. OpenMP's own count is not torch's in a thread that has yet to run an op.
_COUNT = "?get_num_threads@at@@YAHXZ" if sys.platform == "win32" else "_ZN2at15get_num_threadsEv"


class Pool(Enum):
    """Each by the function that wakes its threads."""

    TORCH = "torch_parallel_for"  # from torch 2.10 on
    GNU_OPENMP = "GOMP_parallel"  # which LLVM's and Intel's have too, but not on Windows
    INTEL_OPENMP = "__kmpc_fork_call"
    NONE = ""

    def __str__(self) -> str:
        return self.name.lower()


@functools.cache
def libtorch() -> ctypes.CDLL:
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    return _loaded(names.get(sys.platform, "libtorch_cpu.so"))


@functools.cache
def host_pool() -> Pool:
    if hasattr(libtorch(), Pool.TORCH.value):
        return Pool.TORCH
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return Pool.NONE
    pool = Pool.INTEL_OPENMP if sys.platform == "win32" else Pool.GNU_OPENMP
    return pool if hasattr(_openmp(), pool.value) else Pool.NONE


def functions_of(pool: Pool) -> dict[str, Any]:
    """What the runner calls to count and to wake the threads."""
    if pool is Pool.TORCH:
        return {name: getattr(libtorch(), name) for name in (pool.value, "torch_get_num_threads")}
    if pool is Pool.NONE:
        return {}
    found = {name: getattr(_openmp(), name) for name in (pool.value, "omp_get_thread_num")}
    return {**found, "at_get_num_threads": getattr(libtorch(), _COUNT)}


def end_threads_at_a_fork() -> None:
    """A child waits for ever for the threads that GNU OpenMP had in its parent, and a fused kernel
    starts them where eager's small ops do not. Once ended, they start anew in either process."""

    def end_threads() -> None:
        if torch.get_num_threads() > 1:  # A loader's worker has one, and may have its parent's.
            libtorch().omp_pause_resource_all(_SOFT_PAUSE)

    if sys.platform == "linux" and hasattr(libtorch(), "omp_pause_resource_all"):
        os.register_at_fork(before=end_threads)
    elif sys.platform == "linux":  # Torch 2.6 brings one that cannot end them.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _openmp() -> ctypes.CDLL | None:
    """Only Windows does not look for a name in a library's dependencies too."""
    try:
        return _loaded("libiomp5md.dll") if sys.platform == "win32" else libtorch()
    except OSError:
        return None


def _loaded(name: str) -> ctypes.CDLL:
    beside_torch = Path(torch.__file__).parent / "lib" / name
    # Torch has loaded it already, so its bare name finds it where a distribution has moved it.
    return ctypes.CDLL(str(beside_torch) if beside_torch.exists() else name)
