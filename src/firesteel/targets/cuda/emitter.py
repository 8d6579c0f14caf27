"""A kernel as CUDA C.

The quick variant takes some things for granted: aligned addresses, sizes that its lanes divide,
indices that fit 32 bits. Where those are not proven, each launch checks them, and a general variant
stands by. That one is written and built only if it is ever needed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from firesteel.ir.algebra import floor_divide, maximum
from firesteel.ir.index import (
    Atom,
    Index,
    Poly,
    hint,
    nested_atoms,
    product,
    terms_of,
    total,
)
from firesteel.ir.kinds.attention import Attention
from firesteel.ir.kinds.contraction import VectorContraction
from firesteel.ir.kinds.scan import Scan
from firesteel.ir.kinds.scatter import Scatter
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel
from firesteel.targets.cuda.attention import Tiles
from firesteel.targets.cuda.body import Body
from firesteel.targets.cuda.geometry import choose_geometry
from firesteel.targets.cuda.loops import Loops
from firesteel.targets.cuda.nvrtc import Chip
from firesteel.targets.cuda.operations import stored_as
from firesteel.targets.cuda.prelude import with_prelude
from firesteel.targets.cuda.products import Products
from firesteel.targets.cuda.turns import ScanTurns, ScatterTurns
from firesteel.targets.cuda.writer import Writer
from firesteel.targets.target import argument_format

LARGEST_SHORT_INDEX = (1 << 31) - (1 << 20)  # with room for the threads past the end
_ARGUMENT_WORDS = 4096 // 8  # what every driver allows a kernel


@dataclass(frozen=True)
class Variant:
    source: str
    threads: int
    shared_bytes: int
    blocks: Index
    short: tuple[Index, ...]  # what must be under `LARGEST_SHORT_INDEX`
    multiples: tuple[tuple[Index, int], ...]  # sizes, and what must divide each
    aligned: tuple[int, ...]  # the positions of the addresses that must be multiples of 16


@dataclass(frozen=True)
class Variants:
    symbols: tuple[str, ...]
    quick: Variant
    general: Callable[[], Variant]
    capacity: int | None  # for a batch: how many sets of arguments one launch can take


def emit_kernel(kernel: Kernel, name: str, chip: Chip, is_batch: bool = False) -> Variants:
    capacity = _ARGUMENT_WORDS // (len(argument_format(kernel)) + 1) if is_batch else None
    writer = _writer(kernel, chip, 32, has_lanes=True)
    magnitudes = dict.fromkeys(_magnitudes(kernel, writer.counts))
    short = tuple(each for each in magnitudes if isinstance(each, Poly))
    if any(hint(each) >= LARGEST_SHORT_INDEX for each in magnitudes):
        writer, short = _writer(kernel, chip, 64, has_lanes=True), ()
    quick = _variant(kernel, name, capacity, writer, short)
    general = partial(_general_variant, kernel, name, chip, capacity)
    return Variants(tuple(map(repr, kernel.symbols)), quick, general, capacity)


def _general_variant(kernel: Kernel, name: str, chip: Chip, capacity: int | None) -> Variant:
    return _variant(kernel, name, capacity, _writer(kernel, chip, 64, has_lanes=False), ())


def _writer(kernel: Kernel, chip: Chip, bits: int, has_lanes: bool) -> Writer:
    given = (*kernel.parameters, *kernel.symbols)
    body = Body({item: f"p{position}" for position, item in enumerate(given)}, bits, has_lanes)
    match kernel:
        case VectorContraction():
            return Products(kernel, chip, body)
        case Attention():
            return Tiles(kernel, chip, body)
        case Scan():
            return ScanTurns(kernel, body)
        case Scatter():
            return ScatterTurns(kernel, body)
    return Loops(kernel, choose_geometry(kernel, has_lanes), body)


def _variant(
    kernel: Kernel, name: str, capacity: int | None, writer: Writer, short: tuple[Index, ...]
) -> Variant:
    writer.write()
    body, given = writer.body, (*kernel.parameters, *kernel.symbols)
    lines = [*_opening(kernel, name, writer, capacity), *body.lines, "}", ""]
    return Variant(
        with_prelude(writer.definitions + "\n".join(lines)),
        writer.threads,
        writer.shared_bytes,
        writer.blocks,
        short,
        tuple(body.multiples.items()),
        tuple(position for position, item in enumerate(given) if item in body.aligned),
    )


def _opening(kernel: Kernel, name: str, writer: Writer, capacity: int | None) -> Iterator[str]:
    kinds, index_type = argument_format(kernel), writer.body.index_type
    bounds = ", ".join(map(str, filter(None, [writer.threads, writer.resident_blocks])))
    signature = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}'
    if writer.shared_bytes:
        yield "extern __shared__ __align__(1024) u8 shared[];"
    yield f"struct Arguments {{ i64 at[{len(kinds)}]; }};"
    if capacity is None:
        yield f"{signature}(const Arguments given) {{"
        yield f"  const {index_type} block = blockIdx.x;"
    else:
        yield f"struct Batch {{ i64 first_block[{capacity}]; Arguments of[{capacity}]; }};"
        yield f"{signature}(const Batch batch) {{"
        yield "  int entry = 0;"
        yield f"  for (int step = {1 << capacity.bit_length() - 1}; step; step /= 2)"
        yield f"    if (entry + step < {capacity} && batch.first_block[entry + step] <= blockIdx.x)"
        yield "      entry += step;"
        yield "  const Arguments given = batch.of[entry];"
        yield f"  const {index_type} block = blockIdx.x - batch.first_block[entry];"
    for position, item in enumerate((*kernel.parameters, *kernel.symbols)):
        word = f"given.at[{position}]"
        if isinstance(item, Buffer):
            pointer = f"{stored_as(item.dtype)}*"
            yield f"  {pointer} p{position} = ({pointer})__cvta_global_to_generic({word});"
        elif kinds[position] == "d":
            yield f"  const double p{position} = __longlong_as_double({word});"
        else:
            yield f"  const {index_type if isinstance(item, Atom) else 'i64'} p{position} = {word};"


def _magnitudes(kernel: Kernel, counts: Sequence[Index]) -> Iterator[Index]:
    """Sizes, the largest of which bounds every step in computing every index."""
    constants = [i for _, i in kernel.accesses if not isinstance(i, Poly)]
    for index in (*counts, *constants, *kernel.indices):
        yield _magnitude(index)
        for atom in nested_atoms(index):
            if atom.kind in ("//", "%", "min", "max"):
                yield from map(_magnitude, atom.args)


def _magnitude(index: Index) -> Index:
    terms = terms_of(index).items()
    return total(product([abs(scale), *map(_atom_magnitude, atoms)]) for atoms, scale in terms)


@lru_cache(maxsize=1 << 12)
def _atom_magnitude(atom: Atom) -> Index:
    if atom.kind == "symbol":
        return maximum(atom.index, -atom.index)
    if atom.kind in ("axis", "value", "%"):
        return maximum(atom.args[1] - 1, 1)
    left, right = map(_magnitude, atom.args)
    if atom.kind == "//":
        return floor_divide(left, maximum(atom.args[1], 1)) + 1
    return maximum(left, right)
