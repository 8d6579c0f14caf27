"""Finds work for a whole device in attention with few queries, as in decoding.

Heads that share their keys become rows of one tile, so that the keys are read once. Then the keys
are dealt out to parts, whose results a second kernel joins. As with any split reduction, the cuts
depend on sizes alone.
"""

import math
from dataclasses import replace

from firesteel.ir.algebra import (
    Substitution,
    ceil_divide,
    exact_quotient,
    floor_divide,
    minimum,
    modulo,
)
from firesteel.ir.device import Device
from firesteel.ir.index import Atom, axis, coordinate, hint, nested_atoms, points_in
from firesteel.ir.kinds.attention import (
    Attention,
    Blocks,
    buffer_over,
    features_of,
    listed,
    loops_for,
    softmax_parts,
)
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import Expr, apply, reduce, replaced, rewrite, value_of, walk, where
from firesteel.schedule.loops import normalise

FEW_ROWS = 64
MOST_PARTS = 64
FEWEST_KEYS_FOR_A_ROW = 8  # in a part, or its results would be as large as its keys


def split_along_keys(kernel: Attention, device: Device) -> list[Kernel]:
    rows = kernel.row.extent
    if kernel.logit is None or not isinstance(rows, int) or rows > FEW_ROWS:
        return [kernel]
    kernel = _with_heads_as_rows(kernel)
    parts = min(device.tuning.enough_rows // max(hint(points_in(kernel.batch)), 1), MOST_PARTS)
    if isinstance(kernel.visit.extent, int):
        keys_for_a_row = hint(kernel.position.extent) // hint(kernel.row.extent)
        parts = min(parts, kernel.visit.extent, keys_for_a_row // FEWEST_KEYS_FOR_A_ROW)
    return _in_parts(kernel, parts) if parts > 1 else [kernel]


def _with_heads_as_rows(kernel: Attention) -> Attention:
    head, row = kernel.batch[-1], kernel.row
    shared = [*kernel.others, *kernel.listed.args[1:]]
    atoms = (atom for node in walk(shared) for atom in nested_atoms(node.index))
    divisors = {atom.args[1] for atom in atoms if atom.kind == "//" and head in atom.axes}
    counts = [n for n in {*divisors, head.extent} if isinstance(n, int) and n > 1]
    for count in sorted(counts, reverse=True):
        groups = exact_quotient(head.extent, count)
        if groups is None or hint(row.extent) * count > FEW_ROWS:
            continue
        group, both = axis(head.args[0], groups), axis(row.args[0], row.extent * count)
        place = {
            head: coordinate(group) * count + floor_divide(both.index, row.extent),
            row: modulo(both.index, row.extent),
        }
        if not any(both in each.axes for each in rewrite(shared, Substitution(place))):
            return kernel.over((*kernel.batch[:-1], group, both), kernel.inner, place)
    return kernel


def _in_parts(kernel: Attention, count: int) -> list[Kernel]:
    part = axis(kernel.spare_number, count)
    visit = axis(kernel.visit.args[0], ceil_divide(kernel.visit.extent, count))
    dealt = {kernel.visit: minimum(coordinate(visit) * count + part.index, kernel.visit.extent - 1)}

    def share_of(blocks: Blocks) -> Blocks:
        own = apply("quot", blocks.count + value_of(count - 1 - part.index), count)
        return Blocks(own, *rewrite([blocks.entry], Substitution(dealt)))

    partial, full = map(share_of, kernel.lists)
    own = {kernel.listed: listed(kernel.listed.args[0], partial, full, kernel.blocking)}
    assert kernel.logit is not None
    peak, stores, reads = softmax_parts(kernel.logit)[0], [], {}
    for node in dict.fromkeys([peak, *kernel.find("total", "mix")]):
        axes = [*kernel.batch, part, kernel.row, *([features_of(node)] if node.op == "mix" else [])]
        name = f"{kernel.writes[0]}_{node.op}_parts"
        read = reads[node] = buffer_over(name, node.dtype, axes, kernel.device)
        assert read.index is not None
        stores.append(Store(read.attr, read.index, *replaced([node], own)))
    first = replace(
        kernel,
        outer=(*kernel.batch, part, kernel.row),
        inner=tuple(visit if each is kernel.visit else each for each in kernel.inner),
        stores=tuple(stores),
    )
    return [first, *_joins(kernel, part, reads, peak)]


def _joins(kernel: Attention, part: Atom, reads: dict[Expr, Expr], peak: Expr) -> list[Kernel]:
    highest = reduce("max", reads[peak])
    fade = apply("exp", reads[peak] - where(highest.eq(-math.inf), 0, highest))
    joined = {node: reduce("sum", read * fade) for node, read in reads.items()} | {peak: highest}
    stores = kernel.replacing(joined).stores
    return [normalise(loops_for(store, kernel, (part,))) for store in stores]
