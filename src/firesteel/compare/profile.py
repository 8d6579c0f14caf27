"""Where one step's time goes, by the user's line."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType

from firesteel.compare.blame import Blame
from firesteel.compare.meters import Profiler
from firesteel.compare.observations import Profile
from firesteel.compare.tracing import Frame, Inside, LineTracer, frames_of
from firesteel.ir.origin import label_of
from firesteel.reporting.measured import Spent, Work
from firesteel.reporting.records import Place, Records, place_of

# Compiling would leave these as library calls, so it loses little to run them in eager mode.
_HEAVY = re.compile(r"mm$|matmul|linear$|conv|attention|linalg|fft|sort|topk|einsum|rnn|lstm|gru")
_WAITS = re.compile("cu(da)?(.*Synchronize|Memcpy)")
_BACKWARD_STEP = "autograd::engine::evaluate_function"
_TIME = itemgetter(0)

Frames = tuple[Frame, ...]
Events = Sequence[tuple[int, Any]]


class _Op(NamedTuple):
    start: int
    end: int
    name: str


class StepMeter:
    """Backward stays on this thread meanwhile, where its kernels can see that lines are wanted."""

    def __init__(self, device: torch.device | None) -> None:
        self._is_on_gpu = device is not None and device.type == "cuda"
        self.tracer = LineTracer()
        self._profiler = Profiler(is_labelled=True, use_device="cuda" if self._is_on_gpu else None)
        self._threads = torch.autograd.set_multithreading_enabled(False)
        self._tracing = self.tracer.following()
        self._tracing.__enter__()

    def stop(self, records: Records) -> Profile:
        self._tracing.__exit__(None, None, None)
        self._threads.__exit__(None, None, None)
        if self._is_on_gpu:
            torch.cuda.synchronize()
        step = _Step(self._profiler.stop(), self.tracer, records)
        profile, blame = Profile(is_on_gpu=self._is_on_gpu), Blame(records)
        for frames, spent, nanoseconds in step.on_gpu() if self._is_on_gpu else step.on_cpu():
            profile.spent[spent] += nanoseconds / 1e9
            if cause := blame(frames, spent):
                profile.blamed[spent, cause] += nanoseconds / 1e9
        return profile


class _Step:
    """The profiler's events beside the tracer's lines. Time outside compiled calls is left out."""

    def __init__(self, events: Events, tracer: LineTracer, records: Records) -> None:
        self._labels = _labels_in(records)
        self._is_opaque = not self._labels  # Another backend's kernels have none.
        custom = {label_of(call.op, [call]): place_of(call) for call in records.custom_ops}
        self._on_host = [each for each in events if each[1].device_type() == DeviceType.CPU]
        self._on_device = [e for _, e in events if e.device_type() != DeviceType.CPU]
        self._moments = [(-1, ()), *((time, frames_of(link)) for time, link in tracer.moments)]
        self._moments = sorted([*self._moments, *self._in_backward()], key=_TIME)
        self._ops: list[_Op] = []
        for start, event in self._on_host:
            op = _Op(start, start + event.duration_ns(), event.name())
            if op.name in custom:
                self._look_inside(op, custom[op.name])
            elif op.name in self._labels or op.name.startswith("aten::"):
                self._ops += [op] if not self._ops or start >= self._ops[-1].end else []

    def _look_inside(self, op: _Op, place: Place) -> None:
        """The ops that a custom one calls run in eager mode. All else in it is its own kernel."""
        first, last = (bisect_right(self._moments, time, key=_TIME) for time in op[:2])
        inside = (Frame(place, range(0), Inside.CUSTOM_OP),)
        self._moments[first:last] = (op.start, inside), (op.end, self._moments[last - 1][1])

    def _in_backward(self) -> Iterator[tuple[int, Frames]]:
        """A step of autograd counts for the line of the op that it differentiates.

        Its hooks come first, and are left out. Only the function after them always knows its op.
        """
        forward: dict[int, Frames] = {}
        end_of_step = 0
        for start, event in self._on_host:
            end, op = start + event.duration_ns(), event.sequence_nr()
            if event.name().startswith(_BACKWARD_STEP):
                end_of_step = end
            elif op >= 0 and event.fwd_thread_id():
                yield start, forward.get(op, ())
                yield max(end, end_of_step), self._frames_at(start)
            elif op >= 0:
                forward[op] = self._frames_at(start)

    def _frames_at(self, time: int) -> Frames:
        return self._moments[bisect_right(self._moments, time, key=_TIME) - 1][1]

    def _op_at(self, time: int) -> str | None:
        begun = bisect_right(self._ops, time, key=_TIME)
        return self._ops[begun - 1].name if begun and time < self._ops[begun - 1].end else None

    def on_cpu(self) -> Iterator[tuple[Frames, Spent, float]]:
        for op in self._ops:
            yield from self._of_op(op.start, op.name, op.end - op.start)
        in_graphs = Work.KERNEL if self._is_opaque else Work.LAUNCHING
        yield from self._on_the_host(
            self._ops, {Inside.GRAPH: in_graphs, Inside.CUSTOM_OP: Work.LIBRARY}
        )

    def on_gpu(self) -> Iterator[tuple[Frames, Spent, float]]:
        calls = [(start, event) for start, event in self._on_host if event.name().startswith("cu")]
        launched = {event.correlation_id(): start for start, event in calls}
        for kernel in self._on_device:
            if (time := launched.get(kernel.correlation_id())) and not kernel.is_user_annotation():
                yield from self._of_op(time, self._op_at(time), kernel.duration_ns())
        waits = [_Op(t, t + e.duration_ns(), "") for t, e in calls if _WAITS.match(e.name())]
        yield from self._on_the_host(waits, {Inside.GRAPH: Work.LAUNCHING})

    def _of_op(self, time: int, name: str | None, length: int) -> Iterator[Any]:
        if not (frames := self._frames_at(time)):
            return
        inside, places = frames[0].inside, [frames[0].place]
        if name in self._labels:
            work, places = self._labels[name]
        elif inside is Inside.GRAPH:
            work = Work.LIBRARY if name else Work.KERNEL
        elif inside is Inside.CUSTOM_OP and name is None:
            work = Work.LIBRARY
        else:
            work = Work.HEAVY if _HEAVY.search(name or "") else Work.EAGER
        yield from ((frames, Spent(place, work), length / len(places)) for place in places)

    def _on_the_host(self, others: Sequence[_Op], works: Mapping[Inside, Work]) -> Iterator[Any]:
        """All the time of each moment that lies in none of `others`. By default it is Python's."""
        ends = [op.end for op in others]
        for (start, frames), (end, _) in pairwise(self._moments):
            length, position = end - start, bisect_right(ends, start)
            while frames and position < len(others) and others[position].start < end:
                length -= min(end, ends[position]) - max(start, others[position].start)
                position += 1
            if frames and length > 0:
                work = works.get(frames[0].inside, Work.PYTHON)
                yield frames, Spent(frames[0].place, work), length


def _labels_in(records: Records) -> dict[str | None, tuple[Work, list[Place]]]:
    steps = [(k.name, k.origins, Work.KERNEL) for graph in records.graphs for k in graph.kernels]
    steps += [(c.op, (c,), Work.LIBRARY) for graph in records.graphs for c in graph.library_calls]
    return {
        label_of(name, origins): (
            work,
            [*{(each.file, each.line) for each in origins if each.file}] or [(None, None)],
        )
        for name, origins, work in steps
    }
