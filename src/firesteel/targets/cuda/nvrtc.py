"""Finds NVRTC and builds CUDA C with it. Build workers import this, so it does not import torch."""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

BUILDER = "firesteel.targets.cuda.nvrtc:build"

_MAJORS = (13, 12)
# A fused multiply-add would make a value depend on what else its kernel computes.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")
# By the version that first has each. NVRTC's own cache would start the driver in every worker,
# which takes time and the GPU's memory, and would make a cold start look warm.
_LATER_OPTIONS = {(12, 4): "--minimal", (12, 9): "--no-cache"}
_OUT_OF_MEMORY = 1
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


class CudaUnavailable(ImportError):
    """A part of the installation is missing. The message gives the command that mends it."""


@dataclass(frozen=True)
class Chip:
    arch: int  # 86 for sm_86
    is_ptx: bool  # PTX runs on newer chips too, once the driver has translated it
    cuda_major: int | None  # torch's, which the driver is known to support

    @property
    def has_warp_groups(self) -> bool:
        """Hopper's `wgmma`, which no later chip has, and CUDA 11 does not know."""
        return self.arch == 90 and not self.is_ptx and self.cuda_major != 11

    @property
    def shared_bytes(self) -> int:
        """The most that one block of threads can have. PTX must suit the newer chips too."""
        if self.arch < 80:
            return 64 << 10
        return (99 if self.is_ptx else _SHARED_KIB.get(self.arch, 99)) << 10


def build(source: str, chip: Chip) -> bytes:
    nvrtc, program = library(chip.cuda_major), ctypes.c_void_p()
    arch = f"{'compute' if chip.is_ptx else 'sm'}_{chip.arch}{'a' * chip.has_warp_groups}"
    options = [*_OPTIONS, f"-arch={arch}"]
    options += [each for since, each in _LATER_OPTIONS.items() if version(chip.cuda_major) >= since]
    packed = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel", 0, None, None):
        raise MemoryError("NVRTC could not start a program")
    try:
        if status := nvrtc.nvrtcCompileProgram(program, len(options), packed):
            log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"NVRTC failed with status {status}: {log.strip()}")
        return _fetch(nvrtc, program, "PTX" if chip.is_ptx else "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, content)
    return content.raw


def version(cuda_major: int | None) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library(cuda_major).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def known_archs(cuda_major: int | None) -> list[int]:
    nvrtc, count = library(cuda_major), ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    archs = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(archs)
    return sorted(archs)


@functools.cache
def library(cuda_major: int | None) -> ctypes.CDLL:
    """With a torch that has no CUDA, nothing will run, and any version can build."""
    for major in [cuda_major] if cuda_major else _MAJORS:
        on_windows, on_linux = ("112", "11.2") if major == 11 else (f"{major}0", major)
        name = (
            f"nvrtc64_{on_windows}_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{on_linux}"
        )
        for path in [*(folder / name for folder in _folders(major)), Path(name)]:
            try:
                return _open(path)
            except OSError:
                continue
    package = f"nvidia-cuda-nvrtc-cu{cuda_major}" if cuda_major in (11, 12) else "nvidia-cuda-nvrtc"
    wanted = f"NVRTC {cuda_major}" if cuda_major else "NVRTC"
    raise CudaUnavailable(
        f"{wanted}, which builds GPU kernels, was not found. Run: pip install {package}"
    )


def _open(path: Path) -> ctypes.CDLL:
    nvrtc = ctypes.CDLL(str(path))
    # NVRTC asks for its other half by bare name, which finds only what is loaded or on the path.
    if path.is_absolute():
        for builtins in path.parent.glob("*nvrtc-builtins[.6][s4]*"):
            ctypes.CDLL(str(builtins))
    return nvrtc


def _folders(major: int) -> Iterator[Path]:
    """Torch's own copy comes first: inside it on Windows, and in NVIDIA's wheels on Linux."""
    yield from (folder / "lib" for folder in _package_folders("torch"))
    roots = [
        folder / wheel
        for folder in _package_folders("nvidia")
        for wheel in (f"cu{major}", "cuda_nvrtc")
    ]
    roots += [Path(sys.prefix), Path(sys.prefix, "Library")]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    for root in roots:
        yield from (root / part for part in ("lib", "lib64", "bin", "bin/x86_64", "bin/x64"))


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
