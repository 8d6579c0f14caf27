"""A few rows times a weight, at the speed of memory.

A block of threads takes 8 columns, or a few times that, and its warps share out the depth. Each
group of four threads takes a column, and each thread a *run* of it: 16 bytes that go from memory to
its registers, and on to the matrix units. Those do not mind the order of a sum, so no weight passes
through shared memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from firesteel.ir.access import rate
from firesteel.ir.algebra import Substitution, floor_divide, minimum, modulo
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, hint
from firesteel.ir.kinds.contraction import VectorContraction
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import TRUE, Expr, cast, holds, load, rewrite
from firesteel.targets.cuda.body import Body, Write, writes_at
from firesteel.targets.cuda.geometry import WARP, WIDEST_ACCESS, Geometry, power_above
from firesteel.targets.cuda.loops import Loops
from firesteel.targets.cuda.matrix_units import has_matrix_units
from firesteel.targets.cuda.nvrtc import Chip
from firesteel.targets.cuda.operations import stored_as
from firesteel.targets.cuda.points import variable
from firesteel.targets.cuda.writer import Writer

GROUPS, QUAD = 8, 4  # of a warp's threads
WARPS = 8
LOADS_IN_FLIGHT = 8  # for each thread
MOST_WEIGHTS = 128  # that a thread widens in one turn, which bounds the size of the code
ENOUGH_BLOCKS = 1024  # with more, a block takes more columns, and the left operand is read less
LARGEST_SUMS = 24 << 10  # bytes


@dataclass(frozen=True)
class Shape:
    run: int
    tiles: int  # the columns that a thread takes
    runs_at_once: int


def shape_of(part: VectorContraction) -> Shape:
    depth, columns, dots = hint(part.depth.extent), hint(part.outer[1].extent), len(part.dots)
    weight = max(part.weights, key=lambda buffer: buffer.typical_bytes, default=None)
    size = weight.dtype.size if weight else part.left.dtype.size
    step = next((rate(i, part.depth) for buffer, i in part.loaded if buffer is weight), 1)
    if 0 < step <= 1:
        run = min(int(WIDEST_ACCESS / (step * size)), 32)
        is_wide = columns >= 2 * GROUPS * ENOUGH_BLOCKS or (
            hint(part.row.extent) > 4 and columns >= GROUPS * ENOUGH_BLOCKS // 2
        )
        tiles = 2 if is_wide else 1
    else:  # Its columns lie side by side, and a warp's should fill a sector of 32 bytes.
        run, tiles = 8, max(4 // size, 1)
    run, tiles = math.gcd(depth, 1 << max(run, 4).bit_length() - 1), math.gcd(columns, tiles)
    while tiles > 1 and _sums_bytes(part, tiles) > LARGEST_SUMS:
        tiles //= 2
    most = max(min(LOADS_IN_FLIGHT, MOST_WEIGHTS // run) // (dots * tiles), 1)
    steps = -(-depth // (run * QUAD * WARPS))
    return Shape(run, tiles, -(-steps // -(-steps // most)))


def _sums_bytes(part: VectorContraction, tiles: int) -> int:
    return 4 * WARPS * len(part.dots) * hint(part.row.extent) * GROUPS * tiles


class Products(Writer):
    def __init__(self, kernel: VectorContraction, chip: Chip, body: Body) -> None:
        self.body, self.threads = body, WARPS * WARP
        self.parts = [_Part(part, chip, self) for part in kernel.parts]
        self.blocks = sum(part.blocks for part in self.parts)
        self.counts = ()
        body.read_once.update(kernel.weights if kernel.has_steady_weights else ())
        self.shared_bytes = max(part.shared_bytes for part in self.parts)

    def write(self) -> None:
        body, first = self.body, 0
        body.line("const u32 thread = threadIdx.x, warp = thread / 32;")
        body.line("const u32 group = thread % 32 / 4, quarter = thread % 4;")
        for part in self.parts:
            with body.block(f"if (block >= {first} && block < {first + part.blocks})"):
                body.line(f"const u32 panel = block - {first};")
                part.write()
            first += part.blocks


class _Part:
    def __init__(self, kernel: VectorContraction, chip: Chip, writer: Writer) -> None:
        self.kernel, self.writer, self.body = kernel, writer, writer.body
        self.rows, self.columns, self.depth = (hint(each.extent) for each in kernel.axes)
        self.shape = shape = shape_of(kernel)
        self.dtype = kernel.left.dtype
        self.has_units = has_matrix_units(chip, self.dtype)
        self.width = GROUPS * shape.tiles
        self.blocks = -(-self.columns // self.width)
        self.panel = variable("panel", self.blocks)
        self.turns = -(-self.depth // (shape.run * QUAD * WARPS * shape.runs_at_once))
        self.is_staged = kernel.left.op != "load"
        staged_bytes = self.rows * self.depth * self.dtype.size * self.is_staged
        self.shared_bytes = _sums_bytes(kernel, shape.tiles) + staged_bytes
        self.left = kernel.left

    def write(self) -> None:
        body, kernel, shape = self.body, self.kernel, self.shape
        sums = f"[{len(kernel.dots)}][{shape.tiles}][{4 if self.has_units else self.rows}]"
        body.line(f"float sums{sums} = {{}};")
        runs = self._runs(0)
        if not kernel.has_steady_weights:
            body.line("await_inputs();")
        self._fetch(runs)
        if kernel.has_steady_weights:
            body.line("await_inputs();")
        writes = self._epilogue()
        body.fetch(root for write in writes for root in write.roots)
        if self.is_staged:
            self._stage_left()
        self._multiply(runs)
        if self.turns > 1:
            body.line("#pragma unroll 1")
            with body.block(f"for (int turn = 0; turn < {self.turns - 1}; ++turn)"):
                runs = self._runs(variable("turn", self.turns - 1) + 1)
                self._fetch(runs)
                self._multiply(runs)
        self._join()
        body.write(writes)

    def _runs(self, turn: Index) -> list[tuple[Index, Expr]]:
        """Where each of the thread's runs starts, and whether it exists."""
        shape, count = self.shape, self.depth // self.shape.run
        first = (turn * WARPS + variable("warp", WARPS)) * shape.runs_at_once
        numbers = [(first + n) * QUAD + variable("quarter", QUAD) for n in range(shape.runs_at_once)]
        return [(minimum(n, count - 1) * shape.run, holds(count - 1 - n)) for n in numbers]

    def _weights(self, start: Index) -> list[list[list[Expr]]]:
        """By dot, tile, and place in the run."""
        kernel, tiles = self.kernel, self.shape.tiles
        own = self.panel * GROUPS + variable("group", GROUPS)
        first = minimum(own, self.columns // tiles - 1) * tiles
        return [
            [self._run(each.args[1], kernel.outer[1], first + n, start) for n in range(tiles)]
            for each in kernel.dots
        ]

    def _run(self, operand: Expr, axis: object, at: Index, start: Index) -> list[Expr]:
        places = ({axis: at, self.kernel.depth: start + n} for n in range(self.shape.run))
        return [rewrite([operand], Substitution(place))[0] for place in places]  # type: ignore[arg-type]

    def _fetch(self, runs: Sequence[tuple[Index, Expr]]) -> None:
        self.fetched = [self._weights(start) for start, _ in runs]
        self.body.fetch(w for run in self.fetched for dot in run for tile in dot for w in tile)

    def _stage_left(self) -> None:
        """Each block works out all of it, into shared memory."""
        body, kernel, dtype = self.body, self.kernel, self.dtype
        staged = Buffer("staged", "staged", dtype, kernel.device, (self.rows * self.depth,), (1,))
        start = _sums_bytes(kernel, self.shape.tiles)
        body.share(staged, f"({stored_as(dtype)}*)(shared + {start})")
        rows = (kernel.row,) * (self.rows > 1)
        index = kernel.depth.index + (kernel.row.index * self.depth if rows else 0)
        prologue = Kernel(rows, kernel.inner, (Store(staged, index, kernel.left),), ())
        lanes = math.gcd(self.depth, WIDEST_ACCESS // dtype.size)
        team = self.writer.threads // power_above(self.rows)
        unroll = min(-(-self.depth // (lanes * team)), 4)
        geometry = Geometry(self.writer.threads, {kernel.depth: lanes}, unroll, team=team)
        with body.block(""):
            Loops(prologue, geometry, body).write_sweeps(fetches_ahead=True)
        body.line("__syncthreads();")
        self.left = load(staged, index)

    def _multiply(self, runs: Sequence[tuple[Index, Expr]]) -> None:
        for (start, exists), weights in zip(runs, self.fetched, strict=True):
            if self.has_units:
                self._multiply_in_units(start, exists, weights)
                continue
            with self.body.block(f"if ({self.body.value(exists)})"):
                self._multiply_plainly(start, weights)

    def _multiply_in_units(self, start: Index, exists: Expr, weights: list) -> None:
        body = self.body

        def words(run: Sequence[Expr]) -> list[str]:
            pairs = body.pairs(run)
            return pairs if exists is TRUE else [f"{body.value(exists)} ? {p} : 0" for p in pairs]

        rows = (minimum(variable("group", GROUPS) + n, self.rows - 1) for n in range(0, self.rows, 8))
        halves = [words(self._run(self.left, self.kernel.row, row, start)) for row in rows]
        upper, lower = (*halves, ["0"] * len(halves[0]))[:2]
        for d, tiles in enumerate(weights):
            for t, run in enumerate(map(words, tiles)):
                for n in range(0, len(run), 2):
                    operands = upper[n], lower[n], upper[n + 1], lower[n + 1], *run[n : n + 2]
                    body.line(f"mma_{self.dtype}(sums[{d}][{t}], {', '.join(operands)});")

    def _multiply_plainly(self, start: Index, weights: list) -> None:
        def widened(run: Sequence[Expr]) -> list[str]:
            return self.body.values([cast(each, DType.float32, loose=True) for each in run])

        rights = [[widened(run) for run in tiles] for tiles in weights]
        with self.writer.unrolled("row", self.rows) as row:
            lefts = widened(self._run(self.left, self.kernel.row, row, start))
            for d, tiles in enumerate(rights):
                for t, run in enumerate(tiles):
                    total = f"sums[{d}][{t}][row]"
                    for left, right in zip(lefts, run, strict=True):
                        self.body.line(f"{total} = fmaf({left}, {right}, {total});")

    def _join(self) -> None:
        """Each warp's sums go to shared memory, by row and column."""
        body, tiles, dots = self.body, self.shape.tiles, len(self.kernel.dots)
        body.line(f"auto joined = (float (*)[{dots}][{self.rows}][{self.width}])shared;")
        unrolled = self.writer.unrolled
        with unrolled("d", dots), unrolled("t", tiles):
            if self.has_units:
                with unrolled("n", 4), body.block(f"if (group + n / 2 * 8 < {self.rows})"):
                    place = f"[group + n / 2 * 8][(2 * quarter + n % 2) * {tiles} + t]"
                    body.line(f"joined[warp][d]{place} = sums[d][t][n];")
            else:
                with unrolled("row", self.rows):
                    body.line("const float sum = sum_of_quad(sums[d][t][row]);")
                    body.line(f"if (!quarter) joined[warp][d][row][group * {tiles} + t] = sum;")
        body.line("__syncthreads();")
        for number, (row, column, _) in enumerate(self._results()):
            for d in range(dots):
                place = f"[{d}][{body.index(row)}][{body.index(column)}]"
                terms = " + ".join(f"joined[{warp}]{place}" for warp in range(WARPS))
                body.line(f"const float dot{number}_{d} = {terms};")

    def _results(self) -> list[tuple[Index, Index, Expr]]:
        """The thread's rows and columns of the block, and whether each exists."""
        threads, results = self.writer.threads, []
        for first in range(0, self.rows * self.width, threads):
            place = variable("thread", threads) + first
            row, column = floor_divide(place, self.width), modulo(place, self.width)
            exists = holds(self.rows - 1 - row)
            exists &= holds(self.columns - 1 - self.panel * self.width - column)
            results.append((minimum(row, self.rows - 1), column, exists))
        return results

    def _epilogue(self) -> list[Write]:
        kernel, writes = self.kernel, []
        for number, (row, column, exists) in enumerate(self._results()):
            totals = {
                each: self.writer.named(f"dot{number}_{d}", each.dtype)
                for d, each in enumerate(kernel.dots)
            }
            at = {kernel.row: row, kernel.outer[1]: self.panel * self.width + column}
            writes += writes_at(kernel.stores, at, exists, totals)
        return writes
