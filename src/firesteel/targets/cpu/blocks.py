"""Parts of a kernel's axes, for the kinds that work a block at a time.

Such a kind writes each step of its algorithm as a small plain kernel over a block's own axes. Where
the block lies is a symbol to that kernel.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from firesteel.ir.access import sums_in
from firesteel.ir.algebra import exact_quotient, flat_position
from firesteel.ir.dtypes import DType
from firesteel.ir.index import (
    Atom,
    Index,
    Poly,
    axis,
    hint,
    points_in,
    product,
    single_atom,
    symbol,
)
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.schedule.loops import continues, normalise
from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.loops import Ranges
from firesteel.targets.cpu.point import Point
from firesteel.targets.cpu.pointwise import Pointwise

SPARE = 100  # Axes are numbered from here on, past any kernel's own.


def scratch(name: str, size: Index, dtype: DType = DType.float32) -> Buffer:
    return Buffer(name, name, dtype, "cpu", (size,), (1,))


def bound(point: Point, values: Mapping[Index, Value]) -> Point:
    """With these values for symbols. Any other index that is named has its value already."""
    atoms = {atom: value for size, value in values.items() if (atom := single_atom(size))}
    return replace(point, atoms={**point.atoms, **atoms}, values={})


def run_pointwise(point: Point, axes: Sequence[Atom], stores: Sequence[Store], lanes: int) -> None:
    kernel = normalise(Kernel(tuple(axes), (), tuple(stores), ()))
    Pointwise(kernel, lanes).emit(replace(point, values={}), {})


def start_of(old: Atom, name: str = "start") -> Index:
    return symbol(f"{name}_{old}", 0, 0)


class Block:
    """A box: a stretch of each axis that has a length, and all of the others."""

    def __init__(
        self, axes: Sequence[Atom], lengths: Mapping[Atom, int], lanes: int = 1, name: str = "start"
    ) -> None:
        """Loops need no masks where a stretch is known to be whole vectors of `lanes`."""
        self.lengths = dict(lengths)
        self.axes: list[Atom] = []  # the box's own
        self.place: dict[Atom, Index] = {}  # each old axis in terms of those
        self.starts: dict[Atom, Index] = {}
        self._counts: dict[Atom, tuple[Index, int]] = {}
        for old in axes:
            length, extent = lengths.get(old, old.extent), old.extent
            if isinstance(extent, Poly) or hint(length) < extent:
                self.starts[old] = start_of(old, name) if old in lengths else 0
                extent = length
            if old in lengths and exact_quotient(old.extent, extent) is None:
                is_whole = None not in (exact_quotient(n, lanes) for n in (old.extent, length))
                unit = lanes if is_whole else 1
                self._counts[old] = symbol(f"{name}_count_{old}", 1, hint(length) // unit), unit
                extent = self._counts[old][0] * unit
            self.axes += [axis(old.args[0], extent)] if extent != 1 else []
            self.place[old] = self.starts.get(old, 0) + (extent != 1 and self.axes[-1].index)
        self.size, self.position = points_in(self.axes), flat_position(self.axes)
        self.capacity = product(lengths.get(old, old.extent) for old in axes)

    @property
    def corner(self) -> dict[Atom, Index]:
        return {old: self.starts.get(old, 0) for old in self.place}

    def enter(self, point: Point, ranges: Ranges) -> Point:
        values = {self.starts.get(old, 0): ranges[old][0] for old in self.lengths}
        for old, (count, unit) in self._counts.items():
            start, stop = ranges[old]
            assert stop is not None
            values[count] = start.function.binary("udiv", stop - start, unit)
        return bound(point, values)


def cut(axes: Sequence[Atom], pieces: int, multiple: int) -> dict[Atom, int]:
    """Block lengths that cut the axes into about this many equal pieces: one point of the first
    few, and a stretch of the next."""
    lengths: dict[Atom, int] = {}
    for each in axes:
        extent = max(hint(each.extent), 1)
        if pieces >= extent and each is not axes[-1]:
            lengths[each], pieces = 1, -(-pieces // extent)
            continue
        step = multiple if extent >= 2 * multiple * pieces or each is axes[-1] else 1
        lengths[each] = -(-extent // (pieces * step)) * step
        break
    return lengths


class Lines:
    """A run of consecutive points of some axes, as lines along the last. Axes that all of `indices`
    run through as one make one line."""

    def __init__(self, axes: Sequence[Atom], indices: Iterable[Poly], most: int) -> None:
        sums = list(sums_in(indices))
        self.place: dict[Atom, Index] = dict.fromkeys(axes, 0)
        joined: list[tuple[Atom, Index]] = []
        for old in axes:
            is_same = joined and all(continues(each, joined[-1][0], old) for each in sums)
            joined.append((old, old.extent * (joined.pop()[1] if is_same else 1)))
        self._joined = joined or [(axis(SPARE, 1), 1)]
        last, extent = self._joined[-1]
        self._length: Index = symbol("line_length", 1, min(most, hint(extent)))
        if isinstance(extent, int) and 0 in (extent % most, most % max(extent, 1)):
            self._length = min(most, extent)
        self.axes = [axis(SPARE, self._length)] if self._length != 1 else []
        along, self._before = flat_position(self.axes), symbol("line_offset", 0, 0)
        self.place |= {old: start_of(old, "line") for old, _ in joined}
        self.place[last] = start_of(last, "line") + along
        self.position = self._before + along  # in the run

    @contextmanager
    def over(self, point: Point, start: Value, stop: Value) -> Iterator[Point]:
        """The run is not empty, and starts at a multiple of `most`."""
        function, (*slower, (last, extent)) = start.function, self._joined
        if not slower:
            values = {start_of(last, "line"): start, self._before: point.index(0)}
            yield bound(point, {**values, self._length: stop - start})
            return
        length = point.index(extent)
        first, final = (function.binary("udiv", each, length) for each in (start, stop - 1))
        with function.loop(first, final + 1) as line:
            low = function.intrinsic("smax", start, line * length)
            high = function.intrinsic("smin", stop, (line + 1) * length)
            values = {self._before: low - start, self._length: high - low}
            values[start_of(last, "line")] = low - line * length
            for old, count in reversed(slower[1:]):
                values[start_of(old, "line")] = function.binary("urem", line, point.index(count))
                line = function.binary("udiv", line, point.index(count))
            yield bound(point, {**values, start_of(slower[0][0], "line"): line})
