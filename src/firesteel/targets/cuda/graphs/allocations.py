"""What a captured call allocates, and how that is moved, under either of torch's allocators.

Under `cudaMallocAsync` each allocation is a node of the graph. The caching allocator has a history.
"""

import functools
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from firesteel.compat import private
from firesteel.targets.cuda.graphs.nodes import Region

_SMALL = 1 << 20  # the caching allocator keeps up to this apart, in segments of twice the size
_PAD = 45 * 512
_MOST_PADS = 64
_MARK = 62_977  # an allocation of this size comes before and after those of each call


class Needs(NamedTuple):
    small: int
    large: int

    @staticmethod
    def of(regions: Sequence[Region]) -> "Needs":
        small = sum(each.size + 512 for each in regions if each.size <= _SMALL)
        return Needs(small, sum(each.size + _SMALL for each in regions if each.size > _SMALL))


def is_caching() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def is_asynchronous() -> bool:
    return torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def can_be_followed() -> bool:
    if is_caching():
        return not os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
    # A workspace that a graph allocates must also be freed in it.
    return is_asynchronous() and _may_free_workspaces()


def _may_free_workspaces() -> bool:
    """Torch frees cuBLAS's workspaces for all streams or none, and a user's graph may use one."""
    kinds = (torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__())
    return not _has_graphs(tuple(map(sys.getrefcount, kinds)))


def free_workspaces_if_safe() -> bool:
    if is_safe := _may_free_workspaces():
        free_workspaces()
    return is_safe


def free_workspaces() -> None:
    with warnings.catch_warnings():  # One may be from a user's graph that is gone.
        warnings.filterwarnings("ignore", "Attempting uncaptured free")
        private.free_cublas_workspaces()


@functools.lru_cache(maxsize=1)
def _has_graphs(_references: tuple[int, ...]) -> bool:
    """An instance refers to its class, so this slow search is made only when those counts move."""
    kinds = (torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__())
    return any(type(each) in kinds for each in gc.get_referrers(*kinds))


def _bytes(count: int) -> UntypedStorage:
    """Unlike a tensor, it is not filled under deterministic algorithms."""
    return UntypedStorage(count, device=torch.device("cuda", torch.cuda.current_device()))


def pads(needs: Needs) -> list[UntypedStorage]:
    """While these live, a call's allocations lie an odd distance from where they would."""
    if not is_caching():  # A graph's are packed in order.
        return [_bytes(_PAD), _bytes(_SMALL + _PAD)]
    # Leave the allocator enough free segments, each with a pad at its head.
    sizes = (_PAD, _SMALL, _SMALL - _PAD)
    found = [_bytes(size) for _ in range(needs.small // _SMALL + 2) for size in sizes][::3]
    head = _bytes(needs.large + 10 * _SMALL).data_ptr()
    while found[-1].data_ptr() != head and len(found) < _MOST_PADS + needs.small // _SMALL:
        found.append(_bytes(_SMALL + _PAD))
    return found


def mark() -> None:
    _bytes(_MARK)


def between_marks(regions: Sequence[Region]) -> list[Sequence[Region]]:
    marks = [position for position, region in enumerate(regions) if region.size == _MARK]
    return [regions[start + 1 : end] for start, end in zip(marks[::2], marks[1::2], strict=True)]


def in_history(
    history: Mapping[str, Any], stream: int, count: int, kept: list[Region]
) -> Iterator[list[Region]]:
    """For each of the last calls on a stream. `kept` has the workspaces that outlive a call, which
    count for every later one, and is brought up to date."""
    alive = {
        Region(block["address"], block["requested_size"])
        for segment in history["segments"]
        for block in (segment["blocks"] if segment["stream"] == stream else ())
        if block["state"] == "active_allocated"
    }
    kept[:] = [region for region in kept if region in alive]
    events = [e for e in history["events"] if e["action"] == "alloc" and e["stream"] == stream]
    for regions in between_marks([Region(e["addr"], e["size"]) for e in events])[-count:]:
        yield [*kept, *regions]
        kept += [region for region in regions if region in alive and region not in kept]
