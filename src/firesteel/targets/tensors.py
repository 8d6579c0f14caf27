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
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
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


class FreedStorage(RuntimeError):
    """The program's own error. Eager mode would read outside the tensor's memory."""

    @staticmethod
    def of(shape: Sequence[object], size: int) -> "FreedStorage":
        return FreedStorage(
            f"compiled code needs a tensor of shape {list(shape)} whose storage was resized "
            f"to {size} bytes. A backward pass may need any input of its forward pass: restore "
            "the storage before it, or pass a clone."
        )


def conform(
    tensor: torch.Tensor, sizes: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The tensor as tracing described it, copied if need be. Fake tensors are sometimes wrong
    about strides, and a gradient, a hook or a custom op can give any kind of tensor."""
    if tensor.shape != sizes:
        problem = f"a tensor has the shape {list(tensor.shape)}, but was traced as {list(sizes)}"
        raise CompilerError("launching", problem)
    is_alike = tensor.dtype is dtype and tensor.device == device and is_addressable(tensor)
    if is_alike and has_strides(tensor, strides):
        return tensor
    require_storage(tensor)
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return _copy(dense, strides, dtype, device)


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether its values are just what its memory holds."""
    return has_memory(tensor) and not tensor.is_neg()


def has_memory(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is _NO_DISPATCH and tensor.layout is torch.strided
    return is_ordinary and not private.is_zero_tensor(tensor)


def is_freed(tensor: torch.Tensor) -> bool:
    """Offloading and sharding free a tensor's storage by resizing it, and leave its sizes."""
    if not has_memory(tensor) or tensor.is_nested or not tensor.numel():
        return False
    start = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.untyped_storage().nbytes() < start + span_bytes(tensor)


def require_storage(tensor: torch.Tensor) -> None:
    if is_freed(tensor):
        raise FreedStorage.of(tensor.shape, tensor.untyped_storage().nbytes())


def with_strides(tensor: torch.Tensor, strides: Sizes) -> torch.Tensor:
    """The tensor, or a copy of it, with these strides."""
    if has_strides(tensor, strides):
        return tensor
    return _copy(tensor, strides, tensor.dtype, tensor.device)


def _copy(
    tensor: torch.Tensor, strides: Sizes, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    # A stride of zero repeats one element, and only that one may be written.
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    copy = torch.empty_strided(distinct.shape, strides, dtype=dtype, device=device)
    return copy.copy_(distinct).expand(tensor.shape)


def has_strides(tensor: torch.Tensor, strides: Sizes) -> bool:
    own = tensor.stride()
    return own == strides or tensor.numel() == 0 or same_strides(tensor.shape, own, strides)


def span_bytes(tensor: torch.Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0
