"""A few rows times a weight, at the speed of memory.

A thread takes *runs* of a column: 16 bytes that go from memory to its registers, and are widened
there. It starts all the loads of a turn before it uses any. Blocks of threads are many and short,
so that the multiprocessors stay evenly loaded to the end.

With one or two rows, a whole warp goes along a column, and reads 512 bytes in a piece. With more,
four threads do, as the matrix units want. Those do not mind the order of a sum, so no weight passes
through shared memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from firesteel.ir.algebra import Substitution, floor_divide, minimum, modulo
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, evaluate, hint, nested_atoms
from firesteel.ir.kinds.contraction import VectorContraction
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import TRUE, Expr, cast, const, holds, load, rewrite
from firesteel.targets.cuda.body import Body, Write, writes_at
from firesteel.targets.cuda.geometry import WARP, WIDEST_ACCESS, Geometry, power_above
from firesteel.targets.cuda.loops import Loops
from firesteel.targets.cuda.matrix_units import has_matrix_units
from firesteel.targets.cuda.nvrtc import Chip
from firesteel.targets.cuda.operations import stored_as
from firesteel.targets.cuda.points import variable
from firesteel.targets.cuda.writer import Writer

WARPS, QUAD, UNIT_ROWS = 8, 4, 8
MOST_PLAIN_ROWS = 2
MOST_SHARERS = 4
LOADS_IN_FLIGHT = 8  # for each thread
LARGE = 48 << 20  # bytes of wide weights, for which half as many threads have twice the loads
MOST_WEIGHTS = 128  # that a thread widens in one turn, which bounds the size of the code
FEWEST_BLOCKS, MANY_BLOCKS = 256, 1024
LARGEST_SUMS = 24 << 10  # bytes of shared memory
RESIDENT_BLOCKS = 4


@dataclass(frozen=True)
class BlockShape:
    uses_units: bool
    run: int  # weights
    lanes: int  # the threads of a warp that go along one column
    sharers: int  # the warps that do
    tiles: int  # the neighbouring columns that a thread takes
    runs_at_once: int

    @property
    def width(self) -> int:
        """The columns of a block."""
        return WARP // self.lanes * self.tiles * WARPS // self.sharers


def shape_of(part: VectorContraction, chip: Chip, loads_in_flight: int) -> BlockShape:
    (rows, columns, depth), dots = (hint(each.extent) for each in part.axes), len(part.dots)
    weight = max(part.weights, key=lambda buffer: buffer.typical_bytes, default=None)
    size = weight.dtype.size if weight else part.left.dtype.size
    step = next((_mean_step(i, part.depth) for buffer, i in part.loaded if buffer is weight), 1)
    is_along_depth = step <= 1
    uses_units = has_matrix_units(chip, part.left.dtype)
    uses_units &= rows > MOST_PLAIN_ROWS or not is_along_depth
    run = min(int(WIDEST_ACCESS / (step * size)), 32) if is_along_depth else 8
    run = math.gcd(depth, 1 << max(run, 4).bit_length() - 1)
    lanes = WARP if is_along_depth and not uses_units else QUAD
    if lanes == WARP:
        tiles = max(2 // dots, 1)
    elif is_along_depth:
        tiles = 1 + (columns * rows >= 2 * UNIT_ROWS * MANY_BLOCKS * 2)
    else:  # Its columns lie side by side, and a warp's should fill a sector of 32 bytes.
        tiles = max(4 // size, 1)
    tiles = math.gcd(columns, tiles)
    while tiles > 1 and 4 * WARPS * dots * rows * WARP // lanes * tiles > LARGEST_SUMS:
        tiles //= 2
    most = max(min(loads_in_flight, MOST_WEIGHTS // run) // (dots * tiles), 1)
    steps, sharers = -(-depth // (run * lanes)), WARPS
    if lanes == WARP:  # As few as need only one turn, unless that leaves the device idle.
        sharers = min(power_above(steps / most), MOST_SHARERS)
        is_ample = columns * sharers >= 2 * MANY_BLOCKS * WARPS * tiles
        if part.left.op != "load" and size == 1 and is_ample:  # Each block repeats the prologue.
            sharers = max(sharers // 2, 1)
        wanted = power_above(FEWEST_BLOCKS * WARPS * tiles / columns)
        sharers = max(sharers, min(wanted, power_above(steps), WARPS))
    steps = -(-steps // sharers)
    return BlockShape(uses_units, run, lanes, sharers, tiles, -(-steps // -(-steps // most)))


def _mean_step(index: Index, along: Atom) -> float:
    """A half, where two weights share a byte."""
    start = {atom: 0 for atom in nested_atoms(index) if atom.kind in ("axis", "value")}
    length = hint(along.extent)
    return (abs(evaluate(index, start | {along: length - 1}) - evaluate(index, start)) + 1) / length


class Products(Writer):
    def __init__(self, kernel: VectorContraction, chip: Chip, body: Body) -> None:
        self.body, self.threads, self.counts = body, WARPS * WARP, ()
        rows, weights = hint(kernel.row.extent), kernel.weights
        is_large = sum(each.typical_bytes for each in weights if each.dtype.size > 1) >= LARGE
        loads = LOADS_IN_FLIGHT * (2 if is_large and rows == 1 else 1)
        self.parts = [_Part(part, shape_of(part, chip, loads), self) for part in kernel.parts]
        self.blocks = sum(part.blocks for part in self.parts)
        self.shared_bytes = max(part.shared_bytes for part in self.parts)
        self.resident_blocks = RESIDENT_BLOCKS * LOADS_IN_FLIGHT // loads
        self.resident_blocks -= (rows > 1) + (rows > UNIT_ROWS)
        body.read_once.update(kernel.weights)

    def write(self) -> None:
        body, first = self.body, 0
        body.line("const u32 thread = threadIdx.x, warp = thread / 32;")
        for part in self.parts:
            with body.block(f"if (block >= {first} && block < {first + part.blocks})"):
                body.line(f"const u32 own = block - {first};")
                part.write()
            first += part.blocks


@dataclass(frozen=True)
class _Step:
    """One run of each of a thread's columns."""

    start: Index  # along the depth
    exists: Expr
    weights: dict[str, list[Expr]]  # by the C of the sums that they go to


class _Part:
    def __init__(self, kernel: VectorContraction, shape: BlockShape, writer: Writer) -> None:
        self.kernel, self.shape, self.writer, self.body = kernel, shape, writer, writer.body
        self.rows, self.columns, self.depth = (hint(each.extent) for each in kernel.axes)
        self.left, self.dtype = kernel.left, kernel.left.dtype
        self.blocks = -(-self.columns // shape.width)
        self.first_column = variable("own", self.blocks) * shape.width
        self.sums_bytes = -(-shape.sharers * len(kernel.dots) * self.rows * shape.width // 4) * 16
        self.is_staged = kernel.left.op != "load"
        staged_bytes = self.rows * self.depth * self.dtype.size
        self.shared_bytes = self.sums_bytes + staged_bytes * self.is_staged

    def write(self) -> None:
        body, kernel, shape = self.body, self.kernel, self.shape
        body.line(f"const u32 lane = thread % {shape.lanes}, sharer = warp % {shape.sharers};")
        in_warp = f"thread % 32 / {shape.lanes}"
        body.line(f"const u32 group = warp / {shape.sharers} * {WARP // shape.lanes} + {in_warp};")
        sums = f"[{len(kernel.dots)}][{shape.tiles}][{4 if shape.uses_units else self.rows}]"
        body.line(f"float sums{sums} = {{}};")
        if not kernel.has_steady_weights:
            body.line("await_inputs();")
        steps = self._fetch(0)
        if kernel.has_steady_weights:
            body.line("await_inputs();")
        writes = self._epilogue()
        body.fetch(root for write in writes for root in write.roots)
        if self.is_staged:
            self._stage_left()
        self._multiply(steps)
        in_a_turn = shape.run * shape.lanes * shape.sharers * shape.runs_at_once
        if more := -(-self.depth // in_a_turn) - 1:
            body.line("#pragma unroll 1")
            with body.block(f"for (int turn = 0; turn < {more}; ++turn)"):
                self._multiply(self._fetch(variable("turn", more) + 1))
        # Any sooner, the next kernel's blocks would crowd the multiprocessors that end first.
        body.line("admit_next();")
        self._join()
        body.write(writes)

    def _fetch(self, turn: Index) -> list[_Step]:
        kernel, shape, runs = self.kernel, self.shape, self.depth // self.shape.run
        group = floor_divide(self.first_column, shape.tiles)
        group += variable("group", shape.width // shape.tiles)
        column = minimum(group, self.columns // shape.tiles - 1) * shape.tiles
        first = (turn * shape.sharers + variable("sharer", shape.sharers)) * shape.runs_at_once
        steps = []
        for n in range(shape.runs_at_once):
            number = (first + n) * shape.lanes + variable("lane", shape.lanes)
            start = minimum(number, runs - 1) * shape.run
            weights = {
                f"sums[{d}][{t}]": self._run(each.args[1], kernel.outer[1], column + t, start)
                for d, each in enumerate(kernel.dots)
                for t in range(shape.tiles)
            }
            steps.append(_Step(start, holds(runs - 1 - number), weights))
        self.body.fetch(each for step in steps for run in step.weights.values() for each in run)
        return steps

    def _run(self, operand: Expr, axis: Atom, at: Index, start: Index) -> list[Expr]:
        places = ({axis: at, self.kernel.depth: start + n} for n in range(self.shape.run))
        return [rewrite([operand], Substitution(place))[0] for place in places]

    def _stage_left(self) -> None:
        """Each block works out all of it, into shared memory."""
        body, kernel, dtype = self.body, self.kernel, self.dtype
        staged = Buffer("staged", "staged", dtype, kernel.device, (self.rows * self.depth,), (1,))
        body.share(staged, f"({stored_as(dtype)}*)(shared + {self.sums_bytes})")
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

    def _multiply(self, steps: Sequence[_Step]) -> None:
        for step in steps:
            (self._multiply_in_units if self.shape.uses_units else self._multiply_plainly)(step)

    def _multiply_in_units(self, step: _Step) -> None:
        body, group = self.body, variable("group", UNIT_ROWS)

        def words(run: Sequence[Expr]) -> list[str]:
            pairs, exists = body.pairs(run), body.value(step.exists)
            return pairs if step.exists is TRUE else [f"{exists} ? {each} : 0" for each in pairs]

        rows = (minimum(group + n, self.rows - 1) for n in range(0, self.rows, UNIT_ROWS))
        halves = [words(self._run(self.left, self.kernel.row, row, step.start)) for row in rows]
        upper, lower = (*halves, ["0"] * len(halves[0]))[:2]
        for sums, run in step.weights.items():
            weights = words(run)
            for n in range(0, len(weights), 2):
                operands = upper[n], lower[n], upper[n + 1], lower[n + 1], *weights[n : n + 2]
                body.line(f"mma_{self.dtype}({sums}, {', '.join(operands)});")

    def _multiply_plainly(self, step: _Step) -> None:
        body, runs = self.body, {sums: _unscaled(run) for sums, run in step.weights.items()}
        rights = {sums: body.values(run) for sums, (run, _) in runs.items()}
        with self.writer.unrolled("row", self.rows) as row:
            lefts = body.values(_widened(self._run(self.left, self.kernel.row, row, step.start)))
            for sums, (_, scale) in runs.items():
                (left, right), *pairs = zip(lefts, rights[sums], strict=True)
                total = body.declare("float", f"{left} * {right}")
                for left, right in pairs:
                    body.line(f"{total} = fmaf({left}, {right}, {total});")
                total = f"fmaf({total}, {body.value(scale)}, {sums}[row])"
                body.line(f"if ({body.value(step.exists)}) {sums}[row] = {total};")

    def _join(self) -> None:
        """Each warp's sums go to shared memory, by row and column, and then each thread has one."""
        body, shape, dots = self.body, self.shape, len(self.kernel.dots)
        unrolled = self.writer.unrolled
        body.line(f"auto joined = (float (*)[{dots}][{self.rows}][{shape.width}])shared;")
        count = 4 if shape.uses_units else self.rows
        with unrolled("d", dots), unrolled("t", shape.tiles), unrolled("n", count):
            if shape.uses_units:
                row, column = "group + n / 2 * 8", "(2 * lane + n % 2)"
                is_own, total = f"{row} < {self.rows}", "sums[d][t][n]"
            else:
                row, column = "n", "group"
                is_own = "!lane"
                total = body.declare("float", f"sum_of<{shape.lanes}>(sums[d][t][n])")
            body.line(
                f"if ({is_own}) joined[sharer][d][{row}][{column} * {shape.tiles} + t] = {total};"
            )
        body.line("__syncthreads();")
        for number, (at_row, at_column, _) in enumerate(self._results()):
            for d in range(dots):
                place = f"[{d}][{body.index(at_row)}][{body.index(at_column)}]"
                terms = " + ".join(f"joined[{sharer}]{place}" for sharer in range(shape.sharers))
                body.line(f"const float dot{number}_{d} = {terms};")

    def _results(self) -> Iterator[tuple[Index, Index, Expr]]:
        """The thread's rows and columns of the block, and whether each exists."""
        threads, width = self.writer.threads, self.shape.width
        for first in range(0, self.rows * width, threads):
            place = variable("thread", threads) + first
            row, column = floor_divide(place, width), modulo(place, width)
            exists = holds(self.rows - 1 - row) & holds(
                self.columns - 1 - self.first_column - column
            )
            yield minimum(row, self.rows - 1), column, exists

    def _epilogue(self) -> list[Write]:
        kernel, writes = self.kernel, []
        for number, (row, column, exists) in enumerate(self._results()):
            totals = {
                each: self.writer.named(f"dot{number}_{d}", each.dtype)
                for d, each in enumerate(kernel.dots)
            }
            at = {kernel.row: row, kernel.outer[1]: self.first_column + column}
            writes += writes_at(kernel.stores, at, exists, totals)
        return writes


def _widened(run: Sequence[Expr]) -> list[Expr]:
    return [cast(each, DType.float32, loose=True) for each in run]


def _unscaled(run: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """The weights in float32, without a scale that they all have, and that scale."""
    wide = _widened(run)
    for side in (1, 0) if all(each.op == "mul" for each in wide) else ():
        if len(scales := {each.args[side] for each in wide}) == 1:
            return [each.args[1 - side] for each in wide], scales.pop()
    return wide, const(1, DType.float32)
