"""What compiling one ATen graph gives, and the cache stores. It is data, equal cold and warm."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from firesteel.ir.device import Devices
from firesteel.ir.origin import Caution
from firesteel.lowering.graph import Effects, Graph
from firesteel.runtime.plan import Plan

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


def interface_of(graph: Graph) -> str:
    """Equal for graphs that take and give the same values, so that one can replace the other."""
    ends = [(end, getattr(end, "meta", None)) for end in (*graph.inputs, *graph.output.args)]
    return hashlib.sha256(repr(ends).encode()).hexdigest()
