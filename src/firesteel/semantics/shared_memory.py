"""Finds real inputs that share memory, which Dynamo's guards do not notice."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, UntypedStorage

from firesteel.capture.tensors import storage_of
from firesteel.targets.tensors import has_memory, span_bytes

Extent = tuple[Any, int, int]  # an address space, a first byte, and the one after the last


def are_apart(tensors: Sequence[Tensor]) -> bool:
    """Whether no two storages meet. This is asked at every call of a graph that writes."""
    storages = set(map(Tensor.untyped_storage, tensors))
    if len(storages) < len(tensors):
        return False
    # Only a storage that borrows its memory, as from NumPy, DLPack or a file, can lie in another.
    if all(map(UntypedStorage.resizable, storages)):
        return True
    real = (tensor.untyped_storage() for tensor in tensors if has_memory(tensor))
    spans = sorted((storage.data_ptr(), storage.nbytes()) for storage in real)
    return all(start + size <= after for (start, size), (after, _) in pairwise(spans))


def overlapping(inputs: Sequence[Any], written: Sequence[int]) -> set[int]:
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
