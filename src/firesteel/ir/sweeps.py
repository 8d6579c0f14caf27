"""The order of work inside a kernel, which both targets follow."""

from dataclasses import dataclass

from firesteel.ir.index import nested_atoms
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import Expr


@dataclass(frozen=True)
class Sweep:
    """One run over the inner axes. It needs only the reductions of earlier sweeps."""

    reductions: tuple[Expr, ...]
    stores: tuple[Store, ...]

    @property
    def roots(self) -> list[Expr]:
        return [node.args[0] for node in self.reductions] + [store.value for store in self.stores]


@dataclass(frozen=True)
class SweepPlan:
    sweeps: tuple[Sweep, ...]
    last_stores: tuple[Store, ...]  # once for each outer point, after every sweep
    per_inner_point: frozenset[Expr]  # all other expressions have one value for each outer point


def plan_sweeps(kernel: Kernel) -> SweepPlan:
    depth: dict[Expr, int] = {}
    varying: set[Expr] = set()
    for node in kernel.nodes:
        depth[node] = max((depth[child] for child in node.children), default=0) + (
            node.op == "reduce"
        )
        if node.op != "reduce" and (_steps(kernel, node) or not varying.isdisjoint(node.children)):
            varying.add(node)
    reductions = [node for node in kernel.nodes if node.op == "reduce"]
    inner_stores = [store for store in kernel.stores if kernel.is_inner(store.index)]
    count = max(
        [depth[node] for node in reductions] + [depth[s.value] + 1 for s in inner_stores], default=0
    )

    def sweep_of(store: Store) -> int:
        # Memory that the kernel also reads must stay as it was until the last sweep.
        return count - 1 if store.buffer in kernel.reads else depth[store.value]

    sweeps = tuple(
        Sweep(
            tuple(node for node in reductions if depth[node] == position + 1),
            tuple(store for store in inner_stores if sweep_of(store) == position),
        )
        for position in range(count)
    )
    last_stores = tuple(store for store in kernel.stores if not kernel.is_inner(store.index))
    return SweepPlan(sweeps, last_stores, frozenset(varying))


def _steps(kernel: Kernel, node: Expr) -> bool:
    """Whether an inner axis moves a node's index directly, and not through a computed value."""
    return any(atom.kind == "axis" and atom in kernel.inner for atom in nested_atoms(node.index))
