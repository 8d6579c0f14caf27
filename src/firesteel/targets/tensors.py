"""What a launcher calls to make and check tensors."""

import ctypes
import mmap
from collections.abc import Sequence

import torch

from firesteel.compat import private
from firesteel.ir.memory import same_strides
from firesteel.ir.origin import CompilerError
from firesteel.targets.target import Allocate

Sizes = Sequence[int]

HUGE_PAGE = 1 << 21
_madvise = None
if hasattr(mmap, "MADV_HUGEPAGE"):
    _signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    _madvise = _signature(("madvise", ctypes.CDLL(None)))


def allocate_large(sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
    """A large CPU tensor is often fresh memory, and faulting that in page by page takes several
    times as long as filling it. So ask for huge pages, as NumPy does."""
    tensor = private.empty_strided_cpu(sizes, strides, dtype)
    start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    length = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if _madvise and length > 0:
        _madvise(start, length, mmap.MADV_HUGEPAGE)  # type: ignore[attr-defined,unused-ignore]
    return tensor


def cuda_allocator(device: torch.device) -> Allocate:
    index, current, empty = device.index, private.current_cuda_device, private.empty_strided_cuda

    def allocate(sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        if current() == index:
            return empty(sizes, strides, dtype)
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    return allocate


def alias(tensor: torch.Tensor, sizes: Sizes, strides: Sizes, offset: int) -> torch.Tensor:
    """Like `reinterpret`, but autograd still notices when either is changed in place."""
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset).detach()


def conform(tensor: torch.Tensor, sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
    """The tensor as tracing described it. Fake tensors are sometimes wrong about strides."""
    if tensor.shape != sizes:
        problem = f"an op gave the shape {list(tensor.shape)}, but was traced as {list(sizes)}"
        raise CompilerError("launching", problem)
    return with_strides(tensor.to(dtype), strides)


def with_strides(tensor: torch.Tensor, strides: Sizes) -> torch.Tensor:
    """The tensor, or a copy of it, with these strides."""
    if has_strides(tensor, strides):
        return tensor
    # A stride of zero repeats one element, and only that one may be written.
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)


def has_strides(tensor: torch.Tensor, strides: Sizes) -> bool:
    return tensor.numel() == 0 or same_strides(tensor.shape, tensor.stride(), strides)


def span_bytes(tensor: torch.Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0
