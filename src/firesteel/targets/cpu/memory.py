"""Vector loads and stores at any stride. None touches an element outside its mask."""

from collections.abc import Sequence

from firesteel.targets.cpu.builder import SCALAR, Function, Value

# Up to this stride, a wide access and a shuffle beat a gather or a scatter.
WIDEST_SHUFFLE = 4
CACHE_LINE = 64  # bytes
LINE_FLOATS = CACHE_LINE // 4
PASSING = 4  # in place of a level of the cache: it will not be needed again
_NOWHERE = "@nowhere"


def word(words: Value, position: Value | int) -> Value:
    """The address of an entry in an array of 64-bit words."""
    return words.function.offset(words, "i64", position)


def _harmless(pointer: Value, is_real: Value) -> Value:
    """The pointer where `is_real`, and otherwise one to zeros."""
    function = pointer.function
    function.module.globals[_NOWHERE] = (
        f"{_NOWHERE} = internal constant [2048 x i8] zeroinitializer"
    )
    return function.select(is_real, pointer, Value(function, _NOWHERE, "ptr"))


def _masked(kind: str, pointer: Value, data: Value, mask: Value) -> Value:
    """One of LLVM's masked accesses. For a load, `data` fills the lanes that are off."""
    function = pointer.function
    name, one = f"llvm.masked.{kind}.{data.suffix}.{pointer.suffix}", function.constant(1, "i32")
    if kind in ("load", "gather"):
        return function.call(name, data.element, data.lanes, pointer, one, mask, data)
    return function.call(name, "void", SCALAR, data, pointer, one, mask)


def _unknown(mask: Value) -> Value:
    """Where LLVM 22 can see that half of a wide load's lanes are off, it may read all that half."""
    function = mask.function
    if "avx512f" in function.module.features:
        return mask
    return mask | function.opaque(function.constant(0, "i32")).ne(0)


def _zeros(function: Function, element: str, lanes: int) -> Value:
    return Value(function, "zeroinitializer", element, lanes)


def _all_unless(mask: Value | None, function: Function, lanes: int) -> Value:
    return function.constant(True, "i1", lanes) if mask is None else function.splat(mask, lanes)


def load_one(pointer: Value, element: str, mask: Value | None) -> Value:
    function = pointer.function
    return function.load(
        pointer if mask is None else _harmless(pointer, function.any(mask)), element
    )


def load_row(pointer: Value, element: str, lanes: int, mask: Value | None) -> Value:
    function = pointer.function
    if mask is not None and mask.lanes:
        return _masked("load", pointer, _zeros(function, element, lanes), _unknown(mask))
    return function.load(pointer if mask is None else _harmless(pointer, mask), element, lanes)


def load_strided(pointer: Value, element: str, lanes: int, step: int, mask: Value | None) -> Value:
    """For a step of -1, or a small positive one."""
    function = pointer.function
    if step == 1:
        return load_row(pointer, element, lanes, mask)
    if step == -1:
        backwards = range(lanes - 1, -1, -1)
        mask = function.shuffle(mask, mask, backwards) if mask is not None and mask.lanes else mask
        row = load_row(function.offset(pointer, element, 1 - lanes), element, lanes, mask)
        return function.shuffle(row, row, backwards)
    spread = [lanes if place % step else place // step for place in range(lanes * step)]
    wanted = function.shuffle(
        _all_unless(mask, function, lanes), _zeros(function, "i1", lanes), spread
    )
    wanted = wanted if mask is None else _unknown(wanted)
    # Given zeros for lanes that nothing uses, LLVM 22 can end up with a load that it cannot select.
    row = _masked("load", pointer, Value(function, "undef", element, lanes * step), wanted)
    row = function.shuffle(row, row, range(0, lanes * step, step))
    return row if mask is None else function.select(mask, row, _zeros(function, element, lanes))


def gather(pointers: Value, element: str, mask: Value | None) -> Value:
    function, lanes = pointers.function, pointers.lanes
    return _masked(
        "gather", pointers, _zeros(function, element, lanes), _all_unless(mask, function, lanes)
    )


def store_row(pointer: Value, row: Value, mask: Value | None) -> None:
    if mask is None:
        pointer.function.store(pointer, row)
    else:
        _masked("store", pointer, row, mask)


def store_interleaved(pointer: Value, rows: Sequence[Value], mask: Value | None) -> None:
    """Lane 0 of each row, then lane 1 of each, and so on. There are at most four rows."""
    function, count, lanes = pointer.function, len(rows), rows[0].lanes
    padded = [*rows, *[rows[0]] * (4 - count)]
    halves = [function.shuffle(padded[i], padded[i + 1], range(2 * lanes)) for i in (0, 2)]
    places = range(lanes * count)
    woven = function.shuffle(halves[0], halves[1], [p % count * lanes + p // count for p in places])
    if mask is not None:
        mask = function.shuffle(mask, mask, [place // count for place in places])
    store_row(pointer, woven, mask)


def scatter(pointers: Value, row: Value, mask: Value | None) -> None:
    """Where lanes have one place, the last of them stays."""
    function, lanes = row.function, row.lanes
    _masked("scatter", function.splat(pointers, lanes), row, _all_unless(mask, function, lanes))


def first_lanes(count: Value, lanes: int) -> Value:
    function = count.function
    count = function.intrinsic("smin", count, lanes).cast("trunc", "i32")
    if "avx512f" in function.module.features:
        # Where LLVM 22 can see that a narrowing store has one lane, it stores that lane unnarrowed,
        # over its neighbours.
        count = function.opaque(count)
    return function.vector(range(lanes), "i32") < count


def prefetch(pointer: Value, level: int) -> None:
    """Ask for a line in this level of the cache. The address need not exist."""
    function = pointer.function
    settings = (function.constant(number, "i32") for number in (0, 4 - level, 1))
    function.call("llvm.prefetch.p0", "void", SCALAR, pointer, *settings)
