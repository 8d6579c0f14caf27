"""Kernels that use each part of the target, to show that NVRTC can build for a chip."""

from collections.abc import Iterator

from firesteel.ir.dtypes import DType
from firesteel.ir.index import axis
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import apply, cast, load, reduce
from firesteel.targets.cuda.emitter import emit_kernel
from firesteel.targets.cuda.nvrtc import Chip, build
from firesteel.targets.cuda.target import cuda_major, parse_arch

_ROWS, _LENGTH = 64, 2048


def build_for(arch: str) -> int:
    """Needs no GPU. Returns the number of kernels built."""
    chip = Chip(parse_arch(arch), is_ptx=False, cuda_major=cuda_major())
    sources = [emit_kernel(kernel, "selftest", chip).quick.source for kernel in _softmaxes()]
    return len([build(source, chip) for source in sources])


def _softmaxes() -> Iterator[Kernel]:
    row, column = axis(0, _ROWS), axis(1, _LENGTH)
    index = row.index * _LENGTH + column.index
    for dtype in (each for each in DType if each.is_narrow):
        given, result = (
            Buffer(name, name, dtype, "cuda:0", (_ROWS, _LENGTH), (_LENGTH, 1)) for name in "xy"
        )
        x = cast(load(given, index), DType.float32)
        weight = apply("exp", x - reduce("max", x))
        share = cast(weight / reduce("sum", weight), dtype)
        yield Kernel((row,), (column,), (Store(result, index, share),), ())
