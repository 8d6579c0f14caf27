"""The sizes, numbers and alignments of one call of a segment."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from firesteel.ir.host import Value
from firesteel.ir.index import Atom, Index, Poly, evaluate
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.program import map_leaves, symbols_in
from firesteel.runtime.replay.steps import Op
from firesteel.targets.commands import LIBRARY_ALIGNMENT, Operand, Signature


@dataclass(frozen=True)
class Case:
    symbols: Mapping[Atom, int]
    numbers: Mapping[Value, Any]  # those that library calls take
    residues: Mapping[Value, int]  # of the inputs' addresses. Any other buffer is aligned.

    def size(self, size: Index) -> int:
        return evaluate(size, self.symbols)

    def layout(self, tensor: Buffer | View) -> Operand:
        sizes, strides = (tuple(map(self.size, each)) for each in (tensor.sizes, tensor.strides))
        return Operand(sizes, strides, tensor.dtype)

    def offset(self, view: View) -> int:
        """In bytes."""
        return self.size(view.offset) * view.dtype.size

    def signature(self, op: Op) -> Signature:
        args, kwargs = map_leaves((op.args, op.kwargs), self._concrete)
        results = {path: self.layout(item) for item, path in op.results.items()}
        return Signature(op.function, args, kwargs, results)

    def _concrete(self, leaf: Any) -> Any:
        if isinstance(leaf, View):
            residue = self.residues.get(leaf.buffer, 0) + self.offset(leaf)
            return replace(self.layout(leaf), residue=residue % LIBRARY_ALIGNMENT)
        if isinstance(leaf, Handle):
            return self.numbers[leaf]
        return self.size(leaf) if isinstance(leaf, Poly) else leaf


class Evaluator:
    """A tree of sizes as one Python function, for what is worked out anew in each replay."""

    def __init__(self, tree: Any) -> None:
        self._symbols = symbols_in(tree)
        names = ", ".join(map(repr, self._symbols))
        self._function = eval(f"lambda {names}: {tree!r}", {"torch": torch})

    def __call__(self, case: Case) -> Any:
        return self._function(*map(case.symbols.__getitem__, self._symbols))
