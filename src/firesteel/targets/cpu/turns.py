"""Kernels whose inner points come in order: scatters and scans. Vectors run across their rows."""

from firesteel.ir.access import fastest_axis
from firesteel.ir.index import hint, points_in
from firesteel.ir.kinds.scan import Scan
from firesteel.ir.kinds.scatter import Scatter
from firesteel.ir.memory import Buffer
from firesteel.ir.scalar import REDUCTIONS, identity, values_in
from firesteel.targets.cpu.builder import SCALAR
from firesteel.targets.cpu.convert import ELEMENT
from firesteel.targets.cpu.loops import Nest, Ranges
from firesteel.targets.cpu.operations import operate
from firesteel.targets.cpu.plan import Sharing, cost, lanes_for, share
from firesteel.targets.cpu.point import Point

_SHORTEST_STRETCH = 256  # of a row that one thread updates, so that it has whole lines of the cache


class Turns:
    def __init__(self, kernel: Scan | Scatter, native_lanes: int) -> None:
        self.kernel, self.lanes = kernel, SCALAR
        self.scratch: list[Buffer] = []
        steps = dict.fromkeys(kernel.outer, 1)
        self.vector_axis = axis if (axis := fastest_axis(kernel)) in steps else None
        if self.vector_axis:
            self.lanes = steps[self.vector_axis] = lanes_for(self.vector_axis, 2 * native_lanes)
            if isinstance(kernel, Scatter):
                steps[self.vector_axis] = _SHORTEST_STRETCH
        row = max(hint(points_in(kernel.inner)), 1)
        self.sharing = share(steps, row, cost(kernel.roots) + 2) if steps else Sharing({}, 1)

    def emit(self, point: Point, ranges: Ranges) -> None:
        # A scatter's loads see its earlier stores, so only its places may be worked out early.
        places = [value for store in self.kernel.stores for value in values_in(store.index)]
        kernel, nest = self.kernel, Nest(places, self.vector_axis, self.lanes, ranges)
        if isinstance(kernel, Scan):
            nest.run(point, kernel.outer, lambda row: self._scan(row, kernel))
        else:
            rows = len(kernel.outer) - bool(self.vector_axis)
            axes = (*kernel.outer[:rows], *kernel.inner, *kernel.outer[rows:])
            nest.run(point, axes, self._store)

    def _scan(self, row: Point, kernel: Scan) -> None:
        function, running = row.invocation.function, kernel.running
        start = identity(running.attr, running.dtype).number
        total = function.variable(function.constant(start, ELEMENT[running.dtype], self.lanes))

        def turn(point: Point) -> None:
            term = point.value(running.args[0])
            total.set(operate(REDUCTIONS[running.attr], running.dtype, total.get(), term))
            point.values[running] = total.get()
            self._store(point)

        Nest([]).run(row, kernel.inner, turn)

    def _store(self, point: Point) -> None:
        point.prepare(self.kernel.roots)
        for store in self.kernel.stores:
            point.store(store.buffer, store.index, [point.values[store.value]])
