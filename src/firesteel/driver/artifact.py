"""What compiling one ATen graph gives, and the cache stores. It is data, equal cold and warm."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel.ir.device import Devices
from firesteel.ir.origin import Caution
from firesteel.lowering.graph import Effects, Graph
from firesteel.runtime.plan import Plan
from firesteel.targets.target import Run

# The tensors that a forward graph saves with other strides than the traced ones: by name, their
# dimensions from the slowest to the fastest.
SavedLayouts = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Artifact:
    role: str
    effects: Effects
    interface: str
    devices: Devices
    plan: Plan
    saved_layouts: SavedLayouts  # those that a forward graph gives, or a backward graph expects
    cautions: tuple[Caution, ...]


@dataclass(frozen=True)
class Branch:
    """A compiled subgraph of `cond` or `while_loop`. It is a constant of the plan around it."""

    artifact: Artifact
    returns_one: bool

    def as_function(self, run: Run) -> Callable[..., Any]:
        if self.returns_one:
            return lambda *inputs: run(list(inputs))[0]
        return lambda *inputs: tuple(run(list(inputs)))


def interface_of(graph: Graph) -> str:
    """Equal for graphs that take and give the same values, so that one can replace the other."""
    ends = [(end, getattr(end, "meta", None)) for end in (*graph.inputs, *graph.output.args)]
    return hashlib.sha256(repr(ends).encode()).hexdigest()
