"""Tensors that lie against a guard page, so that a kernel which strays ends the process."""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from firesteel.compat import private
from firesteel.schedule.segments import Segments

_PAGE = mmap.PAGESIZE
_NO_ACCESS = 0
_POISON = 0xFF  # NaN in every float type, which shows an element that was never written


@dataclass(frozen=True)
class Guarded:
    """A tensor can touch only one of its two guard pages: the one after it, or the one before."""

    at_end: bool = True

    def storage(self, size: int) -> torch.UntypedStorage:
        if size == 0 or sys.platform == "win32":
            return torch.full([size], _POISON, dtype=torch.uint8).untyped_storage()
        room = -(-size // _PAGE) * _PAGE
        pages = mmap.mmap(-1, room + 2 * _PAGE)
        whole = torch.frombuffer(pages, dtype=torch.uint8).fill_(_POISON)
        for guard in (whole.data_ptr(), whole.data_ptr() + _PAGE + room):
            if _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(_PAGE), _NO_ACCESS):
                raise MemoryError("could not protect a guard page")
        start = _PAGE + (room - size if self.at_end else 0)
        inside = torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=size)
        return inside.untyped_storage()

    def allocate(
        self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        storage = self.storage(0 if 0 in sizes else (reach + 1) * dtype.itemsize)
        return torch.empty(0, dtype=dtype).set_(storage, 0, sizes, strides)

    @contextmanager
    def for_kernels(self) -> Iterator[None]:
        """What is compiled in this context allocates its buffers here, and none in an arena."""
        with (
            mock.patch.object(private, "empty_strided_cpu", self.allocate),
            mock.patch.object(Segments, "passing", return_value={}),
        ):
            yield


_libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def copies(inputs: Sequence[torch.Tensor], guarded: Guarded | None = None) -> list[torch.Tensor]:
    """New leaves with the same values, strides, offsets and sharing of memory."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone()
        old = tensor.untyped_storage()
        if old._cdata not in storages:
            is_guarded = guarded is not None and tensor.is_cpu
            new = guarded.storage(old.nbytes()).copy_(old) if is_guarded else old.clone()
            storages[old._cdata] = new
        place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.detach().new_empty(0).set_(storages[old._cdata], *place)

    return [copy(tensor).requires_grad_(tensor.requires_grad) for tensor in inputs]
