"""A few rows times a weight, at the speed of memory.

A block of threads takes some *panels* of 8 columns, and its warps share out the depth. Each group of
four threads takes a column, and each thread a *run* of it: 16 bytes that go from memory to its
registers, and on to the matrix units. Those do not mind the order of a sum, so no weight passes
through shared memory. Warps meet only once, at the end.

Starting and ending take as long as reading many megabytes. So all blocks run at once, on half of the
registers, and the next kernel fetches its first weights into the other half while this one ends.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from firesteel.ir.algebra import Substitution, floor_divide, minimum, modulo
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Atom, Index, evaluate, hint, nested_atoms
from firesteel.ir.kinds.contraction import VectorContraction
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import TRUE, Expr, cast, holds, load, rewrite, walk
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
BLOCKS_AT_ONCE, RESIDENT_BLOCKS = 2, 4  # on a multiprocessor: of one kernel, and of two
LOADS_IN_FLIGHT = 8  # for each thread
MOST_WEIGHTS = 128  # that a thread widens in one turn, which bounds the size of the code
LARGEST_STAGED, LARGEST_SUMS = 32 << 10, 16 << 10  # bytes of shared memory
LAST_TURNS = 1  # with this many to go, the next kernel may start


@dataclass(frozen=True)
class Shape:
    run: int
    tiles: int  # the neighbouring columns that a thread takes
    runs_at_once: int
    is_staged: bool  # whether the left operand goes through shared memory


def shape_of(part: VectorContraction) -> Shape:
    rows, columns, depth = (hint(each.extent) for each in part.axes)
    dots, left = len(part.dots), part.left.dtype.size
    is_staged = part.left.op != "load" or rows * depth * left <= LARGEST_STAGED
    weight = max(part.weights, key=lambda buffer: buffer.typical_bytes, default=None)
    size = weight.dtype.size if weight else left
    step = next((_mean_step(i, part.depth) for buffer, i in part.loaded if buffer is weight), 1)
    if step <= 1:
        run, tiles = min(int(WIDEST_ACCESS / (step * size)), 32), 1 if is_staged else 2
    else:  # Its columns lie side by side, and a warp's should fill a sector of 32 bytes.
        run, tiles = 8, max(4 // size, 1)
    run, tiles = math.gcd(depth, 1 << max(run, 4).bit_length() - 1), math.gcd(columns, tiles)
    while tiles > 1 and _sums_bytes(part, tiles) > LARGEST_SUMS:
        tiles //= 2
    loads = dots * tiles + (0 if is_staged else -(-rows // GROUPS) * run * left // WIDEST_ACCESS)
    most = max(min(LOADS_IN_FLIGHT // loads, MOST_WEIGHTS // (run * dots * tiles)), 1)
    steps = -(-depth // (run * QUAD * WARPS))
    return Shape(run, tiles, -(-steps // -(-steps // most)), is_staged)


def _mean_step(index: Index, along: Atom) -> float:
    """A half, where two weights share a byte."""
    start = {atom: 0 for atom in nested_atoms(index) if atom.kind in ("axis", "value")}
    length = hint(along.extent)
    return (abs(evaluate(index, start | {along: length - 1}) - evaluate(index, start)) + 1) / length


def _sums_bytes(part: VectorContraction, tiles: int) -> int:
    """For one panel."""
    return 4 * WARPS * len(part.dots) * hint(part.row.extent) * GROUPS * tiles


class Products(Writer):
    def __init__(self, kernel: VectorContraction, chip: Chip, body: Body) -> None:
        self.body, self.threads, self.counts = body, WARPS * WARP, ()
        self.parts = [_Part(part, chip, self) for part in kernel.parts]
        for share in count(1):
            for part in self.parts:
                part.take(share)
            self.blocks = sum(part.blocks for part in self.parts)
            is_one_wave = self.blocks <= BLOCKS_AT_ONCE * chip.multiprocessors
            if is_one_wave or all(part.is_full for part in self.parts):
                break
        self.shared_bytes = max(part.shared_bytes for part in self.parts)
        is_light = all(part.shape.is_staged and part.has_units for part in self.parts)
        self.resident_blocks = RESIDENT_BLOCKS if is_light else BLOCKS_AT_ONCE
        body.read_once.update(kernel.weights)

    def write(self) -> None:
        body, first = self.body, 0
        body.line("const u32 thread = threadIdx.x, warp = thread / 32;")
        body.line("const u32 group = thread % 32 / 4, quarter = thread % 4;")
        for part in self.parts:
            with body.block(f"if (block >= {first} && block < {first + part.blocks})"):
                body.line(f"const u32 own = block - {first};")
                part.write()
            first += part.blocks


@dataclass(frozen=True)
class _Step:
    """What a thread multiplies at once."""

    start: Index  # along the depth
    exists: Expr
    weights: list[list[list[Expr]]]  # by dot, tile, and place in the run
    lefts: list[list[Expr]]  # for the matrix units: by half of the rows, and place in the run

    @property
    def weight_loads(self) -> list[Expr]:
        return _plain_loads([each for dot in self.weights for run in dot for each in run])

    @property
    def left_loads(self) -> list[Expr]:
        return _plain_loads([each for run in self.lefts for each in run])


def _plain_loads(roots: Sequence[Expr]) -> list[Expr]:
    return [node for node in walk(roots) if node.op == "load" and not node.children]


def _last_uses(loads_by_step: Sequence[list[Expr]]) -> list[list[Expr]]:
    """For each step, the loads that no later one shares, as it may a scale."""
    last = {node: n for n, loads in enumerate(loads_by_step) for node in loads}
    return [[node for node in loads if last[node] == n] for n, loads in enumerate(loads_by_step)]


class _Part:
    def __init__(self, kernel: VectorContraction, chip: Chip, writer: Writer) -> None:
        self.kernel, self.writer, self.body = kernel, writer, writer.body
        self.rows, self.columns, self.depth = (hint(each.extent) for each in kernel.axes)
        self.shape = shape = shape_of(kernel)
        self.left, self.dtype = kernel.left, kernel.left.dtype
        self.has_units = has_matrix_units(chip, self.dtype)
        self.width = GROUPS * shape.tiles
        self.turns = -(-self.depth // (shape.run * QUAD * WARPS * shape.runs_at_once))

    def take(self, share: int) -> None:
        """Give each block the panels that have about `share` times 8 columns of weights."""
        kernel, shape = self.kernel, self.shape
        panels, each = -(-self.columns // self.width), _sums_bytes(kernel, shape.tiles)
        most = min(max(LARGEST_SUMS // each, 1), panels)
        self.panels = min(max(share // (len(kernel.dots) * shape.tiles), 1), most)
        self.is_full, self.blocks = self.panels == most, -(-panels // self.panels)
        self.sums_bytes = self.panels * each
        staged = self.rows * self.depth * self.dtype.size * shape.is_staged
        self.shared_bytes = self.sums_bytes + staged
        self.first_column = variable("own", self.blocks) * self.panels * self.width

    def write(self) -> None:
        body, kernel, shape = self.body, self.kernel, self.shape
        sizes = f"[{len(kernel.dots)}][{self.rows}][{self.panels * self.width}]"
        body.line(f"auto joined = (float (*){sizes})shared;")
        body.line("int coming = 0;")
        coming = self._steps("coming")
        if not kernel.has_steady_weights:
            body.line("await_inputs();")
        self._fetch([step.weight_loads for step in coming])
        if kernel.has_steady_weights:
            body.line("await_inputs();")
        writes = self._epilogue()
        body.fetch(root for write in writes for root in write.roots)
        if shape.is_staged:
            self._stage_left()
        else:
            self._fetch([step.left_loads for step in coming])
        sums = f"[{len(kernel.dots)}][{shape.tiles}][{4 if self.has_units else self.rows}]"
        body.line(f"float sums{sums} = {{}};")
        last = self.panels * self.turns - 1
        body.line("#pragma unroll 1")
        with body.block(f"for (int turn = 0; turn <= {last}; ++turn)"):
            body.line(f"if (turn == {max(last + 1 - LAST_TURNS, 0)}) admit_next();")
            body.line("coming = turn + 1;")
            ahead = list(map(self._fetched_ahead, coming))
            for step, loads, done in zip(self._steps("turn"), ahead, _last_uses(ahead), strict=True):
                body.alias(self._fetched_ahead(step), loads)
                self._multiply(step)
                if last:
                    body.fetch_again(done, f"turn < {last}")
            with body.block(f"if (turn % {self.turns} == {self.turns - 1})"):
                self._hand_in(f"turn / {self.turns} * {self.width}")
        self._join()
        body.write(writes)

    def _fetch(self, loads_by_step: Sequence[list[Expr]]) -> None:
        """In the same groups in which they are fetched again."""
        for loads in _last_uses(loads_by_step):
            self.body.values(loads)
        self.body.fetch([])

    def _fetched_ahead(self, step: _Step) -> list[Expr]:
        return step.weight_loads + ([] if self.shape.is_staged else step.left_loads)

    def _steps(self, name: str) -> list[_Step]:
        """Those of the turn that has this name in C."""
        kernel, shape, runs = self.kernel, self.shape, self.depth // self.shape.run
        turn = variable(name, self.panels * self.turns)
        own = self.first_column + floor_divide(turn, self.turns) * self.width
        own = floor_divide(own, shape.tiles) + variable("group", GROUPS)
        column = minimum(own, self.columns // shape.tiles - 1) * shape.tiles
        first = (modulo(turn, self.turns) * WARPS + variable("warp", WARPS)) * shape.runs_at_once
        halves = range(0, self.rows, GROUPS) if self.has_units else ()
        rows = [minimum(variable("group", GROUPS) + n, self.rows - 1) for n in halves]
        steps = []
        for n in range(shape.runs_at_once):
            number = (first + n) * QUAD + variable("quarter", QUAD)
            start, tiles = minimum(number, runs - 1) * shape.run, range(shape.tiles)
            weights = [
                [self._run(each.args[1], kernel.outer[1], column + t, start) for t in tiles]
                for each in kernel.dots
            ]
            is_at_hand = self.left.op == "load"  # A prologue's result is not, until it is staged.
            lefts = [self._run(self.left, kernel.row, row, start) for row in rows * is_at_hand]
            steps.append(_Step(start, holds(runs - 1 - number), weights, lefts))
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

    def _multiply(self, step: _Step) -> None:
        body = self.body
        if not self.has_units:
            with body.block(f"if ({body.value(step.exists)})"):
                return self._multiply_plainly(step)

        def words(run: Sequence[Expr]) -> list[str]:
            pairs, exists = body.pairs(run), body.value(step.exists)
            return pairs if step.exists is TRUE else [f"{exists} ? {each} : 0" for each in pairs]

        halves = list(map(words, step.lefts))
        upper, lower = (*halves, ["0"] * len(halves[0]))[:2]
        for d, tiles in enumerate(step.weights):
            for t, run in enumerate(map(words, tiles)):
                for n in range(0, len(run), 2):
                    operands = upper[n], lower[n], upper[n + 1], lower[n + 1], *run[n : n + 2]
                    body.line(f"mma_{self.dtype}(sums[{d}][{t}], {', '.join(operands)});")

    def _multiply_plainly(self, step: _Step) -> None:
        def widened(run: Sequence[Expr]) -> list[str]:
            return self.body.values([cast(each, DType.float32, loose=True) for each in run])

        rights = [[widened(run) for run in tiles] for tiles in step.weights]
        with self.writer.unrolled("row", self.rows) as row:
            lefts = widened(self._run(self.left, self.kernel.row, row, step.start))
            for d, tiles in enumerate(rights):
                for t, run in enumerate(tiles):
                    total = f"sums[{d}][{t}][row]"
                    for left, right in zip(lefts, run, strict=True):
                        self.body.line(f"{total} = fmaf({left}, {right}, {total});")

    def _hand_in(self, first: str) -> None:
        """The warp's sums for a panel go to shared memory, by row and column."""
        body, tiles, unrolled = self.body, self.shape.tiles, self.writer.unrolled
        with (
            unrolled("d", len(self.kernel.dots)),
            unrolled("t", tiles),
            unrolled("n", 4 if self.has_units else self.rows),
        ):
            if self.has_units:
                row, column, total = "group + n / 2 * 8", "(2 * quarter + n % 2)", "sums[d][t][n]"
            else:
                row, column = "n", "group"
                total = body.declare("float", "sum_of_quad(sums[d][t][n])")
            is_own = f"{row} < {self.rows}" if self.has_units else "!quarter"
            body.line(f"if ({is_own}) joined[warp][d][{row}][{first} + {column} * {tiles} + t] = {total};")
            body.line("sums[d][t][n] = 0;")

    def _join(self) -> None:
        body = self.body
        body.line("__syncthreads();")
        for number, (row, column, _) in enumerate(self._results()):
            for d in range(len(self.kernel.dots)):
                place = f"[{d}][{body.index(row)}][{body.index(column)}]"
                terms = " + ".join(f"joined[{warp}]{place}" for warp in range(WARPS))
                body.line(f"const float dot{number}_{d} = {terms};")

    def _results(self) -> Iterator[tuple[Index, Index, Expr]]:
        """The thread's rows and columns of the block, and whether each exists."""
        threads, width = self.writer.threads, self.panels * self.width
        for first in range(0, self.rows * width, threads):
            place = variable("thread", threads) + first
            row, column = floor_divide(place, width), modulo(place, width)
            exists = holds(self.rows - 1 - row) & holds(self.columns - 1 - self.first_column - column)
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
