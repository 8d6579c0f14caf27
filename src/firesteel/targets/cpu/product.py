"""The loops of a matrix product, with the ops before and after it fused in.

An item of work is a block of rows by a panel of columns. For each stretch of the summed axes it
packs the panel and adds its products to the block's sums. Then it computes the kernel's stores
from those. Packing and finishing are small pointwise kernels, made here and emitted as any other.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from firesteel.ir.access import by_stride, stride
from firesteel.ir.algebra import Substitution, dense_strides
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, axis, dot, hint, points_in, product, single_atom, symbol
from firesteel.ir.kinds.contraction import PanelContraction
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import load, rewrite, walk
from firesteel.schedule.loops import normalise
from firesteel.targets.cpu.builder import SCALAR, Value
from firesteel.targets.cpu.loops import Nest, Ranges
from firesteel.targets.cpu.multiply import TILE_ROWS, UNROLLING, multiplier, panel_vectors
from firesteel.targets.cpu.plan import Sharing
from firesteel.targets.cpu.point import Point
from firesteel.targets.cpu.pointwise import Pointwise

BLOCK_ROWS = 768  # the block's sums and the panel share the second-level cache
PANEL_DEPTH = 768
FEWEST_BLOCK_ROWS = 48
CACHE_LINE = 64  # bytes


class Block:
    """A box in some axes: one point of the first few, a stretch of the next, all of the rest."""

    def __init__(self, axes: Sequence[Atom], lengths: dict[Atom, int]) -> None:
        self.lengths = lengths
        self.axes: list[Atom] = []  # the box's own
        self.place: dict[Atom, Index] = {}  # each old axis in terms of those
        for old in axes:
            length, extent, start = lengths.get(old), old.extent, 0
            if length is not None:
                is_even = isinstance(old.extent, int) and old.extent % length == 0
                extent = length if is_even or length == 1 else _length(old, length)
                start = _start(old)  # type: ignore[assignment]
            if extent != 1:
                self.axes.append(axis(old.args[0], extent))
            self.place[old] = start + (0 if extent == 1 else self.axes[-1].index)
        extents = [each.extent for each in self.axes]
        self.size = product(extents)
        self.capacity = product(lengths.get(old, old.extent) for old in axes)
        self.position = dot([each.index for each in self.axes], dense_strides(extents))

    def enter(self, point: Point, ranges: Ranges) -> Point:
        atoms = dict(point.atoms)
        for old, length in self.lengths.items():
            start, stop = ranges[old]
            atoms[single_atom(_start(old))] = start  # type: ignore[index]
            if stop is not None:
                atoms[single_atom(_length(old, length))] = stop - start  # type: ignore[index]
        return Point(point.invocation, atoms)


def _start(old: Atom) -> Index:
    return symbol(f"start_{old}", 0, 0)


def _length(old: Atom, most: int) -> Index:
    return symbol(f"length_{old}", 1, most)


def _cut(axes: Sequence[Atom], pieces: int, multiple: int) -> dict[Atom, int]:
    """Block lengths that cut the axes into about this many equal pieces."""
    lengths: dict[Atom, int] = {}
    for each in axes:
        extent = max(hint(each.extent), 1)
        if pieces >= extent and each is not axes[-1]:
            lengths[each], pieces = 1, -(-pieces // extent)
            continue
        step = multiple if each is axes[-1] else 1
        lengths[each] = -(-extent // (pieces * step)) * step
        break
    return lengths


def _scratch(name: str, dtype: DType, size: Index) -> Buffer:
    return Buffer(name, name, dtype, "cpu", (size,), (1,))


class Product:
    def __init__(self, kernel: PanelContraction, lanes: int, threads: int) -> None:
        self.kernel, self.lanes, self.width = kernel, lanes, lanes * panel_vectors(lanes)
        self.column, (self.streamed, self.packed) = kernel.column, kernel.dots[0].args
        places = [(n.attr, n.index) for n in walk([self.packed]) if n.op == "load"]
        summed = by_stride(kernel.inner, places)  # type: ignore[arg-type]
        rows = [each for each in kernel.outer if each is not self.column]
        rows = by_stride(rows, [(store.buffer, store.index) for store in kernel.stores])
        self.rows = Block(rows, _cut(rows, self._row_blocks(rows, threads), TILE_ROWS))
        self.columns = Block([self.column], {self.column: self.width})
        depth = hint(points_in(summed))
        self.depth = Block(summed, _cut(summed, max(-(-depth // PANEL_DEPTH), 1), 16))
        self.sharing = Sharing({**self.rows.lengths, **self.columns.lengths}, 1)
        self.scratch = [
            _scratch("panel", DType.float32, self.depth.capacity * self.width),
            _scratch("sums", DType.float32, (self.rows.capacity + TILE_ROWS) * self.width),
            _scratch("row_offsets", DType.int64, self.rows.capacity + TILE_ROWS),
            _scratch("offsets", DType.int64, self.depth.capacity),
        ]

    def _row_blocks(self, rows: list[Atom], threads: int) -> int:
        height, panels = (hint(points_in(rows)), -(-hint(self.column.extent) // self.width))
        blocks = max(-(-height // BLOCK_ROWS), 1)
        while blocks * panels < 8 * threads and height >= (blocks + 1) * FEWEST_BLOCK_ROWS:
            is_even = blocks % threads == 0 or (
                blocks * panels % threads == 0 and hint(self.column.extent) % self.width == 0
            )
            if is_even:
                break
            blocks += 1
        return blocks

    def emit(self, point: Point, ranges: Ranges) -> None:
        function, (panel, sums, row_offsets, offsets) = point.invocation.function, self.scratch
        point = self.columns.enter(self.rows.enter(point, ranges), ranges)
        in_block = Substitution({**self.rows.place, **self.columns.place, **self.depth.place})
        (column,), place = self.columns.axes, self.streamed.index
        assert place is not None
        row_start = Substitution(dict.fromkeys(self.kernel.inner, 0))(place)
        self._fill(point, row_offsets, self.rows, in_block(row_start))
        self._repeat_last(point, row_offsets, self.rows.size)
        adds, ahead = function.variable(point.index(0)), self._next_panel(point)
        with self._stretches(point) as inner:
            self._fill(inner, offsets, self.depth, in_block(place - row_start))
            (packed,) = rewrite([self.packed], in_block)
            store = Store(panel, self.depth.position * self.width + column.index, packed)
            self._run(inner, [*self.depth.axes, column], [store])
            self._multiply(inner, adds.get(), ahead)
            adds.set(point.index(1))
        with function.when(adds.get().eq(0), rarely=True):  # a sum of nothing
            point.clear(sums)
        total = load(sums, self.rows.position * self.width + column.index)
        finish = self.kernel.rewritten(in_block, lambda n: total if n.op == "dot" else n)
        self._run(point, [*self.rows.axes, column], finish.stores)

    def prepare(self, point: Point) -> None:
        """Lanes past the last column are multiplied too, and must not hold slow subnormals."""
        if not isinstance(self.column.extent, int) or self.column.extent % self.lanes:
            point.clear(self.scratch[0])

    @contextmanager
    def _stretches(self, point: Point) -> Iterator[Point]:
        function, ranges = point.invocation.function, {}
        with ExitStack() as loops:
            everything = point.index(points_in(self.kernel.inner))
            loops.enter_context(function.when(everything > 0))
            for each, length in self.depth.lengths.items():
                extent = point.index(each.extent)
                start = loops.enter_context(function.loop(0, extent, length))
                ranges[each] = start, function.intrinsic("smin", start + length, extent)
            yield self.depth.enter(point, ranges)  # type: ignore[arg-type]

    def _run(self, point: Point, axes: Sequence[Atom], stores: Sequence[Store]) -> None:
        kernel = normalise(Kernel(tuple(axes), (), tuple(stores), ()))
        Pointwise(kernel, self.lanes).emit(replace(point, values={}), {})

    def _fill(self, point: Point, table: Buffer, block: Block, offset: Index) -> None:
        def write(at: Point) -> None:
            at.store(table, block.position, [at.index(offset)])

        Nest([]).run(point, block.axes, write)

    def _repeat_last(self, point: Point, table: Buffer, size: Index) -> None:
        function, last = point.invocation.function, point.load(table, size - 1)
        function.store(point.address(table, size), function.splat(last, TILE_ROWS))

    def _next_panel(self, point: Point) -> tuple[Value, Value]:
        """The multiplier's cursor and pace. Weights that lie row after row can come from memory
        for the next panel while this one is multiplied."""
        function, depth = point.invocation.function, points_in(self.kernel.inner)
        start, pace = point.invocation.parameters[self.scratch[0]], 0
        for node in walk([self.packed]):
            if node.op != "load" or node.index is None or node.children:
                continue
            if stride(node.index, self.column) == depth:
                corner = dict.fromkeys(self.kernel.inner, 0)
                following = Substitution({**corner, self.column: _start(self.column) + self.width})
                start = point.address(node.attr, following(node.index))
                tiles = -(-max(hint(self.rows.capacity), 1) // TILE_ROWS)
                pace = min(-(-UNROLLING * self.width * node.dtype.size // tiles), CACHE_LINE)
        return function.variable(start).address, point.index(pace)

    def _multiply(self, point: Point, adds: Value, ahead: tuple[Value, Value]) -> None:
        function, parameters = point.invocation.function, point.invocation.parameters
        panel, sums, row_offsets, offsets = (parameters[buffer] for buffer in self.scratch)
        rows, depth = point.index(self.rows.size), point.index(self.depth.size)
        matrix = parameters[self.streamed.attr]
        arguments = (matrix, row_offsets, rows, offsets, depth, panel, sums, adds, *ahead)
        most, extent = panel_vectors(self.lanes), self.column.extent
        needed = function.binary(
            "udiv", point.index(self.columns.size) + (self.lanes - 1), self.lanes
        )
        widths = set(range(1, most + 1))
        if isinstance(extent, int):
            widths = {
                -(-min(extent - start, self.width) // self.lanes)
                for start in range(0, extent, self.width)
            }
        for vectors in sorted(widths):
            with function.when(needed.eq(vectors)):
                function.call(
                    multiplier(function.module, self.lanes, vectors), "void", SCALAR, *arguments
                )
