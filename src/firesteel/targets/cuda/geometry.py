"""How a kernel's points are dealt out to threads. Size hints choose this, and never a result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from firesteel.ir.access import fastest_axis, footprint, stride
from firesteel.ir.algebra import exact_quotient
from firesteel.ir.index import Atom, hint, points_in
from firesteel.ir.program import Kernel
from firesteel.ir.scalar import MATH
from firesteel.ir.sweeps import plan_sweeps

WARP = 32
WIDEST_ACCESS = 16  # bytes

_POINTWISE_THREADS = 128
_ROW_THREADS = 128
_COLUMN_THREADS = 256
_LARGEST_TEAM = 512
_REREADING_TEAM = 1024  # fewer rows are then under way, and they stay in the cache between sweeps
_BUSY_THREADS = 1 << 16  # about what keeps a large chip's memory busy
_MOST_POINTS = 32  # that one thread holds at once
_LOOP_POINTS = 16
_CODE_BUDGET = 2048  # ops in a thread's unrolled code, which NVRTC's time grows with
_MATH_COST = 12
_COST_OF_A_COPY = 4
_WINDOW_THREADS, _WINDOWS = 64, range(5, 10)  # as 3 x 3 is
_SHARED_BYTES = 40 << 10
_TILE = (16, 8)  # threads along the axis that is read in order, and the one written in order


@dataclass(frozen=True)
class Geometry:
    threads: int  # in a block
    # A thread takes this many neighbouring points along each axis. It divides the axis's extent.
    lanes: Mapping[Atom, int] = field(default_factory=dict)
    # A thread takes this many sets of lanes at once: outer ones, or in a reduction inner ones.
    unroll: int = 1
    # For a transposition: neighbouring threads cover a patch that is this long on each axis.
    tile: Mapping[Atom, int] = field(default_factory=dict)
    # The threads that share a reduction, and how far apart they are in their block.
    team: int = 1
    team_stride: int = 1

    @property
    def shared_slots(self) -> int:
        """How many partial results of one reduction cross between warps."""
        if self.team == 1 or self.team * self.team_stride <= WARP:
            return 0
        return self.threads // WARP * min(self.team_stride, WARP)


def choose_geometry(kernel: Kernel, has_lanes: bool) -> Geometry:
    cost = sum(_MATH_COST if node.op in MATH else 1 for node in kernel.nodes if node.axes)
    affordable = _power_below(_CODE_BUDGET // max(cost, 1))
    most_points = max(4, min(affordable, _MOST_POINTS))
    fastest = fastest_axis(kernel)
    wanted = min(_wanted_lanes(kernel, fastest), most_points) if fastest and has_lanes else 1
    if not kernel.inner:
        patch = _window_lanes(kernel, wanted) if cost <= _COST_OF_A_COPY and wanted > 1 else None
        return (
            Geometry(_WINDOW_THREADS, patch) if patch else _pointwise(kernel, wanted, most_points)
        )
    if fastest in kernel.inner:
        return _rows(kernel, _lanes(kernel.inner, wanted), most_points)
    return _columns(kernel, wanted, most_points)


def _power_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def power_above(number: float) -> int:
    return 1 << (max(math.ceil(number), 1) - 1).bit_length()


def _wanted_lanes(kernel: Kernel, along: Atom) -> int:
    """Enough for the narrowest of the large tensors to move 16 bytes at once."""
    moving = [(b, footprint(b, i)) for b, i in kernel.accesses if stride(i, along) != 0]
    largest = max((size for _, size in moving), default=0)
    sizes = [buffer.dtype.size for buffer, size in moving if 4 * size >= largest]
    return min(WIDEST_ACCESS // min(sizes, default=4), 8)


def _lanes(axes: Sequence[Atom], wanted: int) -> dict[Atom, int]:
    """Lanes go along the last axis, and on into the one before if they cover all of it."""
    lanes = {}
    for axis in reversed(axes):
        count = math.gcd(hint(axis.extent), wanted)
        if count > 1:
            lanes[axis], wanted = count, wanted // count
        if count != axis.extent:
            break
    return dict(reversed(lanes.items()))


def _steps(axes: Sequence[Atom], lanes: Mapping[Atom, int]) -> int:
    points = hint(points_in(axes))
    return max(points // math.prod(lanes.get(axis, 1) for axis in axes), 1)


def _window_lanes(kernel: Kernel, wanted: int) -> dict[Atom, int] | None:
    """A convolution's weight, to or from channels-last. A thread that takes the whole window of
    some channels both reads and writes 16 bytes at a time."""
    pair = kernel.outer[-2:]
    for window, channel in (pair, pair[::-1]) if len(pair) == 2 else ():
        if isinstance(window.extent, int) and window.extent in _WINDOWS:
            steps = {(stride(i, window), stride(i, channel)) for _, i in kernel.accesses}
            is_transposed = steps == {(1, window.extent), (channel.extent, 1)}
            if is_transposed and exact_quotient(channel.extent, wanted) is not None:
                return {axis: window.extent if axis is window else wanted for axis in pair}
    return None


def _pointwise(kernel: Kernel, wanted: int, most_points: int) -> Geometry:
    if across := _transposed_axis(kernel):
        last = kernel.outer[-1]
        along_last = _lanes([last], min(wanted, most_points // 4 * 2))
        room = most_points // along_last.get(last, 1)
        lanes = _lanes([across], min(wanted, room, 4)) | along_last
        return Geometry(math.prod(_TILE), lanes, tile={across: _TILE[0], last: _TILE[1]})
    lanes = _lanes(kernel.outer, wanted)
    if not lanes and len(kernel.outer) > 1:  # a short odd axis, as an image's colours are
        *others, last = kernel.outer
        if isinstance(last.extent, int) and last.extent * wanted <= most_points:
            lanes = (before := _lanes(others, wanted)) and {**before, last: last.extent}
    steps = _steps(kernel.outer, lanes)
    if steps >= 8 * _BUSY_THREADS and list(lanes) == [kernel.outer[-1]] and kernel.outer[:-1]:
        rows, last = kernel.outer[-2:]
        if _shares_much(kernel, rows, last) and exact_quotient(rows.extent, 2) is not None:
            return Geometry(_POINTWISE_THREADS, {rows: 2, **lanes})
    # Without lanes, a thread needs several loads in flight some other way.
    unroll = max(4 // math.prod(lanes.values()), 1) if steps >= 4 * _BUSY_THREADS else 1
    return Geometry(_POINTWISE_THREADS if kernel.outer else 1, lanes, unroll)


def _shares_much(kernel: Kernel, rows: Atom, last: Atom) -> bool:
    """Whether most of what is loaded is the same for each row, as a batch norm's statistics are."""
    moving = [(b.dtype.size, stride(i, rows)) for b, i in kernel.loaded if stride(i, last) != 0]
    shared = sum(size for size, step in moving if step == 0)
    return shared >= 2 * (sum(size for size, _ in moving) - shared)


def _transposed_axis(kernel: Kernel) -> Atom | None:
    """The axis along which much is read in order, where that is not the one written in order."""
    if len(kernel.outer) < 2 or hint(kernel.outer[-1].extent) < 2 * _TILE[1]:
        return None
    *others, last = kernel.outer
    strided = [(b, i) for b, i in kernel.accesses if stride(i, last) not in (0, 1, -1, 2, None)]

    def bytes_in_order(axis: Atom) -> int:
        return sum(footprint(b, i) for b, i in strided if stride(i, axis) == 1)

    best = max(others, key=bytes_in_order)
    is_large = 2 * bytes_in_order(best) >= kernel.typical_points
    return best if is_large and hint(best.extent) >= 2 * _TILE[0] else None


def _rows(kernel: Kernel, lanes: dict[Atom, int], most_points: int) -> Geometry:
    steps, rows = _steps(kernel.inner, lanes), _steps(kernel.outer, {})
    width = math.prod(lanes.values())
    most_unroll = max(min(most_points // width, 8 if width < 4 else 4), 1)
    is_static = all(isinstance(axis.extent, int) for axis in kernel.inner)
    team = max(
        power_above(steps / most_unroll),
        min(power_above(steps), max(power_above(_BUSY_THREADS / max(rows, 1)), WARP // 2)),
        1 if is_static else WARP,
    )
    rereads = team > _LARGEST_TEAM and len(plan_sweeps(kernel).sweeps) > 1
    team = min(team, _REREADING_TEAM if rereads and most_points == _MOST_POINTS else _LARGEST_TEAM)
    unroll = math.ceil(steps / team)
    if unroll > most_unroll:
        unroll = min(max(_LOOP_POINTS // width, 1), most_unroll)
    return Geometry(max(team, _ROW_THREADS), lanes, unroll, team=team)


def _columns(kernel: Kernel, wanted: int, most_points: int) -> Geometry:
    lanes = _lanes(kernel.outer, wanted)
    width, rows = math.prod(lanes.values()), _steps(kernel.inner, {})
    steps = _steps(kernel.outer, lanes)
    side_by_side = min(power_above(_steps(kernel.outer[-1:], lanes)), 8)
    threads = _COLUMN_THREADS
    # With few columns, the time goes into waiting for one load after another.
    if steps * threads // side_by_side < _BUSY_THREADS // 4 and rows > threads:
        if width > 1:
            return _columns(kernel, 1, most_points)
        threads = _LARGEST_TEAM
    most_unroll = max(min(most_points // width, 8), 1)
    team = power_above(2 * _BUSY_THREADS / steps)
    if len(plan_sweeps(kernel).sweeps) > 1:  # what a block reads again must still be near
        team = max(team, power_above(rows / most_unroll))
    team = min(team, _power_below(rows // 2), threads // side_by_side)
    unroll = min(most_unroll, math.ceil(rows / team))
    geometry = Geometry(threads, lanes, unroll, team=team, team_stride=threads // team)
    reduced_bytes = sum(max(node.dtype.size, 4) for node in kernel.nodes if node.op == "reduce")
    if geometry.shared_slots * width * reduced_bytes <= _SHARED_BYTES:
        return geometry
    if wanted > 1:
        return _columns(kernel, wanted // 2, most_points)
    return replace(geometry, team=1, team_stride=threads)
