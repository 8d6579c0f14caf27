"""Many kernels that differ only in their lengths and offsets are built once, with those as symbols.

The pieces of a long `cat`, the rows that a loop writes and an optimizer's weights are such kernels.
So are those of a model's layers, if each has its own symbols for the length of its cache.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from firesteel.ir.index import (
    INFINITY,
    Atom,
    Index,
    Poly,
    axis,
    dot,
    from_any_order,
    hint,
    product,
    sorted_terms,
    symbol,
    terms_of,
)
from firesteel.ir.memory import Buffer, Handle
from firesteel.ir.program import Kernel, Store, symbols_in
from firesteel.ir.scalar import Expr

# Up to this many of one form are each built for their own numbers, which can be a little quicker.
MOST_SPECIALISED = 32
# Targets have special code for the steps up to the first, and for multiples of the second.
_SHORT_STEP, _WIDEST = 4, 8

Numbers = tuple[int, ...]


@dataclass(frozen=True)
class Instance:
    template: Kernel
    arguments: tuple[Buffer | Handle | Index, ...]  # the template's parameters, then its symbols


def instances_of(kernels: Sequence[Kernel]) -> dict[Kernel, Instance]:
    families: dict[object, dict[Kernel, Numbers]] = defaultdict(dict)
    for kernel in filter(_is_affine, kernels if len(kernels) > MOST_SPECIALISED else ()):
        form, numbers = _form_and_numbers(kernel)
        families[form][kernel] = numbers
    large = (each for each in families.values() if len(set(each.values())) > MOST_SPECIALISED)
    found = {kernel: instance for family in large for kernel, instance in _instances(family)}
    return {kernel: found.get(kernel) or _with_numbered_symbols(kernel) for kernel in kernels}


def _with_numbered_symbols(kernel: Kernel) -> Instance:
    """They are named in the order of their first use. Nothing is simplified."""
    if not kernel.symbols:
        return Instance(kernel, kernel.parameters)
    used = dict.fromkeys(each for index in _indices(kernel) for each in symbols_in([index]))
    new = {old: Atom.intern("symbol", f"s{n}", *old.args[1:]) for n, old in enumerate(used)}
    done: dict[Any, Any] = dict(new)

    def renamed(part: Any) -> Any:
        if not isinstance(part, Atom | Poly | Expr):
            return part
        if part not in done:
            done[part] = rebuilt(part)
        return done[part]

    def rebuilt(part: Atom | Poly | Expr) -> Any:
        if isinstance(part, Poly):
            return from_any_order((map(renamed, atoms), n) for atoms, n in part.terms.items())
        args = tuple(map(renamed, part.args))
        if isinstance(part, Atom):
            return Atom.intern(part.kind, *args)
        return Expr.intern(part.op, part.dtype, args, renamed(part.index), part.attr)

    nodes = {node: renamed(node) for node in kernel.nodes}  # children first, so none goes deep
    stores = tuple(Store(s.buffer, renamed(s.index), nodes[s.value]) for s in kernel.stores)
    outer, inner = (tuple(map(renamed, axes)) for axes in (kernel.outer, kernel.inner))
    template = replace(kernel, outer=outer, inner=inner, stores=stores)
    values = {each: old.index for old, each in new.items()}
    return Instance(template, (*template.parameters, *(values[s] for s in template.symbols)))


def _is_affine(kernel: Kernel) -> bool:
    atoms = (atom for index in _indices(kernel) for term in terms_of(index) for atom in term)
    return type(kernel) is Kernel and all(atom.kind in ("axis", "symbol") for atom in atoms)


def _indices(kernel: Kernel) -> Iterator[Index]:
    yield from (each.extent for each in kernel.axes)
    yield from (node.index for node in kernel.nodes if node.index is not None)
    yield from (store.index for store in kernel.stores)


def _terms(index: Index) -> list[tuple[list[Atom], int]]:
    """They end with the constant, even if that is zero."""
    return [*(term for term in sorted_terms(index) if term[0]), ([], terms_of(index).get((), 0))]


def _form_and_numbers(kernel: Kernel) -> tuple[object, Numbers]:
    """Kernels of one form also have loops of about the same lengths, so one schedule suits all."""
    places = {
        item: n for items in (kernel.parameters, kernel.nodes) for n, item in enumerate(items)
    }
    terms = [term for index in _indices(kernel) for term in _terms(index)]
    form = (
        kernel.device,
        len(kernel.outer),
        tuple((repr(each), hint(each.extent).bit_length() // 3) for each in kernel.axes),
        tuple(
            (node.op, node.dtype, places.get(node.attr, node.attr), *map(places.get, node.args))
            for node in kernel.nodes
        ),
        tuple((places[store.buffer], places[store.value]) for store in kernel.stores),
        tuple((repr(atoms), n if atoms and abs(n) <= _SHORT_STEP else None) for atoms, n in terms),
        all(n % _WIDEST == 0 for atoms, n in terms if not atoms or abs(n) > _SHORT_STEP),
    )
    return form, tuple(n for _, n in terms)


def _instances(family: dict[Kernel, Numbers]) -> Iterator[tuple[Kernel, Instance]]:
    model = max(family, key=lambda kernel: kernel.typical_points)
    columns = list(zip(*family.values(), strict=True))
    # Places that are equal in every kernel share a symbol, so that equal indices stay equal.
    varying = {column: place for place, column in enumerate(columns) if len(set(column)) > 1}
    symbols: dict[Numbers, Index] = {}
    for column, place in varying.items():
        name = f"z{len(symbols):04}"  # a launch passes symbols in the order of their names
        lowest = min(column) if min(column) >= 0 else -INFINITY
        symbols[column] = symbol(name, lowest, family[model][place])
    template = _with_numbers(model, (symbols.get(column, column[0]) for column in columns))
    for kernel, numbers in family.items():
        own, values = (s.index for s in kernel.symbols), (numbers[n] for n in varying.values())
        yield kernel, Instance(template, (*kernel.parameters, *own, *values))


def _with_numbers(kernel: Kernel, numbers: Iterator[Index]) -> Kernel:
    """It takes them in the order of `_indices`, and simplifies nothing, so all parameters stay."""
    axes: dict[Atom, Atom] = {}

    def renumbered(index: Index) -> Index:
        factors = [product(axes.get(a, a).index for a in atoms) for atoms, _ in _terms(index)]
        return dot(factors, [next(numbers) for _ in factors])

    for old in kernel.axes:
        axes[old] = axis(old.args[0], renumbered(old.extent))
    nodes: dict[Expr, Expr] = {}
    for node in kernel.nodes:
        index = None if node.index is None else renumbered(node.index)
        args = tuple(nodes[arg] for arg in node.args)
        nodes[node] = Expr.intern(node.op, node.dtype, args, index, node.attr)
    stores = tuple(Store(s.buffer, renumbered(s.index), nodes[s.value]) for s in kernel.stores)
    outer, inner = (tuple(axes[old] for old in each) for each in (kernel.outer, kernel.inner))
    return Kernel(outer, inner, stores, kernel.origins)
