"""The loops of a matrix product, with the ops before and after it fused in.

An item of work is a block of rows by a panel of columns. For each stretch of the summed axes it
packs the panel, unless the thread has it already, and goes through the rows a *band* at a time.
After the last stretch it computes the kernel's stores from the band's sums.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from firesteel.ir.access import Access, accesses_in, by_stride, footprint, largest_access, stride
from firesteel.ir.algebra import Substitution, flat_position
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, Poly, axis, hint, points_in
from firesteel.ir.kinds.contraction import PanelContraction, plain_load
from firesteel.ir.program import Store
from firesteel.ir.scalar import TRUE, Expr, load, rewrite, values_in, walk
from firesteel.targets.cpu.blocking import (
    ProductShape,
    choose_blocking,
    deepest_panel,
    widest_panel,
)
from firesteel.targets.cpu.blocks import (
    SPARE,
    Block,
    Lines,
    bound,
    cut,
    point_numbered,
    run_pointwise,
    scratch,
    unknown,
)
from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.loops import Nest, Ranges
from firesteel.targets.cpu.memory import LINE_FLOATS, word
from firesteel.targets.cpu.multiply import SPARE_ROWS, Operands, list_rows
from firesteel.targets.cpu.panels import Panels
from firesteel.targets.cpu.plan import THREAD_WORK, Sharing
from firesteel.targets.cpu.point import Point

SHORTEST_RUN = 8  # of neighbouring terms, for rows to be read where they lie
_FEWEST_SYMBOLIC_ROWS = 96
_FIRST_SUM, _BAND_ROWS = unknown("first_sum"), unknown("band_rows")


def _run_among(axes: Sequence[Atom], left: Expr) -> Atom | None:
    """The summed axis along which the left operand can be read where it lies."""
    read = plain_load(left)
    if read is None or read.index is None:
        return None
    masked = frozenset().union(*(mask.axes for mask in read.args))
    runs = (each for each in axes if stride(read.index, each) == 1 and each not in masked)
    return next((a for a in runs if len(axes) == 1 or hint(a.extent) >= SHORTEST_RUN), None)


class Product:
    def __init__(self, kernel: PanelContraction, device: Device) -> None:
        self.kernel, self.device, self.column = kernel, device, kernel.column
        summed = by_stride(kernel.inner, accesses_in(kernel.right))
        packs_rows = _run_among(summed, kernel.left) is None
        stored = [(each.buffer, each.index) for each in kernel.stores]
        # Rows follow the memory of the result, unless more of the left operand is moved.
        is_deep = packs_rows and hint(points_in(summed)) > 2 * hint(self.column.extent)
        self.rows = by_stride(kernel.rows, accesses_in(kernel.left) if is_deep else stored)
        self.row = axis(SPARE + 1, points_in(self.rows))  # They are shared out as one axis.
        self.batch = Block(kernel.batch, dict.fromkeys(kernel.batch, 1))
        deepest = deepest_panel(device, packs_rows)
        self.depth = Block(summed, cut(summed, deepest, LINE_FLOATS))
        self.keeps_panel = not self.depth.lengths
        in_stretch = Substitution(self.batch.place | self.depth.place)
        self.left, self.right = rewrite([kernel.left, kernel.right], in_stretch)
        # The panel follows the right operand's memory, as far as the run can be first or last.
        self.run, self.terms = _run_among(self.depth.axes, self.left), self.depth.axes
        if self.run and self.run is not self.terms[-1]:
            self.terms = sorted(self.terms, key=lambda each: each is not self.run)
        self.taps = [each for each in self.terms if each is not self.run] if self.run else []
        self._choose_blocks()

    def _choose_blocks(self) -> None:
        kernel, depth, lanes = self.kernel, self.depth.capacity, self.device.lanes
        batch, rows, columns = (
            hint(points_in(a)) for a in (kernel.batch, self.rows, [self.column])
        )
        if isinstance(self.row.extent, Poly):  # The next call may have many more.
            rows = max(rows, _FEWEST_SYMBOLIC_ROWS)
        multiple = 1 if stride(kernel.stores[0].index, self.column) == 1 else lanes
        widest = widest_panel(self.device, depth)
        shape = ProductShape(batch, rows, columns, widest, self.keeps_panel, not self.run, multiple)
        tile, width, height, self.band, setup = choose_blocking(shape, self.device)
        self.panels = Panels(self.column, width, tile, lanes)
        work = min(height, rows) * min(width, columns) * depth
        blocks = {**self.batch.lengths, self.column: width, self.row: height}
        self.sharing = Sharing(blocks, max(2 * THREAD_WORK // max(work, 1), 1), setup)
        taps = math.prod(self.depth.room[each.args[0]] for each in self.taps)
        self.panel = scratch("panel", depth * width)
        self.sums = scratch("sums", (self.band if self.keeps_panel else height) * width)
        self.starts = scratch("starts", (self.band + SPARE_ROWS) * taps, DType.int64)
        # A band's rows, or else the zeros that a masked run is read from.
        spaced = (depth + LINE_FLOATS) * (self.band + LINE_FLOATS)
        self.packed_rows = scratch("packed_rows", depth if self.run else spaced)
        self.scratch = [*self.panels.scratch, self.panel, self.sums, self.starts, self.packed_rows]

    def prepare(self, point: Point) -> None:
        self.panels.forget(point)
        point.clear(self.packed_rows)
        if not self.run:
            starts, rows = (point.address(each, 0) for each in (self.starts, self.packed_rows))
            list_rows(starts, rows, point.index(self._packed_steps[0]), point.index(self.band))

    def emit(self, point: Point, ranges: Ranges) -> None:
        function, panels, (top, bottom) = point.invocation.function, self.panels, ranges[self.row]
        assert bottom is not None
        point = panels.columns.enter(self.batch.enter(point, ranges), ranges)
        has_terms = point.index(points_in(self.kernel.inner)) > 0
        with function.when(~has_terms, rarely=True):
            point.clear(self.sums)
        is_new = panels.is_new(point, ranges, self.kernel.batch) if self.keeps_panel else has_terms
        with self._stretches(point) as (stretch, is_first, is_last):
            with function.when(is_new), panels.strips(stretch) as strip:
                start = panels.offset * self.depth.capacity
                panels.pack(strip, self.right, self.terms, self.panel, start)
            with function.loop(top, bottom, self.band) as first:
                last = function.intrinsic("smin", first + self.band, bottom)
                offset = point.index(0) if self.keeps_panel else (first - top) * panels.width
                band = bound(stretch, {_FIRST_SUM: offset})
                with function.when(has_terms):
                    (self._list_runs if self.run else self._pack_rows)(band, first, last)
                    self._look_ahead(band, first, ranges, is_last)
                    self._multiply(band, last - first, (~is_first).cast("zext", "i64"))
                with function.when(is_last):
                    self._finish(band, first, last)

    @contextmanager
    def _stretches(self, point: Point) -> Iterator[tuple[Point, Value, Value]]:
        """There is one even of a sum of nothing. With each go whether it is the first, and last."""
        function, ranges = point.invocation.function, Ranges()
        is_first = is_last = function.constant(True, "i1")
        with ExitStack() as loops:
            for each, length in self.depth.lengths.items():
                extent = point.index(each.extent)
                end = function.intrinsic("smax", extent, 1)
                start = loops.enter_context(function.loop(0, end, length))
                ranges[each] = start, function.intrinsic("smin", start + length, extent)
                is_first, is_last = is_first & start.eq(0), is_last & (start + length >= extent)
            yield self.depth.enter(point, ranges), is_first, is_last

    def _list_runs(self, point: Point, first: Value, last: Value) -> None:
        """The address of each row's run, for each tap."""
        function, taps = point.invocation.function, points_in(self.taps)
        whole = plain_load(self.left)
        assert whole is not None and self.run
        lines = Lines(self.rows, (node.index for node in walk([whole])), self.band)
        (read,) = rewrite([whole], Substitution(lines.place | {self.run: 0}))
        mask, zeros = read.args[0] if read.args else TRUE, point.address(self.packed_rows, 0)

        zeros = zeros.cast("ptrtoint", "i64")
        with function.loop(0, point.index(taps)) as tap:
            spare = word(
                point.address(self.starts, 0), tap * (last - first + SPARE_ROWS) + last - first
            )
            function.store(spare, function.splat(zeros, SPARE_ROWS))

        def write(at: Point) -> None:
            start = zeros
            if read.index is not None:
                start = at.address(read.attr, read.index, per_lane=True).cast("ptrtoint", "i64")
            entry = flat_position(self.taps) * (_BAND_ROWS + SPARE_ROWS) + lines.position
            at.store(self.starts, entry, [function.select(at.value(mask), start, zeros)])

        nest = Nest([mask], next(iter(lines.axes), None), self.device.lanes // 2)
        with lines.over(bound(point, {_BAND_ROWS: last - first}), first, last) as line:
            nest.run(line, [*self.taps, *lines.axes], write)

    @property
    def _packed_steps(self) -> tuple[Index, Index]:
        """From row to row, and from term to term. They follow the left operand's memory, unless
        that has only a short run of terms."""
        order = by_stride([*self.depth.axes, *self.rows], accesses_in(self.left))
        if not order or order[-1] in self.rows or hint(order[-1].extent) < SHORTEST_RUN:
            return 1, -(-self.band // LINE_FLOATS) * LINE_FLOATS
        return self.depth.capacity + LINE_FLOATS, 1

    def _pack_rows(self, point: Point, first: Value, last: Value) -> None:
        lines = Lines(self.rows, (node.index for node in walk([self.left])), self.band)
        (value,), steps = rewrite([self.left], Substitution(lines.place)), self._packed_steps
        index = lines.position * steps[0] + self.depth.position * steps[1]
        with lines.over(point, first, last) as line:
            axes, store = [*lines.axes, *self.depth.axes], Store(self.packed_rows, index, value)
            run_pointwise(line, axes, [store], self.device.lanes)

    def _multiply(self, point: Point, rows: Value, adds: Value) -> None:
        panels, taps = self.panels, points_in(self.taps)
        length, step = (
            (self.run.extent, 1) if self.run else (self.depth.size, self._packed_steps[1])
        )
        is_run_last = not self.taps or self.run is self.terms[-1]
        run_step, panel_step = (length, 1) if is_run_last else (1, taps)
        operands = Operands(
            starts=point.address(self.starts, 0),
            panel=point.address(self.panel, 0),
            sums=point.address(self.sums, _FIRST_SUM),
            ahead=panels.lookahead(point).words,
            rows=rows,
            runs=point.index(taps),
            length=point.index(length),
            step=point.index(step),
            run_step=point.index(run_step * panels.strip_width),
            panel_step=point.index(panel_step * panels.strip_width),
            sums_step=point.index(panels.width),
            adds=adds,
        )
        panels.multiply(point, operands, self.depth.capacity)

    def _finish(self, point: Point, first: Value, last: Value) -> None:
        kernel, columns = self.kernel, self.panels.columns
        places = [node.index for node in kernel.epilogue] + [each.index for each in kernel.stores]
        lines = Lines(self.rows, places, self.band)
        total = load(self.sums, _FIRST_SUM + lines.position * self.panels.width + columns.position)
        stores = kernel.finished(total, self.batch.place | columns.place | lines.place)
        with lines.over(point, first, last) as line:
            run_pointwise(line, [*lines.axes, *columns.axes], stores, self.device.lanes)

    def _look_ahead(self, point: Point, first: Value, ranges: Ranges, is_last: Value) -> None:
        """What this band's epilogue touches, the next band, and a part of the next panel."""
        kernel, function, columns = self.kernel, point.invocation.function, self.panels.columns
        point, row = point_numbered(point, self.rows, first)
        here = self.batch.place | self.depth.corner | columns.corner | row
        ahead, down = self.panels.lookahead(point), dict.fromkeys(self.rows[-1:], self.band)
        ahead.begin()
        with function.when(is_last):
            for each in filter(self._is_far, kernel.epilogue_accesses):
                ahead.add(point, each, here, {**down, self.column: columns.size})
        if (left := largest_access(kernel.left)) and self._is_far(left):
            fastest = by_stride(kernel.inner, [left])[-1]
            # A window's last tap is the one that meets new pixels.
            taps = {a: a.extent - 1 for a in kernel.inner if self.taps and a is not fastest}
            corner = here | taps | {each: here[each] + self.band for each in down}
            length = self.run.extent if self.run else self.depth.size
            ahead.add(point, left, corner, {**down, fastest: length})
        if right := largest_access(kernel.right):
            whole = point.index(0), point.index(self.row.extent)
            top, bottom = whole if self.keeps_panel else ranges[self.row]
            assert bottom is not None
            part = [
                function.binary("udiv", n - top, self.band)
                for n in (first, bottom + (self.band - 1))
            ]
            self._fetch_next_panel(point, right, here, is_last, part)

    def _fetch_next_panel(
        self,
        point: Point,
        right: Access,
        here: dict[Atom, Index],
        is_last: Value,
        part: list[Value],
    ) -> None:
        function, summed, width = point.invocation.function, self.kernel.inner, self.panels.width
        sides = {self.column: width, by_stride(summed, [right])[-1]: self.depth.capacity}
        further = dict.fromkeys(summed, 0) | {self.column: here[self.column] + width}
        cases = [(is_last & (point.index(self.column.extent - further[self.column]) > 0), further)]
        for stretched, length in [*self.depth.lengths.items()][-1:]:
            cases.append((~is_last, {stretched: here[stretched] + length}))
        for condition, corner in cases:
            with function.when(condition):
                self.panels.lookahead(point).add(point, right, here | corner, sides, part)

    def _is_far(self, access: Access) -> bool:
        """A small tensor is likely to be in the cache already."""
        return footprint(*access) >= self.device.cache_bytes // 4 and not values_in(access[1])
