"""Loop nests. The emitters of pointwise kernels and of reductions fill in their bodies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from firesteel.ir.algebra import exact_quotient
from firesteel.ir.index import Atom
from firesteel.ir.scalar import Expr
from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.memory import first_lanes
from firesteel.targets.cpu.point import Point

Body = Callable[[Point], None]
Ranges = dict[Atom, tuple[Value, Value | None]]  # a range with no end is a single point


@dataclass(frozen=True)
class Nest:
    """`roots` are what the body will need: each part is computed as far out as it can be."""

    roots: Sequence[Expr]
    vector_axis: Atom | None = None
    lanes: int = 0
    ranges: Ranges = field(default_factory=dict)
    on_entry: Body | None = None  # runs first in the innermost loop

    def range(self, point: Point, axis: Atom) -> tuple[Value, Value | None]:
        return self.ranges.get(axis) or (point.index(0), point.index(axis.extent))

    def run(self, point: Point, axes: Sequence[Atom], body: Body) -> None:
        if self.on_entry and not axes:
            self.on_entry(point)
        point.prepare(self.roots)
        if not axes:
            body(point)
            return
        axis, (start, stop) = axes[0], self.range(point, axes[0])

        def inside(inner: Point) -> None:
            self.run(inner, axes[1:], body)

        if stop is None:
            inside(point.at(axis, start))
        elif axis is self.vector_axis:
            self.vectors(point, axis, start, stop, inside)
        else:
            with point.invocation.function.loop(start, stop) as position:
                inside(point.at(axis, position))

    def vectors(self, point: Point, axis: Atom, start: Value, stop: Value, body: Body) -> None:
        function, lanes = point.invocation.function, self.lanes
        has_tail = exact_quotient(axis.extent, lanes) is None
        is_short = isinstance(axis.extent, int) and axis.extent < lanes
        # AVX-512's masks are nearly free, so one loop does for both, and builds in half the time.
        if not has_tail or is_short or "avx512bw" in function.module.features:
            with function.loop(start, stop, lanes) as position:
                tail = first_lanes(stop - position, lanes) if has_tail else None
                body(point.across(axis, position, lanes, tail))
            return
        whole = stop - ((stop - start) & (lanes - 1))
        with function.loop(start, whole, lanes) as position:
            body(point.across(axis, position, lanes, None))
        with function.when(whole < stop):
            body(point.across(axis, whole, lanes, first_lanes(stop - whole, lanes)))
