"""Transposes a block, a square at a time in registers."""

from collections.abc import Iterator
from typing import NamedTuple

from firesteel.targets.cpu.builder import BITS, Function, Module, Value
from firesteel.targets.cpu.memory import first_lanes, load_row, prefetch, store_row

_SEGMENT_BITS = 128  # x86 interleaves cheaply only within such a part of a vector
_AHEAD_BYTES = 128


class _Square(NamedTuple):
    source: Value
    source_step: Value
    target: Value
    target_step: Value
    height: Value
    width: Value


def transposer(module: Module, element: str, side: int) -> str:
    """The name of a function `(source, stride, target, stride, rows, columns)` that transposes a
    block, in squares of `side` rows."""
    parameters = ("ptr", "i64", "ptr", "i64", "i64", "i64")
    return module.share(_transpose, parameters, f"i{BITS[element]}", side)


def _transpose(function: Function, element: str, side: int) -> None:
    """It goes along the source's rows, which keeps fewer lines of the cache in use."""
    source, source_step, target, target_step, rows, columns = function.parameters
    with function.loop(0, rows, side) as top, function.loop(0, columns, side) as left:
        square = _Square(
            function.offset(source, element, top * source_step + left),
            source_step,
            function.offset(target, element, left * target_step + top),
            target_step,
            *(function.intrinsic("smin", rest, side) for rest in (rows - top, columns - left)),
        )
        # A masked store takes some chips ten times as long as a plain one.
        is_whole = square.height.eq(side) & square.width.eq(side)
        with function.when(is_whole):
            _whole(square, element, side)
        with function.when(~is_whole):
            _ragged(square, element, side)


def _rows_from(start: Value, step: Value, element: str, count: int) -> Iterator[Value]:
    """Left to itself, LLVM would keep each row's address from square to square, on the stack."""
    for _ in range(count):
        yield start
        start = start.function.opaque(start.function.offset(start, element, step))


def _whole(square: _Square, element: str, side: int) -> None:
    function, rows = square.source.function, []
    for start in _rows_from(square.source, square.source_step, element, side):
        prefetch(function.offset(start, "i8", _AHEAD_BYTES), level=1)
        rows.append(function.load(start, element, side))
    places = _rows_from(square.target, square.target_step, element, side)
    for place, row in zip(places, _transposed(rows), strict=True):
        function.store(place, row)


def _ragged(square: _Square, element: str, side: int) -> None:
    source, source_step, target, target_step, height, width = square
    function = source.function
    staging = function.array(element, side * side)
    columns, lines = first_lanes(width, side), first_lanes(height, side)
    # Rows past the end repeat the last, and their lanes are never stored.
    numbers = [function.intrinsic("smin", height - 1, row) for row in range(side)]
    starts = [function.offset(source, element, number * source_step) for number in numbers]
    rows = _transposed([load_row(start, element, side, columns) for start in starts])
    for number, row in enumerate(rows):
        function.store(function.offset(staging, element, number * side), row)
    with function.loop(0, width) as column:
        row = function.load(function.offset(staging, element, column * side), element, side)
        place = function.offset(target, element, column * target_step)
        for mask, condition in (None, height.eq(side)), (lines, height < side):
            with function.when(condition):
                store_row(place, row, mask)


def _transposed(rows: list[Value]) -> list[Value]:
    """First each square of one segment's side is transposed, and then the squares change places."""
    function, side = rows[0].function, len(rows)
    size = min(_SEGMENT_BITS // BITS[rows[0].element], side)
    half = size // 2
    low = [lane - lane % size + lane % size // 2 + side * (lane % 2) for lane in range(side)]
    for _ in range(size.bit_length() - 1):
        rows = [
            function.shuffle(rows[top + n], rows[top + n + half], [place + shift for place in low])
            for top in range(0, side, size)
            for n in range(half)
            for shift in (0, half)
        ]
    while size < side:
        low = [lane + (side - size) * bool(lane & size) for lane in range(side)]
        rows = [
            function.shuffle(rows[n & ~size], rows[n | size], [place + (n & size) for place in low])
            for n in range(side)
        ]
        size *= 2
    return rows
