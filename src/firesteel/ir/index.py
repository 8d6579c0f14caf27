"""Sizes and indices: sums of products of atoms, with integer coefficients.

A constant is a plain `int`, so static shapes cost nothing. Divisors are sizes, hence positive
wherever a quotient is used. `algebra.py` builds the atoms that need simplifying.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from firesteel.ir.interned import Interned

INFINITY = math.inf
Bounds = tuple[float, float]
_STEPS = ("//", "%", "min", "max")


class Atom(Interned):
    """One of these, by `kind` and `args`:

    symbol (name, bounds, hint)   a size known at run time
    axis (number, extent)         a loop variable
    within (index, extent)        an index that is in range wherever its load is not masked off
    value (expression, extent)    a computed index, already checked to be in range
    //, %, min, max (left, right)
    """

    __slots__ = ("args", "axes", "bounds", "kind", "text", "values", "varies", "weight")
    kind: str
    args: tuple[Any, ...]
    axes: frozenset[Atom]
    values: frozenset[Any]  # the scalar expressions inside
    varies: bool  # False for a pure size, which is the same all through a kernel
    bounds: Bounds
    text: str | None  # once asked for, as sorting does at every level
    weight: int  # the quotients, remainders, minima and maxima in it, if it is written out in full

    def fill(self, kind: str, *args: Any) -> None:
        self.kind, self.args, self.text = kind, args, None
        inside = [arg for arg in args if isinstance(arg, Poly)]
        self.axes = frozenset().union(*(poly.axes for poly in inside))
        self.values = frozenset().union(*(poly.values for poly in inside))
        self.varies = kind in ("axis", "within", "value") or any(poly.varies for poly in inside)
        if kind == "axis":
            self.axes = frozenset([self])
        elif kind == "value":
            self.axes, self.values = args[0].axes, frozenset([args[0]])
        self.bounds = _atom_bounds(kind, args)
        is_leaf = kind in ("axis", "value")
        self.weight = 0 if is_leaf else (kind in _STEPS) + sum(poly.weight for poly in inside)

    def __reduce__(self) -> tuple[Any, ...]:
        return Atom.intern, (self.kind, *self.args)

    @property
    def extent(self) -> Index:
        return self.args[1]

    @property
    def index(self) -> Poly:
        return _as_index(self)

    def __repr__(self) -> str:
        self.text = self.text or self._spelt()
        return self.text

    def _spelt(self) -> str:
        if self.kind in ("symbol", "axis"):
            return self.args[0] if self.kind == "symbol" else f"i{self.args[0]}"
        if self.kind == "value":
            return "<value>"
        left, right = self.args
        if self.kind in ("//", "%"):
            return f"({_grouped(left)} {self.kind} {_grouped(right)})"
        return f"{self.kind}({left}, {right})"


Monomial = tuple[Atom, ...]  # in order of serial number
Terms = Mapping[Monomial, int]


class Poly(Interned):
    __slots__ = ("atoms", "axes", "bounds", "terms", "values", "varies", "weight")
    terms: Terms
    atoms: frozenset[Atom]
    axes: frozenset[Atom]
    values: frozenset[Any]
    varies: bool
    bounds: Bounds
    weight: int

    def fill(self, terms: frozenset[tuple[Monomial, int]]) -> None:
        self.terms = dict(terms)
        monomials = frozenset(self.terms)
        self.atoms, self.axes, self.values, self.varies, self.weight = _contents(monomials)
        low: float = 0
        high: float = 0
        for monomial, coefficient in terms:
            least, most = _monomial_bounds(monomial)[:: 1 if coefficient > 0 else -1]
            low, high = low + coefficient * least, high + coefficient * most
        self.bounds = (low, high)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_any_order, (tuple(self.terms.items()),)

    def __add__(self, other: Index) -> Index:
        if isinstance(other, Poly):
            return total((self, other))
        return from_terms({**self.terms, (): self.terms.get((), 0) + other}) if other else self

    def __mul__(self, other: Index) -> Index:
        if other == 1 or other == 0:
            return self if other else 0
        if not isinstance(other, Poly):
            return from_terms({monomial: a * other for monomial, a in self.terms.items()})
        product: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = monomial_of(left + right) if right else left
                product[monomial] = product.get(monomial, 0) + a * b
        return from_terms(product)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return dot((self, other), (1, -1)) if isinstance(other, Poly) else self + -other

    def __rsub__(self, other: Index) -> Index:
        return dot((self, other), (-1, 1))

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known at compile time")

    def __repr__(self) -> str:
        text = " + ".join(
            "*".join([str(scale)] * (scale != 1 or not atoms) + [repr(atom) for atom in atoms])
            for atoms, scale in sorted_terms(self)
        )
        return text.replace("+ -", "- ").replace("- 1*", "- ")


Index = int | Poly


@lru_cache(maxsize=1 << 12)
def _contents(monomials: frozenset[Monomial]) -> tuple[Any, ...]:
    """What a polynomial has in common with all that differ only in their coefficients."""
    factors = [atom for monomial in monomials for atom in monomial]
    return (
        frozenset(factors),
        frozenset().union(*[atom.axes for atom in factors]),
        frozenset().union(*[atom.values for atom in factors]),
        any(atom.varies for atom in factors),
        sum(atom.weight for atom in factors),
    )


@lru_cache(maxsize=1 << 12)
def _as_index(atom: Atom) -> Poly:
    return Poly.intern(frozenset([((atom,), 1)]))


def symbol(name: str, lowest: float, hint: int) -> Poly:
    """`hint` is a typical value. It may choose a schedule, never a result."""
    return Atom.intern("symbol", name, (lowest, INFINITY), hint).index


def stand_in(name: str, size: Poly) -> Poly:
    """A symbol to which the host gives the value of `size`."""
    return Atom.intern("symbol", name, size.bounds, hint(size)).index


def axis(number: int, extent: Index) -> Atom:
    return Atom.intern("axis", number, extent)


def coordinate(along: Atom) -> Index:
    """No index has an axis of one point."""
    return 0 if along.extent == 1 else along.index


def monomial_of(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def terms_of(index: Index) -> Terms:
    if isinstance(index, Poly):
        return index.terms
    return {(): index} if index else {}


def sorted_terms(index: Index) -> list[tuple[list[Atom], int]]:
    """The terms in an order that is the same in every process, for printing and emitting."""
    terms = [(sorted(atoms, key=repr), scale) for atoms, scale in terms_of(index).items()]
    return sorted(terms, key=lambda term: (not term[0], repr(term), [a.serial for a in term[0]]))


def from_terms(terms: Terms) -> Index:
    kept = [term for term in terms.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1 and not kept[0][0]:
        return kept[0][1]
    return Poly.intern(frozenset(kept))


def from_any_order(terms: Iterable[tuple[Iterable[Atom], int]]) -> Index:
    """For atoms whose serial numbers have changed, as in another process or under new names."""
    return from_terms({monomial_of(atoms): scale for atoms, scale in terms})


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for index in indices:
        for monomial, coefficient in terms_of(index).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index if result != 1 else index
    return result


def points_in(axes: Iterable[Atom]) -> Index:
    return product(each.extent for each in axes)


def dot(coordinates: Iterable[Index], strides: Iterable[Index]) -> Index:
    """An offset, made without interning each product on the way."""
    terms: dict[Monomial, int] = {}
    for coordinate, stride in zip(coordinates, strides, strict=True):
        for left, a in terms_of(coordinate).items():
            for right, b in terms_of(stride).items():
                monomial = monomial_of(left + right) if right else left
                terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


def bounds(index: Index) -> Bounds:
    return index.bounds if isinstance(index, Poly) else (index, index)


def axes_of(index: Index | None) -> frozenset[Atom]:
    return index.axes if isinstance(index, Poly) else frozenset()


def single_atom(index: Index) -> Atom | None:
    if isinstance(index, Poly) and len(index.atoms) == 1:
        (atom,) = index.atoms
        if index.terms == {(atom,): 1}:
            return atom
    return None


def coefficient(index: Index, atom: Atom) -> Index:
    """What multiplies `atom` in the terms that hold it."""
    terms = {}
    for monomial, scale in terms_of(index).items():
        if atom in monomial:
            position = monomial.index(atom)
            terms[monomial[:position] + monomial[position + 1 :]] = scale
    return from_terms(terms)


def nested_atoms(index: Index | None) -> Iterator[Atom]:
    """Every atom in an index, at any depth."""
    if isinstance(index, Poly):
        for atom in index.atoms:
            yield atom
            for arg in atom.args:
                if isinstance(arg, Poly):
                    yield from nested_atoms(arg)


def symbols_of(indices: Iterable[Index | None]) -> set[Atom]:
    return {atom for index in indices for atom in nested_atoms(index) if atom.kind == "symbol"}


def evaluate(index: Index, values: Mapping[Atom, int]) -> int:
    """The value of an index, with hints for the symbols that `values` leaves out."""
    if not isinstance(index, Poly):
        return index
    return sum(
        scale * math.prod(_evaluate_atom(atom, values) for atom in monomial)
        for monomial, scale in index.terms.items()
    )


def hint(size: Index) -> int:
    return _hint(size) if isinstance(size, Poly) else size


@lru_cache(maxsize=1 << 12)
def _hint(size: Poly) -> int:
    return evaluate(size, {})


def _evaluate_atom(atom: Atom, values: Mapping[Atom, int]) -> int:
    if atom in values:
        return values[atom]
    if atom.kind == "symbol":
        return atom.args[2]
    left, right = (evaluate(arg, values) for arg in atom.args)
    match atom.kind:
        case "//":
            return left // max(right, 1)
        case "%":
            return left % max(right, 1)
        case "min":
            return min(left, right)
        case "max":
            return max(left, right)
    return left


def _grouped(index: Index) -> str:
    return f"({index})" if isinstance(index, Poly) and not single_atom(index) else str(index)


@lru_cache(maxsize=1 << 12)
def _monomial_bounds(monomial: Monomial) -> Bounds:
    """Finite ones are integers, which never round."""
    span: Bounds = (1, 1)
    for atom in monomial:
        ends = [end if math.isinf(end) else int(end) for end in atom.bounds]
        corners = [a * b if a and b else 0 for a in span for b in ends]
        span = min(corners), max(corners)
    return span


def _floor_divide(dividend: float, divisor: float) -> float:
    if math.isinf(dividend):
        return dividend
    return -(dividend < 0) if math.isinf(divisor) else dividend // divisor


def _atom_bounds(kind: str, args: tuple[Any, ...]) -> Bounds:
    if kind == "symbol":
        return args[1]
    right = bounds(args[1])
    if kind in ("axis", "within", "value", "%"):
        return 0, max(right[1] - 1, 0)
    left = bounds(args[0])
    if kind == "//":
        corners = [_floor_divide(a, max(b, 1)) for a in left for b in right]
        return min(corners), max(corners)
    pick = min if kind == "min" else max
    return pick(left[0], right[0]), pick(left[1], right[1])
