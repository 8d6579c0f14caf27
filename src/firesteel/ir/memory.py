"""The named things that a program's steps pass to each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, dot, hint


class _Record:
    """A frozen dataclass with slots would look its fields up for each instance that is pickled."""

    __slots__: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple([getattr(self, name) for name in self.__slots__])


@dataclass(frozen=True, slots=True, eq=False)
class Buffer(_Record):
    """A tensor in memory. Buffers that may overlap have the same `storage`."""

    name: str
    storage: str
    dtype: DType
    device: str
    sizes: tuple[Index, ...] = ()
    strides: tuple[Index, ...] = ()

    @property
    def whole(self) -> View:
        return View(self, self.sizes, self.strides, 0)

    @property
    def typical_bytes(self) -> int:
        real = (size for size, step in zip(self.sizes, self.strides, strict=True) if step != 0)
        return math.prod(map(hint, real)) * self.dtype.size

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class View(_Record):
    """An index map into a buffer. The offset counts from the buffer's first element."""

    buffer: Buffer
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def is_whole(self) -> bool:
        return self == self.buffer.whole

    @property
    def end(self) -> Index:
        """The offset just after its last element."""
        return 1 + self.address([size - 1 for size in self.sizes])

    @property
    def transposed(self) -> View:
        """With its last two dimensions swapped."""
        sizes, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.sizes, self.strides))
        return View(self.buffer, sizes, strides, self.offset)

    def address(self, coordinates: Sequence[Index]) -> Index:
        return dot([*coordinates, 1], [*self.strides, self.offset])

    def narrow(self, dim: int, start: Index, length: Index, step: Index = 1) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[dim], strides[dim] = length, strides[dim] * step
        offset = self.offset + start * self.strides[dim]
        return View(self.buffer, tuple(sizes), tuple(strides), offset)

    def squeeze(self, dim: int) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        del sizes[dim], strides[dim]
        return View(self.buffer, tuple(sizes), tuple(strides), self.offset)

    def unsqueeze(self, dim: int) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        sizes.insert(dim, 1)
        strides.insert(dim, 0)
        return View(self.buffer, tuple(sizes), tuple(strides), self.offset)

    def unflatten(self, dim: int, outer: Index, inner: Index) -> View:
        stride = self.strides[dim]
        return replace(
            self,
            sizes=(*self.sizes[:dim], outer, inner, *self.sizes[dim + 1 :]),
            strides=(*self.strides[:dim], stride * inner, stride, *self.strides[dim + 1 :]),
        )

    def __repr__(self) -> str:
        if self.is_whole:
            return self.buffer.name
        return f"view({self.buffer}, {list(self.sizes)}, {list(self.strides)}, {self.offset})"


@dataclass(frozen=True, slots=True)
class Handle(_Record):
    """A value that only the host looks into: a number, a tuple, a complex or sparse tensor."""

    name: str
    storage: str

    def __repr__(self) -> str:
        return self.name


def same_strides(sizes: Sequence[Index], left: Sequence[Index], right: Sequence[Index]) -> bool:
    """The stride of a dimension with one element means nothing."""
    return all(size == 1 or a == b for size, a, b in zip(sizes, left, right, strict=True))
