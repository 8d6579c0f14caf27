"""Other processors: their vector code runs on this one, and their objects are built here."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from firesteel.cache.store import Cache
from firesteel.ir.program import Kernel
from firesteel.runtime.builds import build_all
from firesteel.runtime.plan import jobs_of
from firesteel.settings import cache_folder
from firesteel.targets.cpu.build import Chip, host_chip
from firesteel.targets.cpu.target import CpuTarget
from firesteel.targets.target import Code

_AVX2 = frozenset(["avx2", "fma", "f16c", "bmi2"])
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_NEON = frozenset(["neon"])

_HOST = host_chip().features

# The features that the emitter is told of, and those that LLVM may then use on this machine.
VECTORS = {
    "host": (_HOST, _HOST),
    # With "avx512f", the emitter asks for an instruction by name.
    "avx512": (_AVX512 - ({"avx512f"} - _HOST), _HOST),
    "avx2": (_AVX2, _HOST & (_AVX2 | _NEON)),
    "neon": (_NEON, _HOST & (_AVX2 | _NEON)),
    "sse2": (frozenset(), _HOST & _NEON),
}

PLATFORMS = {
    "Windows x86-64": Chip("x86_64-pc-windows-msvc", "haswell", _AVX2),
    "macOS arm64": Chip("arm64-apple-darwin23.0.0", "apple-m1", _NEON),
    "Linux aarch64": Chip("aarch64-unknown-linux-gnu", "generic", _NEON),
    "Linux AVX-512": Chip("x86_64-unknown-linux-gnu", "skylake-avx512", _AVX512),
}

# Such as `__truncsfhf2`, `__divti3` or `__gnu_h2f_ieee`: a user's machine need not have them.
_RUNTIME_HELPER = re.compile(rb"\b_?(__[a-z]+[sdhbtx][fi]\d?|__gnu_\w+|__aarch64_\w+)\0")

_emit = CpuTarget.emit


@contextmanager
def forced(vectors: str) -> Iterator[list[Kernel]]:
    """Emit for another chip's vectors. Gives the list of the kernels that are emitted."""
    kernels: list[Kernel] = []

    def emit(target: CpuTarget, kernel: Kernel, name: str, is_batch: bool) -> Code:
        kernels.append(kernel)
        told, usable = (replace(target.chip, features=each) for each in VECTORS[vectors])
        return replace(_emit(replace(target, chip=told), kernel, name), chip=usable)

    with mock.patch.object(CpuTarget, "emit", emit):
        yield kernels


def cross_build(kernels: Sequence[Kernel]) -> str | None:
    """Build for every platform. Says what is wrong, if anything is."""
    for platform, chip in PLATFORMS.items():
        codes = [
            _emit(CpuTarget(chip, CpuTarget.describe("cpu")), kernel, "kernel")
            for kernel in kernels
        ]
        jobs = [job for code in codes for job in jobs_of(code)]
        for built in build_all(jobs, Cache(cache_folder())):
            if built.code is None:
                return f"{platform}: {built.error}"
            if helper := _RUNTIME_HELPER.search(built.code):
                return f"{platform}: the object needs {helper[1].decode()}"
    return None
