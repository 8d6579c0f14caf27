"""Launching a kernel: the variant that suits its arguments, and the number of blocks."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from firesteel.targets.cuda.driver import Function
from firesteel.targets.cuda.emitter import LARGEST_SHORT_INDEX, Variant, Variants
from firesteel.targets.target import LoadedKernel

_REMEMBERED_SIZES = 256
_NO_BLOCK = (1 << 63) - 1


class Start(NamedTuple):
    function: Function
    blocks: int
    arguments: bytes
    places: Sequence[tuple[int, int]]  # each member that it serves, and the first word of its own


class Launches:
    def __init__(self, variants: Variants, kinds: str, load: Callable[[Variant], Function]) -> None:
        self._variants, self._quick = variants, load(variants.quick)
        self._word_count, self._pack = len(kinds), struct.Struct(kinds).pack
        self._quick_blocks = _counter(variants.symbols, variants.quick)
        general = functools.cache(variants.general)
        counter = functools.cache(lambda: _counter(variants.symbols, general()))
        self._general = functools.cache(lambda: load(general()))
        self._general_blocks = lambda *sizes: counter()(*sizes)

    def function(self) -> LoadedKernel:
        """It has this object's `starts`, for recording."""
        launch: Any = self._single() if self._variants.capacity is None else self._batch()
        launch.starts = self.starts
        return launch

    def starts(self, members: Sequence[Sequence[Any]]) -> Iterator[Start]:
        first_size = self._word_count - len(self._variants.symbols)
        suited, others = [], []
        for number, arguments in enumerate(members):
            blocks, low_bits = self._quick_blocks(*arguments[first_size:]), 0
            for position in self._variants.quick.aligned:
                low_bits |= arguments[position]
            if blocks is None or low_bits % 16:
                blocks = self._general_blocks(*arguments[first_size:])
                others.append((number, blocks, self._pack(*arguments)))
            else:
                suited.append((number, blocks, self._pack(*arguments)))
        yield from self._together(self._quick, suited)
        if others:
            yield from self._together(self._general(), others)

    def _together(self, function: Function, members: list[Any]) -> Iterator[Start]:
        if (capacity := self._variants.capacity) is None:
            yield from (Start(function, n, packed, [(m, 0)]) for m, n, packed in members if n)
            return
        size = 8 * capacity * (self._word_count + 1)
        for first in range(0, len(members), capacity):
            numbers, counts, packed = zip(*members[first : first + capacity], strict=True)
            *starts, total = itertools.accumulate(counts, initial=0)
            table = struct.pack(f"{capacity}q", *starts, *[_NO_BLOCK] * (capacity - len(starts)))
            places = list(zip(numbers, itertools.count(capacity, self._word_count)))
            if total:
                yield Start(function, total, b"".join([table, *packed]).ljust(size, b"\0"), places)

    def _batch(self) -> LoadedKernel:
        """It takes one tuple of arguments for each member."""

        def launch(*members: Any) -> None:
            for function, blocks, arguments, _ in self.starts(members):
                function.start(blocks, arguments)

        return launch

    def _single(self) -> LoadedKernel:
        """Written out as source, because the host's time for a launch is mostly Python's."""
        names = [f"p{position}" for position in range(self._word_count)]
        sizes = ", ".join(names[len(names) - len(self._variants.symbols) :])
        addresses = " | ".join(names[position] for position in self._variants.quick.aligned) or "0"
        source = f"""
def launch({", ".join(names)}):
    start, blocks = quick, {f"quick_blocks({sizes})" if sizes else self._quick_blocks()}
    if ({addresses}) % 16 or blocks is None:
        start, blocks = general().start, general_blocks({sizes})
    if blocks:
        start(blocks, pack({", ".join(names)}))
"""
        namespace: dict[str, Any] = {
            **{"quick": self._quick.start, "quick_blocks": self._quick_blocks},
            **{"general": self._general, "general_blocks": self._general_blocks},
            "pack": self._pack,
        }
        exec(compile(source, "<firesteel launch>", "exec"), namespace)
        return namespace.pop("launch")


def _counter(symbols: Sequence[str], variant: Variant) -> Callable[..., Any]:
    """A function from the symbols to the blocks, or to None if the variant does not suit them."""
    checks = [f"{size} < {LARGEST_SHORT_INDEX}" for size in variant.short]
    checks += [f"({size}) % {factor} == 0" for size, factor in variant.multiples]
    text = f"lambda {', '.join(symbols)}: {variant.blocks} if {' and '.join(checks) or 1} else None"
    return functools.lru_cache(_REMEMBERED_SIZES)(eval(text, {}))
