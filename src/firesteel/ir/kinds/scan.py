"""A running sum or product along the one inner axis."""

from functools import cached_property

from firesteel.ir.algebra import Substitution
from firesteel.ir.index import Atom, axis
from firesteel.ir.kinds.structured import Structured
from firesteel.ir.program import Kernel
from firesteel.ir.scalar import (
    Expr,
    holds,
    identity,
    reduce,
    rewrite,
    structured,
    where,
)


def running(kind: str, term: Expr) -> Expr:
    """The terms up to this one, reduced by `kind`."""
    return structured("running", term.dtype, term, attr=kind)


class Scan(Structured):
    @property
    def fixed_axes(self) -> tuple[Atom, ...]:
        return self.inner

    @cached_property
    def running(self) -> Expr:
        return next(node for node in self.nodes if node.op == "running")

    def expansion(self) -> list[Kernel]:
        (along,), kind = self.inner, self.running.attr
        earlier = axis(self.spare_number, along.extent)
        (term,) = rewrite(self.running.args, Substitution({along: earlier.index}))
        so_far = where(holds(along.index - earlier.index), term, identity(kind, term.dtype))
        loops = Kernel(self.axes, (earlier,), self.stores, self.origins)
        return [loops.replacing({self.running: reduce(kind, so_far)})]
