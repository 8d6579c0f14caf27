"""What the scheduler and the interpreter ask of a structured kernel."""

from abc import ABC, abstractmethod

from firesteel.ir.index import Atom, hint, points_in
from firesteel.ir.program import Kernel
from firesteel.ir.scalar import STRUCTURED, Expr, walk


class Structured(Kernel, ABC):
    """Its stores hold expressions that only its kind has, such as `dot`. Their operands are its
    slots, and what surrounds them is its epilogue. So a pass that only renames or drops things
    treats it as any kernel."""

    @property
    def fixed_axes(self) -> tuple[Atom, ...]:
        return self.axes

    @property
    def streamed(self) -> frozenset[Expr]:
        """The loads that are made so often that what they read is better stored."""
        return frozenset()

    def admits(self, read: Expr, value: Expr) -> bool:
        """Whether the expression behind a load may take its place."""
        return read not in self.streamed

    def evaluations(self, read: Expr) -> int:
        """About how often a load is made."""
        return hint(points_in(read.axes))

    def takes_in(self, later: Kernel) -> bool:
        """Whether a kernel may join it, if their points match. This is a pointwise epilogue that
        changes nothing that is still being read."""
        changed = {buffer.storage for buffer in later.writes}
        is_fed = not set(self.writes).isdisjoint(later.reads)
        return is_fed and not later.inner and changed.isdisjoint(self.needs)

    @property
    def is_intact(self) -> bool:
        """False once a rewrite has left it without the form that targets rely on. Each store
        needs the kind's own expressions, so that dropping others leaves it of its kind."""
        return all(any(node.op in STRUCTURED for node in walk(each.roots)) for each in self.stores)

    @abstractmethod
    def expansion(self) -> list[Kernel]:
        """Plain loops that define what it does."""
