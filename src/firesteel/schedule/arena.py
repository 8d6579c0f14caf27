"""Plans an arena: buffers that are never alive together share memory."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

ALIGNMENT = 512  # as torch's allocators give
# An arena is several blocks, each no larger than this or than its largest buffer. One huge block
# would find no room in the allocator's cache, and leave a hole there that little else can use.
_SHARED_BLOCK_BYTES = 8 << 20

K = TypeVar("K", bound=Hashable)


class Lifetime(NamedTuple):
    size: int
    first: int
    last: int  # inclusive


class Place(NamedTuple):
    block: int
    offset: int


@dataclass
class _Block:
    limit: int
    # For each buffer: its first byte, the one after its last, and a bit for each step of its life.
    taken: list[tuple[int, int, int]] = field(default_factory=list)

    def take(self, size: int, steps: int) -> int | None:
        offset = 0
        for start, end, _ in sorted(each for each in self.taken if each[2] & steps):
            if offset + size <= start:
                break
            offset = max(offset, end)
        if offset + size > self.limit:
            return None
        self.taken.append((offset, offset + size, steps))
        return offset


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(lifetimes: Mapping[K, Lifetime]) -> tuple[list[int], dict[K, Place]]:
    """The size of each block, and each buffer's place. The largest go first, into the first gap."""
    blocks: list[_Block] = []
    places: dict[K, Place] = {}
    for key, (size, first, last) in sorted(lifetimes.items(), key=lambda item: -item[1].size):
        size, steps = aligned(max(size, 1)), (2 << last) - (1 << first)
        number = 0
        while key not in places:
            if number == len(blocks):
                blocks.append(_Block(max(size, _SHARED_BLOCK_BYTES)))
            if (offset := blocks[number].take(size, steps)) is not None:
                places[key] = Place(number, offset)
            number += 1
    return [max(end for _, end, _ in block.taken) for block in blocks], places


def plan_blocks(lifetimes: Mapping[K, Lifetime]) -> dict[K, int]:
    """For buffers of one size that is not yet known: the number of the block that each fills."""
    whole = {key: each._replace(size=_SHARED_BLOCK_BYTES) for key, each in lifetimes.items()}
    return {key: place.block for key, place in plan_arena(whole)[1].items()}
