"""Describes the CPU, and emits and loads its kernels."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from firesteel.compat import private
from firesteel.diagnose import kernel_map
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.kinds.structured import Structured
from firesteel.ir.memory import Buffer
from firesteel.ir.origin import Origin
from firesteel.ir.program import Kernel
from firesteel.schedule import heuristics
from firesteel.settings import Settings
from firesteel.targets.cpu import launch
from firesteel.targets.cpu.build import BUILDER, Chip, host_chip, toolchain
from firesteel.targets.cpu.emitter import emit_kernel
from firesteel.targets.target import (
    Allocate,
    Build,
    ChainedCall,
    Code,
    LoadedKernel,
    Target,
    argument_format,
)

_LARGE_RESULT = 128 << 10  # bytes, from which glibc maps a block by itself at first
_LARGEST_HEAP_BLOCK = 31 << 20  # Glibc learns nothing from one of 32 MiB.
# A hypervisor may name no cache, and a large one is shared by several cores.
_SMALLEST_CACHE, _LARGEST_CACHE = 256 << 10, 2 << 20


@dataclass(frozen=True)
class CpuTarget(Target):
    chip: Chip
    device: Device
    builder, source_suffix, comment = BUILDER, "ll", ";"

    @staticmethod
    def describe(name: str) -> Device:
        lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
        units = frozenset([DType.bfloat16] if private.cpu_has_bfloat16_products() else [])
        cache = min(max(private.cpu_cache_bytes(), _SMALLEST_CACHE), _LARGEST_CACHE)
        return Device(name, "cpu", lanes, torch.get_num_threads(), units, heuristics.CPU, cache)

    @staticmethod
    def identity() -> object:
        return CpuTarget.describe("cpu"), host_chip(), toolchain()

    @staticmethod
    def on(device: Device, settings: Settings, build: Build) -> Target:
        return CpuTarget(host_chip(), device)

    def allocator(self) -> Allocate:
        return private.empty_strided_cpu

    def emit(self, kernel: Kernel, name: str, is_batch: bool = False) -> Code:
        module, failures = emit_kernel(kernel, name, self.chip.features, self.device)
        helpers, layout = tuple(module.shared.values()), argument_format(kernel)
        is_large = any(each.typical_bytes >= _LARGE_RESULT for each in kernel.writes)
        details = failures, tuple(module.shared), is_large or isinstance(kernel, Structured)
        return Code(name, str(module), BUILDER, self.chip, toolchain(), layout, details, helpers)

    def load(self, code: Code, binaries: Sequence[bytes], origin: Origin | None) -> LoadedKernel:
        failures, names, takes_much_memory = code.details
        helpers = dict(zip(names, binaries[1:], strict=True))
        loaded = launch.load(code.name, binaries[0], helpers, code.argument_format, failures)
        file, line = (origin.file, origin.line) if origin else (None, None)
        kernel_map.announce(code.name, loaded.linked.address, loaded.linked.size, file, line)
        if takes_much_memory:
            _keep_freed_pages()
        return loaded

    def can_chain(self, kernel: LoadedKernel) -> bool:
        return isinstance(kernel, launch.Loaded)

    def chain(self, calls: Sequence[ChainedCall], tensors: Mapping[int, Buffer]) -> LoadedKernel:
        return launch.chain(calls, tensors)


@functools.cache
def _keep_freed_pages() -> None:
    """Glibc gives free memory back to the system once it is twice the largest block freed so far.
    Results of some megabytes may then need new pages at each call, which takes ten times as long as
    a kernel does. One untouched block raises that limit, as any large tensor would."""
    libc = launch.libc()
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_LARGEST_HEAP_BLOCK))))
