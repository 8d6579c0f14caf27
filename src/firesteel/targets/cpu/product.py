"""The loops of a matrix product, with the ops before and after it fused in.

An item of work is a block of rows by a panel of columns. For each stretch of the summed axes it
packs the panel, unless the thread has it already, and then goes through the rows a *band* at a time.
After the last stretch it computes the kernel's stores from the band's sums.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from firesteel.ir.access import Access, accesses_in, by_stride, footprint, largest_access, stride
from firesteel.ir.algebra import Substitution, flat_position
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, Poly, axis, hint, points_in, symbol
from firesteel.ir.kinds.contraction import PanelContraction, plain_load
from firesteel.ir.program import Store
from firesteel.ir.scalar import TRUE, Expr, load, rewrite, walk
from firesteel.targets.cpu.blocking import Shape, choose_blocking, deepest_panel
from firesteel.targets.cpu.blocks import (
    SPARE,
    Block,
    Lines,
    bound,
    cut,
    run_pointwise,
    scratch,
    start_of,
)
from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.loops import Nest, Ranges
from firesteel.targets.cpu.memory import CACHE_LINE
from firesteel.targets.cpu.multiply import (
    LINES_AHEAD,
    UNROLLING,
    Ahead,
    Operands,
    best_tile,
    multiply,
)
from firesteel.targets.cpu.plan import THREAD_WORK, Sharing
from firesteel.targets.cpu.point import Point
from firesteel.targets.cpu.runner import word

SHORTEST_RUN = 8  # of neighbouring terms, for rows to be read where they lie
_FIRST_SUM, _FIRST_TERM = symbol("first_sum", 0, 0), symbol("first_term", 0, 0)
_TOTAL = symbol("total", 0, 0)


def _indices(roots: Sequence[Expr]) -> list[Poly]:
    return [node.index for node in walk(roots) if isinstance(node.index, Poly)]


def _run_among(axes: Sequence[Atom], left: Expr) -> Atom | None:
    """The summed axis along which the left operand can be read where it lies."""
    if (read := plain_load(left)) is None:
        return None
    masked = frozenset().union(*(mask.axes for mask in read.args))
    runs = (a for a in axes if stride(read.index, a) == 1 and a not in masked)  # type: ignore[arg-type]
    return next((a for a in runs if len(axes) == 1 or hint(a.extent) >= SHORTEST_RUN), None)


class Product:
    def __init__(self, kernel: PanelContraction, device: Device) -> None:
        self.kernel, self.lanes, self.column = kernel, device.lanes, kernel.column
        stored = [(store.buffer, store.index) for store in kernel.stores]
        self.rows = by_stride(kernel.rows, stored)
        self.row = axis(SPARE + 1, points_in(self.rows))
        self.batch = Block(kernel.batch, dict.fromkeys(kernel.batch, 1))
        summed = by_stride(kernel.inner, accesses_in(kernel.right))
        deepest = deepest_panel(device, _run_among(summed, kernel.left) is None)
        pieces = max(-(-hint(points_in(summed)) // deepest), 1)
        self.depth = Block(summed, cut(summed, pieces, 16))
        (self.left,) = rewrite([kernel.left], Substitution(self.batch.place | self.depth.place))
        self.run = _run_among(self.depth.axes, self.left)
        # The panel follows the right operand's memory, as far as the run can be first or last.
        self.terms = self.depth.axes
        if self.run and self.run is not self.terms[-1]:
            self.terms = sorted(self.terms, key=lambda each: each is not self.run)
        self.taps = [each for each in self.terms if each is not self.run] if self.run else []
        self.keeps_panel = pieces == 1 and isinstance(points_in(summed), int)
        self._choose_blocks(device, stride(stored[0][1], self.column) != 1)

    def _choose_blocks(self, device: Device, is_transposed: bool) -> None:
        depth, lanes = self.depth.capacity, self.lanes
        sizes = [hint(points_in(each)) for each in (self.kernel.batch, self.rows, [self.column])]
        self.tile = best_tile(*sizes[1:], lanes)
        multiple = lanes if is_transposed and self.tile.height % 2 == 0 else 1
        shape = Shape(*sizes, hint(depth), not self.keeps_panel, not self.run, multiple)  # type: ignore[call-arg]
        self.blocking = blocking = choose_blocking(shape, self.tile, device)
        self.columns = Block([self.column], {self.column: blocking.width}, lanes)
        self.tile_width = self.tile.vectors * lanes
        self.strip = Block([self.column], {self.column: self.tile_width}, lanes, "strip")
        blocks = {**self.batch.lengths, self.column: blocking.width, self.row: blocking.rows}
        work = min(blocking.rows, sizes[1]) * min(blocking.width, sizes[2]) * hint(depth)
        self.sharing = Sharing(blocks, max(2 * THREAD_WORK // max(work, 1), 1))
        summed_rows = blocking.band if self.keeps_panel else blocking.rows
        most_taps = depth // min(hint(self.run.extent), SHORTEST_RUN) if self.taps else 1
        self.panel = scratch("panel", depth * blocking.width)
        self.sums = scratch("sums", summed_rows * blocking.width)
        self.starts = scratch("starts", blocking.band * most_taps, DType.int64)
        self.held = scratch("held", 1, DType.int64)  # the number of the panel that is packed
        # Packed rows, or else the zeros that a masked run is read from.
        self.band = scratch("band", depth if self.run else (depth + 16) * (blocking.band + 16))
        self.scratch = [self.panel, self.sums, self.starts, self.held, self.band]

    def prepare(self, point: Point) -> None:
        function = point.invocation.function
        point.store(self.held, 0, [point.index(-1)])
        point.clear(self.band)
        if not self.run:
            with function.loop(0, self.blocking.band) as row:
                start = function.offset(
                    point.address(self.band, 0), "float", row * point.index(self._band_steps[0])
                )
                function.store(word(point.address(self.starts, 0), row), start)

    def emit(self, point: Point, ranges: Ranges) -> None:
        function, band, (top, bottom) = (
            point.invocation.function,
            self.blocking.band,
            ranges[self.row],
        )
        assert bottom is not None
        point = self.columns.enter(self.batch.enter(point, ranges), ranges)
        ahead, is_empty = (
            function.array("i64", len(Ahead._fields)),
            point.index(points_in(self.kernel.inner)) <= 0,
        )
        with function.when(is_empty, rarely=True):
            point.clear(self.sums)
        with self._stretches(point) as (inner, is_first, is_last):
            with function.when(~is_empty & self._is_missing(inner, ranges)):
                self._pack_panel(inner)
            if not self._streams_more:
                self._next_panel(inner, is_last).store(ahead)
            with function.loop(top, bottom, band) as first:
                last = function.intrinsic("smin", first + band, bottom)
                offset = point.index(0) if self.keeps_panel else (first - top) * self.blocking.width
                rows = bound(inner, {_FIRST_SUM: offset})
                with function.when(~is_empty):
                    (self._list_rows if self.run else self._pack_rows)(rows, first, last)
                    if self._streams_more:
                        self._next_band(rows, last).store(ahead)
                    self._multiply(rows, last - first, ahead, (~is_first).cast("zext", "i64"))
                with function.when(is_last):
                    self._finish(rows, first, last)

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

    def _is_missing(self, point: Point, ranges: Ranges) -> Value:
        if not self.keeps_panel:
            return point.invocation.function.constant(True, "i1")
        number, held = point.index(0), point.load(self.held, 0)
        for each in (*self.kernel.batch, self.column):
            number = number * point.index(each.extent) + ranges[each][0]
        point.store(self.held, 0, [number])
        return held.ne(number)

    @contextmanager
    def _strips(self, point: Point) -> Iterator[tuple[Point, Value, Value]]:
        """Each tile's width of the panel: where it starts in that, and its length."""
        function, width = point.invocation.function, point.index(self.columns.size)
        with function.loop(0, width, self.tile_width) as offset:
            length = function.intrinsic("smin", width - offset, self.tile_width)
            start = offset + point.index(self.columns.starts.get(self.column, 0))
            strip = self.strip.enter(point, {self.column: (start, start + length)})
            yield (
                bound(strip, {_FIRST_TERM: offset * point.index(self.depth.capacity)}),
                offset,
                length,
            )

    def _pack_panel(self, point: Point) -> None:
        function = point.invocation.function
        place = Substitution(self.batch.place | self.depth.place | self.strip.place)
        (value,) = rewrite([self.kernel.right], place)
        index = _FIRST_TERM + flat_position(self.terms) * self.tile_width + self.strip.position
        with self._strips(point) as (strip, _, length):
            # Lanes past the last column are multiplied too, and must not hold slow subnormals.
            with function.when((length & self.lanes - 1).ne(0)):
                size = strip.index(self.depth.size * self.tile_width * 4)
                function.clear(strip.address(self.panel, _FIRST_TERM), size)
            axes = [*self.terms, *self.strip.axes]
            run_pointwise(strip, axes, [Store(self.panel, index, value)], self.lanes)

    def _list_rows(self, point: Point, first: Value, last: Value) -> None:
        """The address of each row's run, for each tap."""
        function, taps = point.invocation.function, points_in(self.taps)
        lines = Lines(self.rows, _indices([self.left]), self.blocking.band)
        (read,) = rewrite([plain_load(self.left)], Substitution({**lines.place, self.run: 0}))  # type: ignore[list-item,dict-item]
        mask, zeros = read.args[0] if read.args else TRUE, point.address(self.band, 0)

        def write(at: Point) -> None:
            start = at.address(read.attr, read.index) if read.op == "load" else zeros  # type: ignore[arg-type]
            entry = at.address(self.starts, lines.position * taps + flat_position(self.taps))
            function.store(entry, function.select(at.value(mask), start, zeros))

        with lines.over(point, first, last) as line:
            Nest([mask]).run(line, [*lines.axes, *self.taps], write)
        height, count = self.tile.height, point.index(taps)
        whole = function.binary("udiv", last - first + (height - 1), height) * height
        with function.loop((last - first) * count, whole * count) as entry:
            function.store(word(point.address(self.starts, 0), entry), zeros)

    @property
    def _lies_along_rows(self) -> bool:
        """Whether the left operand's memory runs along its rows, or has no long run of terms."""
        order = by_stride([*self.depth.axes, *self.rows], accesses_in(self.left))
        return not order or order[-1] in self.rows or hint(order[-1].extent) < SHORTEST_RUN

    @property
    def _band_steps(self) -> tuple[Index, Index]:
        """From row to row, and from term to term."""
        if self._lies_along_rows:
            return 1, -(-self.blocking.band // 16) * 16
        return self.depth.capacity + 16, 1

    def _pack_rows(self, point: Point, first: Value, last: Value) -> None:
        lines = Lines(self.rows, _indices([self.left]), self.blocking.band)
        (value,) = rewrite([self.left], Substitution(lines.place))
        row_step, step = self._band_steps
        store = Store(self.band, lines.position * row_step + self.depth.position * step, value)
        with lines.over(point, first, last) as line:
            run_pointwise(line, [*lines.axes, *self.depth.axes], [store], self.lanes)

    def _multiply(self, point: Point, rows: Value, ahead: Value, adds: Value) -> None:
        function, width, taps = point.invocation.function, self.tile_width, points_in(self.taps)
        length = self.run.extent if self.run else self.depth.size
        step = 1 if self.run else self._band_steps[1]
        is_run_last = not self.taps or self.run is self.terms[-1]
        steps = (length * width, width) if is_run_last else (width, taps * width)
        numbers = [point.index(n) for n in (taps, length, step, *steps, self.blocking.width)]
        with self._strips(point) as (strip, offset, columns):
            sums = function.offset(strip.address(self.sums, _FIRST_SUM), "float", offset)
            tables = strip.address(self.starts, 0), strip.address(self.panel, _FIRST_TERM), sums
            operands = Operands(*tables, ahead, rows, *numbers, adds)  # type: ignore[call-arg]
            multiply(self.lanes, self.tile, operands, columns, self.column.extent)

    def _finish(self, point: Point, first: Value, last: Value) -> None:
        epilogue = walk(self.kernel.roots, lambda node: node.op != "dot")
        indices = [*(node.index for node in epilogue), *(s.index for s in self.kernel.stores)]
        lines = Lines(self.rows, [i for i in indices if isinstance(i, Poly)], self.blocking.band)
        place = _FIRST_SUM + lines.position * self.blocking.width + self.columns.position
        finish = self.kernel.replacing({self.kernel.dots[0]: load(self.sums, _TOTAL)})
        in_band = Substitution(self.batch.place | self.columns.place | lines.place)
        in_band.equate(_TOTAL, place)
        with lines.over(point, first, last) as line:
            axes = [*lines.axes, *self.columns.axes]
            run_pointwise(line, axes, finish.rewritten(in_band).stores, self.lanes)

    @property
    def _streams_more(self) -> bool:
        """Whether it is the left operand that is worth fetching ahead."""
        reads = map(largest_access, (self.kernel.left, self.kernel.right))
        left, right = (footprint(*each) if each else 0 for each in reads)
        return left > 2 * right and bool(self.rows) and not self.taps

    def _next_panel(self, point: Point, is_last: Value) -> Ahead:
        corner, width = self.depth.corner | self.columns.corner, self.blocking.width
        stretched, length = [*self.depth.lengths.items()][-1]
        further = dict.fromkeys(corner, 0) | {self.column: corner[self.column] + width}
        deeper = corner | {stretched: corner[stretched] + length}
        read, rows = largest_access(self.kernel.right), self.blocking.rows
        a, b = (self._ahead(point, read, at, self.column, width, rows) for at in (further, deeper))
        return a._replace(address=point.invocation.function.select(is_last, a.address, b.address))

    def _next_band(self, point: Point, row: Value) -> Ahead:
        function, place, values = point.invocation.function, self.depth.corner, {}
        for each in reversed(self.rows):
            place[each], extent = start_of(each, "next"), point.index(each.extent)
            values[place[each]], row = (function.binary(op, row, extent) for op in ("urem", "udiv"))
        read, band = largest_access(self.kernel.left), self.blocking.band
        return self._ahead(bound(point, values), read, place, self.rows[-1], band, band)

    def _ahead(
        self,
        point: Point,
        read: Access | None,
        place: dict[Atom, Index],
        across: Atom,
        count: int,
        rows: int,
    ) -> Ahead:
        """An operand's block at `place`, to be fetched while so many rows are multiplied. It is a
        stretch of terms, for `count` points of `across`."""
        if read is None:
            return Ahead.nothing(point.address(self.sums, 0))
        (buffer, index), fastest = read, by_stride(self.kernel.inner, [read])[-1]
        apart, along = stride(index, across), stride(index, fastest)
        if apart is None or along is None:
            return Ahead.nothing(point.address(self.sums, 0))
        size, tiles = (
            buffer.dtype.size,
            rows * self.blocking.width // (self.tile.height * self.tile_width),
        )
        span, jump = (count, along) if apart == 1 else (self.depth.capacity, apart)
        start = point.address(buffer, Substitution(self.batch.place | place)(index))
        pace = min(-(-UNROLLING * count * size // max(tiles, 1)), LINES_AHEAD * CACHE_LINE)
        numbers = (point.index(n) for n in (span * size, span * size, (jump - span) * size, pace))
        return Ahead(start.cast("ptrtoint", "i64"), *numbers)
