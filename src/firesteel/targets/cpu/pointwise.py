"""The loops of a kernel without reductions."""

from firesteel.ir.access import stride
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel
from firesteel.ir.scalar import values_in
from firesteel.targets.cpu.builder import SCALAR, Value
from firesteel.targets.cpu.loops import Nest, Ranges
from firesteel.targets.cpu.plan import (
    Tiling,
    Write,
    cost,
    find_tiling,
    interleaved_lanes,
    lanes_for,
    share,
    unroll_short_loop,
)
from firesteel.targets.cpu.point import Point, stored_as
from firesteel.targets.cpu.transpose import transposer


class Pointwise:
    def __init__(self, kernel: Kernel, native_lanes: int) -> None:
        axes, self.writes = unroll_short_loop(kernel)
        self.roots = [root for w in self.writes for root in (*w.values, *values_in(w.index))]
        self.tiling = find_tiling(axes, self.writes)
        steps = dict.fromkeys(axes, 1)
        self.lanes = interleaved_lanes(axes[-1], self.roots, native_lanes) if axes else SCALAR
        if self.tiling:
            self.lanes = max(lanes_for(each, native_lanes) for each in (axes[-1], self.tiling.axis))
            del steps[self.tiling.axis], steps[axes[-1]]
            steps[self.tiling.axis] = self.lanes
        if axes:
            steps[axes[-1]] = self.lanes
        self.axes = list(steps)
        self.sharing = share(steps, 1, cost(self.roots) + 2)
        self.scratch: list[Buffer] = []

    def emit(self, point: Point, ranges: Ranges) -> None:
        nest = Nest(self.roots, self.axes[-1] if self.axes else None, self.lanes, ranges)
        if tiling := self.tiling:
            nest.run(point, self.axes[:-2], lambda outer: self._tiles(outer, nest, tiling))
        else:
            nest.run(point, self.axes, lambda inner: _write(inner, self.writes))

    def _tiles(self, point: Point, nest: Nest, tiling: Tiling) -> None:
        function, side = point.invocation.function, self.lanes
        down, across = self.axes[-2:]
        (top, bottom), (left, right) = nest.range(point, down), nest.range(point, across)
        assert bottom is not None and right is not None
        (only, *others), step = self.writes, stride(self.writes[0].index, down)
        is_plain = not others and stride(only.index, across) == 1 and not values_in(only.index)
        if is_plain and step is not None and list(only.values) == tiling.loads:
            corner, (read,) = point.at(down, top).at(across, left), only.values
            assert read.index is not None
            source = corner.address(read.attr, read.index), corner.index(_step(read.index, across))
            target = corner.address(only.buffer, only.index), corner.index(step)
            name = transposer(function.module, stored_as(read.dtype), side)
            function.call(name, "void", SCALAR, *source, *target, right - left, bottom - top)
            return
        with function.loop(top, bottom, side) as row:
            height = function.intrinsic("smin", bottom - row, side)

            def tile(band: Point) -> None:
                width = function.intrinsic("smin", right - band.atoms[across], side)
                self._tile(band, tiling, row, height, width)

            nest.vectors(point, across, left, right, tile)

    def _tile(self, band: Point, tiling: Tiling, top: Value, height: Value, width: Value) -> None:
        function, side, (down, across) = band.invocation.function, self.lanes, self.axes[-2:]
        corner = band.at(down, top)

        def new_tile(buffer: Buffer) -> Value:
            return function.array(stored_as(buffer.dtype), side * side)

        def transpose(buffer: Buffer, index: Index, tile: Value, inwards: bool) -> None:
            there = [corner.address(buffer, index), corner.index(_step(index, across))]
            here = [tile, corner.index(side)]
            arguments = (
                [*there, *here, width, height] if inwards else [*here, *there, height, width]
            )
            name = transposer(function.module, stored_as(buffer.dtype), side)
            function.call(name, "void", SCALAR, *arguments)

        read = {load: new_tile(load.attr) for load in tiling.loads}
        written = {write: new_tile(write.buffer) for write in tiling.writes}
        for load, tile in read.items():
            transpose(load.attr, load.index, tile, inwards=True)  # type: ignore[arg-type]
        band.prepare(self.roots)
        with function.loop(0, height) as line:
            point = band.at(down, top + line)
            for load, tile in read.items():
                element = stored_as(load.dtype)
                row = function.load(function.offset(tile, element, line * side), element, side)
                row = function.emit(f"freeze {row}", element, side)  # lanes past the edge are unset
                point.values[load] = row.ne(0) if load.dtype is DType.bool else row
            point.prepare(self.roots)
            for write, tile in written.items():
                row = point.as_stored(point.values[write.values[0]])
                function.store(function.offset(tile, row.element, line * side), row)
            _write(point, [write for write in self.writes if write not in written])
        for write, tile in written.items():
            transpose(write.buffer, write.index, tile, inwards=False)


def _step(index: Index, axis: Atom) -> Index:
    step = stride(index, axis)
    assert step is not None
    return step


def _write(point: Point, writes: list[Write]) -> None:
    for write in writes:
        point.store(write.buffer, write.index, [point.values[value] for value in write.values])
