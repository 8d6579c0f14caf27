"""Emits, loads and launches CPU kernels."""

import builtins
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from firesteel.compat import private
from firesteel.diagnose import kernel_map
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.origin import Origin
from firesteel.ir.program import Kernel
from firesteel.ir.scalar import CheckError
from firesteel.schedule import heuristics
from firesteel.settings import Settings
from firesteel.targets.cpu.build import BUILDER, Chip, host_chip, toolchain
from firesteel.targets.cpu.emitter import emit_kernel
from firesteel.targets.cpu.link import link
from firesteel.targets.target import Allocate, Build, Code, Launch, Target, argument_format

# ctypes lets go of the GIL for the length of the call.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_LARGE_RESULT = 128 << 10  # bytes, from which glibc maps a block by itself at first
_LARGEST_HEAP_BLOCK = 31 << 20  # Glibc learns nothing from one of 32 MiB.
_SOFT_PAUSE = 1  # OpenMP's `omp_pause_soft`, which keeps the number of threads


@dataclass(frozen=True)
class CpuTarget(Target):
    chip: Chip
    threads: int
    builder, source_suffix, comment = BUILDER, "ll", ";"

    @staticmethod
    def describe(name: str) -> Device:
        lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
        units = frozenset([DType.bfloat16] if private.cpu_has_bfloat16_products() else [])
        return Device(name, "cpu", lanes, torch.get_num_threads(), units, heuristics.CPU)

    @staticmethod
    def identity() -> object:
        return CpuTarget.describe("cpu"), host_chip(), toolchain()

    @staticmethod
    def on(device: Device, settings: Settings, build: Build) -> Target:
        return CpuTarget(host_chip(), device.threads)

    def allocator(self) -> Allocate:
        return private.empty_strided_cpu

    def emit(self, kernel: Kernel, name: str, is_batch: bool = False) -> Code:
        module, failures = emit_kernel(kernel, name, self.chip.features, self.threads)
        helpers, layout = tuple(module.shared.values()), argument_format(kernel)
        details = failures, any(each.typical_bytes >= _LARGE_RESULT for each in kernel.writes)
        return Code(name, str(module), BUILDER, self.chip, toolchain(), layout, details, helpers)

    def load(self, code: Code, binaries: Sequence[bytes], origin: Origin | None) -> Launch:
        linked = link(binaries[0], code.name, _imports(), binaries[1:])
        file, line = (origin.file, origin.line) if origin else (None, None)
        kernel_map.announce(code.name, linked.address, linked.size, file, line)
        entry, (failures, has_large_result) = _Entry(linked.address), code.details
        if has_large_result:
            _keep_freed_pages()
        pack = struct.Struct(code.argument_format).pack
        entry.keeps_loaded = linked  # type: ignore[attr-defined]

        def launch(*arguments: float) -> None:
            if status := entry(pack(*arguments)):
                raise _error(status, failures)

        return launch


def _error(status: int, failures: Sequence[CheckError]) -> Exception:
    """The low byte says which check failed, and the rest is the value that failed it."""
    failure = failures[(status & 0xFF) - 1]
    return getattr(builtins, failure.exception)(failure.message.format(value=status >> 8))


@functools.cache
def _imports() -> dict[str, int]:
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    name = names.get(sys.platform, "libtorch_cpu.so")
    beside_torch = Path(torch.__file__).parent / "lib" / name
    # Torch has loaded it already, so its bare name finds it where a distribution has moved it.
    libtorch = ctypes.CDLL(str(beside_torch) if beside_torch.exists() else name)
    _end_threads_at_a_fork(libtorch)
    libc = _libc()
    functions = (libtorch.torch_parallel_for, libc.malloc, libc.free)
    return {each.__name__: ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions}


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


@functools.cache
def _keep_freed_pages() -> None:
    """Glibc gives free memory back to the system once it is twice the largest block freed so far.
    Results of some megabytes may then need new pages at each call, which takes ten times as long as
    a kernel does. One untouched block raises that limit, as any large tensor would."""
    libc = _libc()
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_LARGEST_HEAP_BLOCK))))


def _end_threads_at_a_fork(libtorch: ctypes.CDLL) -> None:
    """A child waits for ever for the threads that GNU OpenMP had in its parent, and a fused kernel
    starts them where eager's small ops do not. Once ended, they start anew in either process."""

    def end_threads() -> None:
        if torch.get_num_threads() > 1:  # A loader's worker has one, and may have its parent's.
            libtorch.omp_pause_resource_all(_SOFT_PAUSE)

    if sys.platform == "linux" and hasattr(libtorch, "omp_pause_resource_all"):
        os.register_at_fork(before=end_threads)
