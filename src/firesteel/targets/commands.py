"""What a recording is made of: launches whose addresses are filled in at each replay."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from firesteel.ir.dtypes import DType
from firesteel.ir.host import Path
from firesteel.ir.memory import Buffer, View
from firesteel.ir.program import leaves

# A library picks its kernels by the alignment of each address, up to this. Our own look at 16.
LIBRARY_ALIGNMENT, KERNEL_ALIGNMENT = 256, 16
_FEW_WORDS = 64  # Up to this many are changed sooner one by one than by NumPy.


class Relocation(NamedTuple):
    """This word of the arguments is a slot's value plus an offset."""

    word: int
    slot: int
    offset: int


@dataclass(frozen=True)
class Late:
    """An argument that a replay supplies. `sample` is like it in all that chooses a kernel."""

    slot: int
    offset: int = 0
    sample: int = 0


@dataclass(frozen=True)
class Command:
    kernel: Any  # the target's own: a function and its grid
    arguments: bytes
    relocations: Sequence[Relocation]

    def moved(self, places: Sequence[Late]) -> "Command":
        """`places` gives each slot as another slot and an offset."""
        moved = [
            Relocation(w, places[s].slot, places[s].offset + o) for w, s, o in self.relocations
        ]
        return Command(self.kernel, self.arguments, moved)


@dataclass(frozen=True)
class Operand:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    residue: int = 0  # of its address, by `LIBRARY_ALIGNMENT`

    @cached_property
    def span(self) -> int:
        """In bytes."""
        reach = sum((size - 1) * step for size, step in zip(self.sizes, self.strides, strict=True))
        return 0 if 0 in self.sizes else (reach + 1) * self.dtype.size


def layout_of(tensor: Operand | Buffer | View) -> tuple[Any, Any, torch.dtype]:
    """Sizes, strides and type, as an allocator takes them."""
    return tensor.sizes, tensor.strides, getattr(torch, tensor.dtype.name)


@dataclass(frozen=True)
class Signature:
    """A library call, with an `Operand` for each tensor."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Mapping[Path, Operand]

    @cached_property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Operand)]


@dataclass(frozen=True)
class Template:
    """The launches of a library call. Its slots are the addresses of the operands, the results, the
    scratch blocks, and last two words that hold the random generator's seed and offset."""

    commands: Sequence[Command]
    scratch: Sequence[int] = ()  # in bytes
    draws: int | None = None  # by how much it advances that offset, if it reads it


class Replay(Protocol):
    def __call__(self, slots: list[int], kernels: Sequence[tuple[Sequence[int], Any]] = ()) -> None:
        """Launches all its commands, with these values in their slots. `kernels` gives the numbers
        of commands, and what stands for their `kernel` from now on."""


class Recorder(Protocol):
    """A target's part in recording."""

    def takes(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a library call launches the same work, whatever its tensors hold."""

    def context(self) -> Hashable:
        """All else that a recording bakes in, or None if none may be replayed just now."""

    def templates(self, signatures: Sequence[Signature]) -> list[Template | None] | None:
        """None for a call that cannot be recorded, and None alone if this is no time to try."""

    def lease(self) -> Any:
        """A function that gives None once this thread's templates can no longer be launched."""

    def commands(self, launch: Any, members: Sequence[Sequence[Any]]) -> list[Command]:
        """For one of our own kernels, some of whose arguments are `Late`."""

    def stores(self, words: Sequence[tuple[Late, Late]]) -> list[Command]:
        """To write, at each of these addresses, that number."""

    def draw(self, count: int) -> tuple[int, int]:
        """The random generator's seed and offset. It advances by `count`."""

    def replay(self, commands: Sequence[Command]) -> Replay: ...

    def steady_addresses(self) -> AbstractContextManager[None]:
        """Within it, the allocator does its best to repeat itself."""

    def release(self) -> None:
        """Gives back what memory the replays of all programs hold."""


class Arguments:
    """The arguments of many commands, in one array of words."""

    def __init__(self, commands: Sequence[Command]) -> None:
        padded = [each.arguments + bytes(-len(each.arguments) % 16) for each in commands]
        self.words = np.frombuffer(bytearray().join(padded), np.uint64)
        self.starts = np.cumsum([0, *(len(each) // 8 for each in padded)])[:-1]
        rows = [(n, *row) for n, each in enumerate(commands) for row in each.relocations]
        owners, words, slots, offsets = np.array(rows, np.int64).reshape(-1, 4).T.copy()
        self._owners, self._places = owners, self.starts[owners] + words
        self._slots, self._offsets = slots, offsets.view(np.uint64)
        self._values: list[int] | None = None
        self._uses: dict[int, list[tuple[int, int, int]]] = {}
        for (command, _, slot, offset), place in zip(rows, self._places.tolist(), strict=True):
            self._uses.setdefault(slot, []).append((command, place, offset))

    def fill(self, values: list[int]) -> list[int]:
        """Returns the commands whose arguments have changed."""
        if self._values is not None:
            moved = list(compress(count(), map(operator.ne, values, self._values)))
            if sum(len(self._uses.get(slot, ())) for slot in moved) <= _FEW_WORDS:
                return self._fill_a_few(values, moved)
        words = np.array(values, np.uint64)[self._slots] + self._offsets
        changed = self._owners[words != self.words[self._places]]
        self.words[self._places], self._values = words, values
        return list(dict.fromkeys(changed.tolist()))

    def _fill_a_few(self, values: list[int], moved: list[int]) -> list[int]:
        self._values, changed = None, {}  # in case this is interrupted
        for slot in moved:
            for command, place, offset in self._uses.get(slot, ()):
                self.words[place] = changed[command] = (values[slot] + offset) % (1 << 64)
        self._values = values
        return list(changed)
