"""Stores at computed places, some of which may be the same."""

from firesteel.ir.algebra import Substitution
from firesteel.ir.index import Atom, Index, symbol
from firesteel.ir.kinds.structured import Structured
from firesteel.ir.program import Kernel


class Scatter(Structured):
    """Only points that differ in their inner axes may meet. Those take turns, in order, and each
    sees what the earlier ones stored. So the last store stays, and sums repeat bit for bit."""

    @property
    def fixed_axes(self) -> tuple[Atom, ...]:
        return self.inner

    @property
    def turn(self) -> dict[Atom, Index]:
        """A symbol for each inner axis."""
        return {axis: symbol(f"turn_{axis}", 0, 0) for axis in self.inner}

    @property
    def is_intact(self) -> bool:
        return True

    def takes_in(self, later: Kernel) -> bool:
        return False

    def expansion(self) -> list[Kernel]:
        """One turn."""
        loops = Kernel(self.outer, (), self.stores, self.origins)
        return [loops.rewritten(Substitution(self.turn))]
