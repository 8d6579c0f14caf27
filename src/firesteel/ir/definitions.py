"""A pointwise stage, as a function from the elements of its buffer to their values."""

from dataclasses import dataclass

from firesteel.ir.access import stride
from firesteel.ir.algebra import Substitution, are_nested, unravel
from firesteel.ir.index import Index
from firesteel.ir.program import Kernel
from firesteel.ir.scalar import Expr, rewrite, under


@dataclass(frozen=True)
class Definition:
    stage: Kernel
    strides: list[Index]

    def at(self, read: Expr) -> Expr:
        """The expression behind a load."""
        assert read.index is not None
        (store,) = self.stage.stores
        if read.index == store.index and not read.args:
            return store.value
        point = dict(zip(self.stage.outer, unravel(read.index, self.strides), strict=True))
        visit = under(read.args[0]) if read.args else None
        return rewrite([store.value], Substitution(point), visit)[0]


def definition_of(stage: Kernel) -> Definition | None:
    """For a stage that fills its buffer, with its loops in the order of that buffer's memory."""
    index = stage.stores[0].index
    strides: list = [stride(index, axis) for axis in stage.outer]
    if None in strides or not are_nested([axis.extent for axis in stage.outer], strides):
        return None
    return Definition(stage, strides)
