"""A 3 x 3 convolution by Winograd's F(2, 3): 16 multiplications for 2 x 2 pixels, in place of 36.

Each 4 x 4 patch of the image, and each window of weights, is transformed to 16 *points* by sums and
halves alone. Each point is a matrix product over the channels, whose results are transformed back.
The sums would turn an infinity into NaN, so a result that is not finite is worked out directly.
"""

from collections.abc import Sequence

from firesteel.ir.access import accesses_in, by_stride, largest_access, stride
from firesteel.ir.algebra import Substitution, ceil_divide, flat_position, minimum, point_at
from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, axis, hint, points_in, symbol
from firesteel.ir.kinds.contraction import WinogradContraction
from firesteel.ir.program import Store
from firesteel.ir.scalar import Expr, load, rewrite, value_of
from firesteel.targets.cpu.blocking import ProductShape, choose_blocking
from firesteel.targets.cpu.blocks import (
    SPARE,
    Block,
    Lines,
    bound,
    cut,
    run_pointwise,
    scratch,
    unknown,
)
from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.loops import Nest, Ranges
from firesteel.targets.cpu.memory import LINE_FLOATS
from firesteel.targets.cpu.multiply import Operands, list_rows
from firesteel.targets.cpu.panels import Panels
from firesteel.targets.cpu.plan import Sharing
from firesteel.targets.cpu.point import Point

SIDE, POINTS = 4, 16
WIDEST = 128  # of a panel, each of whose columns has sums for every point
# Bytes for each channel of a stretch: its weights, patches and pixels, and as much to spare.
_CACHE_FOR_A_CHANNEL = 8 << 10
_CHANNELS_AT_ONCE = 16  # whose windows are packed before they are transformed

_WEIGHTS, _POINT, _TERM, _PIXEL_ROW = map(unknown, ("weights", "point", "term", "pixel_row"))
# A row of points is one row of a patch, plus or minus another.
_UPPER, _LOWER, _SIGN = unknown("upper"), unknown("lower"), symbol("sign", -1, 1)
_ROWS_OF_POINTS = {_UPPER: (0, 1, 2, 1), _LOWER: (2, 2, 1, 3), _SIGN: (-1, 1, -1, -1)}


def _of_pixels(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _of_weights(g: Sequence[Expr]) -> list[Expr]:
    return [g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]]


def _of_products(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


class Winograd:
    def __init__(self, kernel: WinogradContraction, device: Device) -> None:
        self.kernel, self.lanes = kernel, device.lanes
        self.image, self.y, self.x, column = kernel.outer
        self.channel, *self.window = kernel.inner
        halves = (axis(a.args[0], ceil_divide(a.extent, 2)) for a in (self.y, self.x))
        self.patches = [self.image, *halves]
        self.patch = axis(SPARE + 1, points_in(self.patches))  # They are shared out as one axis.
        count, columns = max(hint(self.patch.extent), 1), hint(column.extent)
        shape = ProductShape(1, count, columns, WIDEST, keeps_panel=True, packs_rows=True)
        tile, width, rows, self.band, setup = choose_blocking(shape, device)
        self.panels = Panels(column, width, tile, self.lanes)
        self.sharing = Sharing({column: width, self.patch: rows}, 1, setup)
        deepest = device.cache_bytes // _CACHE_FOR_A_CHANNEL
        self.depth = Block([self.channel], cut([self.channel], deepest, _CHANNELS_AT_ONCE))
        # With one band, no weight is needed twice.
        self.keeps_weights = count > self.band or not isinstance(self.patch.extent, int)
        self._lay_out_scratch()

    def _lay_out_scratch(self) -> None:
        """Points lie a line more than their size apart, so that they share no set of the cache."""
        width, depth = self.panels.width, self.depth.capacity
        self.row_step = depth + LINE_FLOATS
        self.weights_step, self.patches_step, self.sums_step = (
            size + LINE_FLOATS
            for size in (depth * width, self.band * self.row_step, self.band * width)
        )
        stretches = ceil_divide(self.channel.extent, depth) if self.keeps_weights else 1
        self.windows = scratch("windows", _CHANNELS_AT_ONCE * 9 * self.panels.strip_width)
        self.weights = scratch("weights", stretches * POINTS * self.weights_step)
        self.points = scratch("points", SIDE * self.patches_step)  # one row of each patch's
        self.sums = scratch("sums", POINTS * self.sums_step)
        self.pixels = scratch("pixels", 2 * self.band * width)  # one row of each patch's results
        self.starts = scratch("starts", self.band + LINE_FLOATS, DType.int64)
        own = self.windows, self.points, self.sums, self.pixels, self.starts, self.weights
        self.scratch = [*self.panels.scratch, *own]

    def prepare(self, point: Point) -> None:
        self.panels.forget(point)
        point.clear(self.points)

    def emit(self, point: Point, ranges: Ranges) -> None:
        function, (top, bottom) = point.invocation.function, ranges[self.patch]
        assert bottom is not None
        point, channels = self.panels.columns.enter(point, ranges), point.index(self.channel.extent)
        depth, is_new = self.depth.capacity, self.panels.is_new(point, ranges)
        with function.loop(top, bottom, self.band) as first:
            last = function.intrinsic("smin", first + self.band, bottom)
            is_fresh = is_new & first.eq(top)
            with function.loop(0, channels, depth) as start:
                stop = function.intrinsic("smin", start + depth, channels)
                stretch = self.depth.enter(point, {self.channel: (start, stop)})
                number = function.binary("udiv", start, depth) * self.keeps_weights
                stretch = bound(stretch, {_WEIGHTS: number * (POINTS * self.weights_step)})
                with function.when(is_fresh), self.panels.strips(stretch) as strip:
                    self._transform_weights(strip, start, stop)
                with function.loop(0, SIDE) as row:
                    self._transform_patches(stretch, row, first, last)
                    with function.loop(0, SIDE) as n:
                        at = bound(stretch, {_POINT: row * SIDE + n})
                        self._look_ahead(at, is_fresh, stop >= channels)
                        self._multiply(at, n, last - first, start)
            with function.loop(0, 2) as row:
                self._finish(bound(point, {_PIXEL_ROW: row}), first, last)

    def _transform_weights(self, strip: Point, start: Value, stop: Value) -> None:
        function, panels, right = strip.invocation.function, self.panels, self.kernel.right
        some = Block([self.channel], {self.channel: _CHANNELS_AT_ONCE}, name="some")
        # Windows are packed as they lie, even where a gradient has turned them around.
        is_turned = any(
            hint(stride(index, self.window[0]) or 0) < 0 for _, index in accesses_in(right)
        )
        turned = {each: 2 - each.index for each in self.window if is_turned}
        (value,) = rewrite([right], Substitution(some.place | turned))
        terms = by_stride([*some.axes, *self.window], accesses_in(value))

        def weight(y: int, x: int) -> Expr:
            tap: dict[Atom, Index] = dict(
                zip(self.window, (2 - y, 2 - x) if is_turned else (y, x), strict=True)
            )
            term = Substitution(tap)(flat_position(terms))
            return load(self.windows, term * panels.strip_width + panels.strip.position)

        down = [_of_weights([weight(y, x) for y in range(3)]) for x in range(3)]
        points = [each for row in zip(*down, strict=True) for each in _of_weights(row)]
        channel = some.place[self.channel] - self.depth.corner[self.channel]
        place = _WEIGHTS + panels.offset * self.depth.capacity + panels.strip.position
        place += channel * panels.strip_width
        stores = [
            Store(self.weights, place + n * self.weights_step, p) for n, p in enumerate(points)
        ]
        with function.loop(start, stop, _CHANNELS_AT_ONCE) as first:
            last = function.intrinsic("smin", first + _CHANNELS_AT_ONCE, stop)
            inner = some.enter(strip, {self.channel: (first, last)})
            panels.pack(inner, value, terms, self.windows, 0)
            run_pointwise(inner, [*some.axes, *panels.strip.axes], stores, self.lanes)

    def _lines(self) -> Lines:
        apart = [each.index for each in self.patches]
        return Lines(self.patches, apart, self.band)

    def _transform_patches(self, point: Point, row: Value, first: Value, last: Value) -> None:
        function, lines = point.invocation.function, self._lines()
        image, top, left = (lines.place[each] for each in self.patches)

        def pixel(down: Index, across: Index) -> Expr:
            place = self.depth.place | {self.image: image}
            for each, tap, half, n in zip(
                (self.y, self.x), self.window, (top, left), (down, across), strict=True
            ):
                # The fourth pixel is the last under the second window, which may not exist.
                place[tap] = minimum(n, 2)
                place[each] = minimum(2 * half + n - place[tap], each.extent - 1)
            return rewrite([self.kernel.left], Substitution(place))[0]

        sign = value_of(_SIGN, DType.float32)
        points = _of_pixels([pixel(_UPPER, x) + pixel(_LOWER, x) * sign for x in range(SIDE)])
        place = lines.position * self.row_step + self.depth.position
        stores = [
            Store(self.points, place + n * self.patches_step, p) for n, p in enumerate(points)
        ]
        values = {
            each: function.emit(f"extractelement {function.vector(table, 'i64')}, {row}", "i64")
            for each, table in _ROWS_OF_POINTS.items()
        }
        with lines.over(bound(point, values), first, last) as line:
            run_pointwise(line, [*lines.axes, *self.depth.axes], stores, self.lanes)

    def _look_ahead(self, point: Point, is_fresh: Value, is_last: Value) -> None:
        """The next point's weights, or a part of those that are to be transformed next."""
        function, panels, depth = point.invocation.function, self.panels, self.depth.capacity
        ahead, column = panels.lookahead(point), panels.column
        ahead.begin()
        with function.when(~is_fresh):
            following = point.index(_WEIGHTS + (_POINT + 1) * self.weights_step)
            following = function.select(is_last & point.index(_POINT).eq(POINTS - 1), 0, following)
            start = function.offset(point.address(self.weights, 0), "float", following)
            ahead.add_span(start, point.index(4 * self.weights_step))
        if right := largest_access(self.kernel.right):
            here = self.depth.corner | panels.columns.corner | dict.fromkeys(self.window, 0)
            sides = {column: panels.width, by_stride(self.kernel.inner, [right])[-1]: 9 * depth}
            deeper = {self.channel: here[self.channel] + depth}
            further = {self.channel: 0, column: here[column] + panels.width}
            for condition, corner in (~is_last, deeper), (is_last, further):
                with function.when(is_fresh & condition):
                    part = [point.index(_POINT), point.index(POINTS)]
                    ahead.add(point, right, here | corner, sides, part)

    def _multiply(self, point: Point, across: Value, rows: Value, start: Value) -> None:
        function, starts = point.invocation.function, point.address(self.starts, 0)
        patches = function.offset(
            point.address(self.points, 0), "float", across * self.patches_step
        )
        list_rows(starts, patches, point.index(self.row_step), point.index(self.band))
        operands = Operands(
            starts=starts,
            panel=point.address(self.weights, _WEIGHTS + _POINT * self.weights_step),
            sums=point.address(self.sums, _POINT * self.sums_step),
            ahead=self.panels.lookahead(point).words,
            rows=rows,
            runs=point.index(1),
            length=point.index(self.depth.size),
            step=point.index(1),
            run_step=point.index(0),
            panel_step=point.index(self.panels.strip_width),
            sums_step=point.index(self.panels.width),
            adds=start,
        )
        self.panels.multiply(point, operands, self.depth.capacity)

    def _finish(self, point: Point, first: Value, last: Value) -> None:
        """For the upper row of each patch's results, or the lower."""
        function, lines, width = point.invocation.function, self._lines(), self.panels.width
        columns, patch = self.panels.columns, axis(SPARE, unknown("patches", self.band))
        sign = value_of(1 - 2 * _PIXEL_ROW, DType.float32)

        def product(y: int, x: int) -> Expr:
            start = ((_PIXEL_ROW + y) * SIDE + x) * self.sums_step
            return load(self.sums, start + patch.index * width + columns.position)

        down = [product(0, x) + (product(1, x) + product(2, x)) * sign for x in range(SIDE)]
        places = [(2 * patch.index + n) * width + columns.position for n in range(2)]
        stores = [
            Store(self.pixels, *each) for each in zip(places, _of_products(down), strict=True)
        ]
        run_pointwise(
            bound(point, {patch.extent: last - first}), [patch, *columns.axes], stores, self.lanes
        )

        image, top, left = (lines.corner[each] for each in self.patches)
        along = axis(SPARE, minimum(2 * lines.length, self.x.extent - 2 * left))
        place = {self.image: image, self.y: 2 * top + _PIXEL_ROW, self.x: 2 * left + along.index}
        result = load(self.pixels, (2 * lines.offset + along.index) * width + columns.position)
        place |= columns.place
        with (
            lines.over(point, first, last) as line,
            function.when(line.index(self.y.extent - place[self.y]) > 0),
        ):
            axes = [along, *columns.axes]
            Nest([], axes[-1], self.lanes).run(line, axes, lambda at: self._mend(at, result, place))
            run_pointwise(line, axes, self.kernel.finished(result, place), self.lanes)

    def _mend(self, point: Point, result: Expr, place: dict[Atom, Index]) -> None:
        """Once every lane's sum is NaN, no term can change it."""
        function, value, summed = point.invocation.function, point.value(result), self.kernel.inner
        exists = function.constant(True, "i1") if point.tail is None else point.tail
        is_spoilt = (value - value).ne(0) & exists
        with function.when(function.any(is_spoilt), rarely=True):
            total = function.variable(function.constant(0, "float", self.lanes))
            count = function.variable(point.index(0))
            term = Substitution(place | point_at([*self.window, self.channel], _TERM))
            factors = rewrite(self.kernel.dots[0].args, term)
            with function.repeat() as leave_if:
                at = bound(point, {_TERM: count.get()})
                total.set(function.intrinsic("fmuladd", *map(at.value, factors), total.get()))
                count.set(count.get() + 1)
                leave_if(count.get() >= point.index(points_in(summed)))
                leave_if(~function.any(total.get().eq(total.get()) & is_spoilt))
            assert result.index is not None
            point.store(self.pixels, result.index, [function.select(is_spoilt, total.get(), value)])
