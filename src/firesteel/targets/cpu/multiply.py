"""The inner loops of a matrix product: a tile of sums that stays in registers."""

from typing import NamedTuple

from firesteel.ir.index import Index
from firesteel.targets.cpu.builder import SCALAR, Function, Value
from firesteel.targets.cpu.lookahead import CHUNK, ENTRIES, PACE, PACE_BITS, POSITION
from firesteel.targets.cpu.memory import CACHE_LINE, prefetch
from firesteel.targets.cpu.runner import word

UNROLLING = 4
SPARE_ROWS = 8  # in a table of rows, which are enough to fill any last tile
_FMA_LATENCY, _FMAS_A_CYCLE, _LOADS_A_CYCLE = 4, 2, 2
# With its operands, a tile must fit the vector registers: 32 of 16 lanes, or else 16.
_SHAPES = {
    16: [(6, 4), (5, 4), (8, 3), (7, 3), (8, 2), (8, 1)],
    8: [(6, 2), (5, 2), (4, 3), (8, 1)],
}


class Tile(NamedTuple):
    height: int
    vectors: int

    @property
    def fetches(self) -> int:
        """From a lookahead, for every `UNROLLING` terms."""
        return 2 if self.height >= 5 and self.vectors >= 3 else 1

    @property
    def cycles(self) -> float:
        """For one term of each sum. A load also costs a little where it does not set the pace."""
        loads = (self.height + self.vectors) / _LOADS_A_CYCLE
        return max(self.height * self.vectors / _FMAS_A_CYCLE, loads, _FMA_LATENCY) + loads / 8


def tiles_for(columns: int, lanes: int) -> list[Tile]:
    return [Tile(*each) for each in _SHAPES[lanes] if (each[1] - 1) * lanes < max(columns, 1)]


class Operands(NamedTuple):
    """sums[r * sums_step + c] (+)= starts[j * (rows + SPARE_ROWS) + r][k * step]
                                      * panel[j * run_step + k * panel_step + c]

    over j < runs and k < length, of which neither is 0. `starts` is a table of addresses. Rows are
    rounded up to a whole tile, so it and `sums` must have room."""

    starts: Value
    panel: Value
    sums: Value
    ahead: Value  # the words of a `Lookahead`
    rows: Value
    runs: Value
    length: Value
    step: Value
    run_step: Value
    panel_step: Value
    sums_step: Value
    adds: Value


def list_rows(starts: Value, first: Value, step: Value, count: Value) -> None:
    """For rows that lie evenly. It writes up to `SPARE_ROWS` entries more."""
    function = starts.function
    with function.loop(0, count, SPARE_ROWS) as row:
        offsets = (function.vector(range(SPARE_ROWS), "i64") + row) * (step * 4)
        function.store(word(starts, row), offsets + first.cast("ptrtoint", "i64"))


def multiply(lanes: int, tile: Tile, operands: Operands, columns: Value, extent: Index) -> None:
    """For one tile's width of `extent` columns, which may be the last and narrower."""
    function, width = operands.sums.function, tile.vectors * lanes
    counts = set(range(1, tile.vectors + 1))
    if isinstance(extent, int):
        counts = {-(-n // lanes) for n in (min(extent, width), extent % width) if n}
    parameters = tuple(each.element for each in operands)
    needed = function.binary("udiv", columns + (lanes - 1), lanes)
    for vectors in sorted(counts):
        with function.when(needed.eq(vectors)):
            name = function.module.share(_multiply, parameters, lanes, tile.height, vectors)
            function.call(name, "void", SCALAR, *operands)


def _multiply(function: Function, lanes: int, height: int, vectors: int) -> None:
    given = Operands(*function.parameters)
    position = function.variable(function.load(word(given.ahead, POSITION), "i64"))
    pace = function.load(word(given.ahead, PACE), "i64")

    def fetch_ahead() -> None:
        for _ in range(Tile(height, vectors).fetches):
            entry = word(word(given.ahead, ENTRIES), position.get() >> PACE_BITS)
            for offset in range(0, CHUNK, CACHE_LINE):
                prefetch(function.offset(function.load(entry, "ptr"), "i8", offset), level=2)
            position.set(position.get() + pace)

    def at(start: Value, count: Value | int) -> Value:
        return function.offset(start, "float", count)

    with function.loop(0, given.rows, height) as top:
        zero = function.constant(0, "float", lanes)
        totals = [[function.variable(zero) for _ in range(vectors)] for _ in range(height)]
        with function.loop(0, given.runs) as run:
            entries = word(given.starts, run * (given.rows + SPARE_ROWS) + top)
            rows = [function.load(word(entries, row), "ptr") for row in range(height)]
            line = function.variable(at(given.panel, run * given.run_step))
            offset = function.variable(function.constant(0, "i64"))

            def add_products() -> None:
                places = (at(line.get(), vector * lanes) for vector in range(vectors))
                columns = [function.load(place, "float", lanes) for place in places]
                for row, sums in zip(rows, totals, strict=True):
                    factor = function.load(function.offset(row, "i8", offset.get()), "float")
                    for column, total in zip(columns, sums, strict=True):
                        total.set(function.intrinsic("fmuladd", factor, column, total.get()))
                # Left to itself, LLVM would keep an address for each row and each unrolled term.
                line.set(function.opaque(at(line.get(), given.panel_step)))
                offset.set(function.opaque(offset.get() + given.step * 4))

            with function.loop(0, given.length >> UNROLLING.bit_length() - 1):
                fetch_ahead()
                for _ in range(UNROLLING):
                    add_products()
            with function.loop(0, given.length & UNROLLING - 1):
                add_products()
        places = [
            (at(at(given.sums, (top + row) * given.sums_step), vector * lanes), total)
            for row, sums in enumerate(totals)
            for vector, total in enumerate(sums)
        ]
        with function.when(given.adds.ne(0)):
            for place, total in places:
                total.set(function.load(place, "float", lanes) + total.get())
        for place, total in places:
            function.store(place, total.get())
    function.store(word(given.ahead, POSITION), position.get())
