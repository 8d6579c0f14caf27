"""A kernel's loops in normal form: no needless division, memory order, and as few as possible."""

import math
from collections.abc import Sequence

from firesteel.ir.access import by_stride, sums_in
from firesteel.ir.algebra import at_most, exact_quotient
from firesteel.ir.index import Atom, Index, Poly, axis, coefficient, nested_atoms, terms_of
from firesteel.ir.program import K, Kernel

# A loop is cut at the edge of a mask only into pieces at least this long.
SHORTEST_PIECE = 8


def normalise(kernel: K) -> K:
    if kernel.fixed_axes and kernel.fixed_axes == kernel.axes:
        return kernel
    while cut := _find_division(kernel):
        kernel = split(kernel, *cut)
    return _coalesce(kernel, *_memory_order(kernel))


def cut_at_masks(kernel: Kernel) -> Kernel:
    """Split loops so that a mask, as between the halves of a `cat`, is the same in all lanes."""
    for last in (*kernel.outer[-1:], *kernel.inner[-1:]) if type(kernel) is Kernel else ():
        masks = [n.index for n in kernel.nodes if n.op == "holds" and last in n.axes]
        edges = [_edge(mask, last) for mask in masks if isinstance(mask, Poly)]
        if edges and isinstance(last.extent, int):
            piece = math.gcd(last.extent, *edges)
            if SHORTEST_PIECE <= piece < last.extent:
                return split(kernel, last, piece)
    return kernel


def _edge(mask: Poly, along: Atom) -> int:
    """The first position at which `mask >= 0` changes, or 1 if it is not that simple."""
    step = coefficient(mask, along)
    if mask.atoms != {along} or step not in (1, -1):
        return 1
    return terms_of(mask).get((), 0) + (step == -1)


def split(kernel: K, old: Atom, length: Index) -> K:
    """Make an axis two, of which the second has this length."""
    count = exact_quotient(old.extent, length)
    assert count is not None
    spare = kernel.spare_number
    slow, fast = axis(spare, count), axis(spare + 1, length)
    outer, inner = (
        [new for each in axes for new in ((slow, fast) if each is old else (each,))]
        for axes in (kernel.outer, kernel.inner)
    )
    return kernel.over(outer, inner, {old: slow.index * length + fast.index})


def _find_division(kernel: Kernel) -> tuple[Atom, Index] | None:
    """An axis and a length, such that splitting it there does away with a division."""
    divisions = {
        a for i in kernel.indices for a in nested_atoms(i) if a.kind in ("//", "%") and a.axes
    }
    for division in sorted(divisions, key=repr):
        dividend, divisor = division.args
        for candidate in (each for each in kernel.axes if each not in kernel.fixed_axes):
            scale = coefficient(dividend, candidate)
            length = exact_quotient(divisor, scale)
            if length is None or length in (1, candidate.extent) or not at_most(1, length):
                continue
            count = exact_quotient(candidate.extent, length)
            if count is not None and at_most(1, count):
                return candidate, length
    return None


def _memory_order(kernel: Kernel) -> tuple[list[Atom], list[Atom]]:
    if kernel.inner:
        inner = list(kernel.fixed_axes) or by_stride(kernel.inner, kernel.accesses)
        return by_stride(kernel.outer, kernel.accesses), inner
    return by_stride(kernel.outer, [(store.buffer, store.index) for store in kernel.stores]), []


def _coalesce(kernel: K, outer: Sequence[Atom], inner: Sequence[Atom]) -> K:
    """Join neighbouring axes that every index runs through as one."""
    sums = list(sums_in(kernel.indices)) if len(outer) > 1 or len(inner) > 1 else []
    loops: list[list[Atom]] = [[], []]
    old_axes: dict[Atom, Index] = {}
    for axes, new_axes in zip((outer, inner), loops, strict=True):
        extent: Index = 1
        for position, old in enumerate(axes):
            extent *= old.extent
            following = axes[position + 1] if position + 1 < len(axes) else None
            if following and all(continues(each, old, following) for each in sums):
                old_axes[old] = 0
            else:
                new_axes.append(axis(sum(map(len, loops)), extent))
                old_axes[old], extent = new_axes[-1].index, 1
    return kernel.over(loops[0], loops[1], old_axes)


def continues(index: Poly, slow: Atom, fast: Atom) -> bool:
    """Whether a sum runs through the two axes as through one."""
    if slow not in index.atoms or fast not in index.atoms:
        return slow not in index.atoms and fast not in index.atoms
    return coefficient(index, slow) == coefficient(index, fast) * fast.extent
