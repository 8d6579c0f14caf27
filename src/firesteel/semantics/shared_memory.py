"""Finds real inputs that share memory, which Dynamo's guards do not notice."""

import operator
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import compress, count, pairwise
from typing import Any

from torch import Tensor, UntypedStorage

from firesteel.capture.tensors import storage_of
from firesteel.targets.tensors import has_memory, span_bytes

Extent = tuple[Any, int, int]  # an address space, a first byte, and the one after the last
_FEW = 4


class OverlapWatch:
    """For a graph that writes to its inputs. It is asked at every call."""

    def __init__(self, have_memory: Sequence[bool], written: Sequence[int], is_fixed: bool) -> None:
        """The inputs of a graph that `is_fixed` are plain tensors, whose sizes guards check."""
        self._have_memory, self._written, self._is_fixed = have_memory, set(written), is_fixed
        # From the last call without an overlap: the addresses, and the written inputs' extents.
        self._last: tuple[list[int], list[tuple[int, int]]] = [], []

    def finds_one(self, inputs: Sequence[Any]) -> bool:
        addresses = list(map(Tensor.data_ptr, inputs)) if self._is_fixed else []
        if addresses and self._is_as_before(inputs, addresses):
            return False
        tensors = list(compress(inputs, self._have_memory))
        if not _are_apart(tensors) and overlapping(inputs, self._written):
            return True
        self._last = addresses, []
        return False

    def _is_as_before(self, inputs: Sequence[Any], addresses: list[int]) -> bool:
        """As in decoding, where of hundreds of tensors only the token moves."""
        before, extents = self._last
        moved = list(compress(count(), map(operator.ne, addresses, before)))
        if not before or len(moved) > _FEW or not self._written.isdisjoint(moved):
            return False
        extents = extents or sorted(_extent(inputs[n])[1:] for n in self._written)
        for _, start, stop in (_extent(inputs[n]) for n in moved):
            below = bisect_left(extents, (stop,))
            if below and extents[below - 1][1] > start:
                return False
        self._last = addresses, extents
        return True


def _are_apart(tensors: Sequence[Tensor]) -> bool:
    """Whether no two storages meet."""
    storages = set(map(Tensor.untyped_storage, tensors))
    if len(storages) < len(tensors):
        return False
    # Only a storage that borrows its memory, as from NumPy, DLPack or a file, can lie in another.
    if all(map(UntypedStorage.resizable, storages)):
        return True
    real = (tensor.untyped_storage() for tensor in tensors if has_memory(tensor))
    spans = sorted((storage.data_ptr(), storage.nbytes()) for storage in real)
    return all(start + size <= after for (start, size), (after, _) in pairwise(spans))


def overlapping(inputs: Sequence[Any], written: Collection[int]) -> set[int]:
    """The inputs that may share an element with another, where one of the two is written."""
    is_written, found = set(written), set[int]()
    stored = [index for index, value in enumerate(inputs) if storage_of(value) is not None]
    unfinished: list[tuple[Any, int, int]] = []
    for space, start, stop, index in sorted((*_extent(inputs[index]), index) for index in stored):
        unfinished = [each for each in unfinished if each[0] == space and each[1] > start]
        for *_, other in unfinished if stop > start else ():
            found.update({index, other} if {index, other} & is_written else ())
        unfinished.append((space, stop, index))
    return found


def _extent(tensor: Tensor) -> Extent:
    if not has_memory(tensor) or tensor.is_nested or not tensor.data_ptr():
        return f"storage {storage_of(tensor)}", 0, 1
    return str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + span_bytes(tensor)
