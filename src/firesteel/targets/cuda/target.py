"""Emits, loads and launches kernels for an NVIDIA GPU."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from firesteel.compat.releases import Feature
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.origin import Origin
from firesteel.ir.program import Kernel
from firesteel.schedule import heuristics
from firesteel.settings import Settings
from firesteel.targets.commands import Recorder
from firesteel.targets.cuda import driver, nvrtc
from firesteel.targets.cuda.emitter import Variant, Variants, emit_kernel
from firesteel.targets.cuda.geometry import WARP
from firesteel.targets.cuda.graphs.recorder import OLDEST_DRIVER, CudaRecorder
from firesteel.targets.cuda.launch import Launches
from firesteel.targets.cuda.nvrtc import BUILDER, Chip
from firesteel.targets.target import Allocate, Build, Code, LoadedKernel, Target, argument_format
from firesteel.targets.tensors import cuda_allocator

# The oldest chip with tensor cores for each type.
_TENSOR_CORES = {DType.float16: 70, DType.int8: 75, DType.bfloat16: 80, DType.float8_e4m3fn: 89}


def cuda_major() -> int | None:
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def toolchain() -> str:
    return "NVRTC {}.{}".format(*nvrtc.version(cuda_major()))


def parse_arch(text: str) -> int:
    """Takes 86, 8.6, sm_86 or compute_86."""
    known = nvrtc.known_archs(cuda_major())
    match = re.fullmatch(r"(?:sm_?|compute_)?(\d+)\.?(\d)", text.strip())
    if not match or int("".join(match.groups())) not in known:
        choices = ", ".join(map(str, known))
        raise ValueError(f"{text!r} is not a chip that {toolchain()} knows. It knows {choices}.")
    return int("".join(match.groups()))


@functools.cache
def chip_for(actual: int, asked: str | None) -> Chip:
    """`actual` is the card's own architecture, and `asked` is FIRESTEEL_CUDA_ARCH."""
    known = nvrtc.known_archs(cuda_major())
    if asked is not None:
        arch = parse_arch(asked)
        if arch > actual:
            raise ValueError(f"FIRESTEEL_CUDA_ARCH={asked} is newer than this GPU, an sm_{actual}.")
    elif actual < known[0]:
        raise ValueError(f"{toolchain()} cannot build for sm_{actual}. Use torch for CUDA 12.")
    else:
        arch = max(each for each in known if each <= actual)
    return Chip(arch, is_ptx=arch != actual, cuda_major=cuda_major())


@dataclass(frozen=True)
class CudaTarget(Target):
    device: torch.device
    chip: Chip
    build: Build
    builder, source_suffix, comment = BUILDER, "cu", "//"

    @staticmethod
    def describe(name: str) -> Device:
        card = torch.cuda.get_device_properties(name)
        threads = card.multi_processor_count * card.max_threads_per_multi_processor
        arch = _arch_of(name)
        if asked := Settings().cuda_arch:
            with suppress(ValueError):  # `chip_for` names the mistake.
                arch = parse_arch(asked)
        units = frozenset(dtype for dtype, oldest in _TENSOR_CORES.items() if arch >= oldest)
        return Device(name, "cuda", WARP, threads, units, heuristics.CUDA)

    @staticmethod
    def identity() -> object:
        if not torch.cuda.is_initialized():
            return None
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        cards = {
            (torch.cuda.get_device_name(name), replace(CudaTarget.describe(name), name=""))
            for name in names
        }
        current = torch.cuda.current_device()
        return cards, current, _arch_of(names[current]), toolchain()

    @staticmethod
    def on(device: Device, settings: Settings, build: Build) -> Target:
        chip = chip_for(_arch_of(device.name), settings.cuda_arch)
        return CudaTarget(torch.device(device.name), chip, build)

    def emit(self, kernel: Kernel, name: str, is_batch: bool = False) -> Code:
        variants, kinds = emit_kernel(kernel, name, self.chip, is_batch), argument_format(kernel)
        return Code(name, variants.quick.source, BUILDER, self.chip, toolchain(), kinds, variants)

    def load(self, code: Code, binaries: Sequence[bytes], origin: Origin | None) -> LoadedKernel:
        variants: Variants = code.details

        def function_of(variant: Variant) -> driver.Function:
            is_built = variant is variants.quick
            binary = binaries[0] if is_built else self.build(replace(code, source=variant.source))
            return driver.load(
                binary, code.name, variant.threads, variant.shared_bytes, self.device.index
            )

        return Launches(variants, code.argument_format, function_of).function()

    def allocator(self) -> Allocate:
        return cuda_allocator(self.device)

    def recorder(self) -> Recorder | None:
        is_able = Feature.CUDA_GRAPHS.is_on and driver.version() >= OLDEST_DRIVER
        return CudaRecorder(self.device, self.chip, self._build_and_load) if is_able else None

    def _build_and_load(self, kernel: Kernel, name: str, is_batch: bool) -> LoadedKernel:
        code = self.emit(kernel, name, is_batch)
        return self.load(code, [self.build(code)], None)


def _arch_of(name: str) -> int:
    major, minor = torch.cuda.get_device_capability(name)
    return 10 * major + minor
