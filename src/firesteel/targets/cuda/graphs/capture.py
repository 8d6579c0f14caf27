"""Captures library calls one by one, twice each, and notes all the memory that they touch.

Nothing runs, so all operands can lie on top of each other in one block.
"""

import functools
import struct
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import byref, c_void_p
from dataclasses import dataclass, field, replace

import torch

from firesteel.compat import private
from firesteel.diagnose.handlers import is_from_a_handler
from firesteel.ir.origin import CompilerError
from firesteel.lowering.dropout import draws_numbers
from firesteel.targets.commands import LIBRARY_ALIGNMENT, Operand, Signature
from firesteel.targets.cuda import driver
from firesteel.targets.cuda.graphs import allocations
from firesteel.targets.cuda.graphs.allocations import Needs
from firesteel.targets.cuda.graphs.calls import call, viewed, writes_out
from firesteel.targets.cuda.graphs.nodes import Node, Region, Unrecordable, read_graph
from firesteel.targets.cuda.graphs.relocation import Capture

_RELAXED = 2  # the mode of capture that forbids other threads the least
# The arguments of ATen's `uniform_` begin with a length, the addresses of the generator's seed and
# offset, what the capture has drawn so far, and a flag that says that it is one.
_PROBE = struct.Struct("qQQQ?")

Outcome = Capture | Unrecordable


@dataclass(frozen=True)
class _Lane:
    stream: torch.cuda.Stream
    workspaces: list[Region] = field(default_factory=list)  # those that could not be freed


@functools.cache  # Like torch's own streams, these belong to the process.
def _lanes(device: int) -> list[_Lane]:
    return [_Lane(torch.cuda.ExternalStream(driver.new_stream(device), device)) for _ in range(2)]


def capture_twice(
    signatures: Sequence[Signature], device: torch.device
) -> list[tuple[Outcome, Outcome]]:
    operands = [_given(signature) for signature in signatures]
    span = max((each.span for given in operands for each in given), default=0)
    size = span + _start(max(map(len, operands)), is_moved=True)
    block = torch.empty(size, dtype=torch.uint8, device=device)
    frees_workspaces = allocations.free_workspaces_if_safe()
    one, other = (_Pass(lane, block, frees_workspaces) for lane in _lanes(device.index))
    with driver.on(device.index):
        firsts = one.capture(signatures, [None] * len(signatures))
        needs = [Needs.of(each.allocated if isinstance(each, Capture) else ()) for each in firsts]
        # Most calls share the stream's segments, but a random one gets a pool to itself.
        most = Needs(*map(max, zip(*needs, strict=True)))
        needs = [own if _is_random(s) else most for s, own in zip(signatures, needs, strict=True)]
        return list(zip(firsts, other.capture(signatures, needs), strict=True))


def _given(signature: Signature) -> list[Operand]:
    return [*signature.operands, *(signature.results.values() if writes_out(signature) else ())]


def _start(number: int, is_moved: bool) -> int:
    """Where an operand begins in the block. Each moves by an odd multiple that is its own."""
    return (4 * number + is_moved * (422 * number + 75)) * LIBRARY_ALIGNMENT


def _is_random(signature: Signature) -> bool:
    return draws_numbers(signature.function, signature.args, signature.kwargs)


@dataclass(frozen=True)
class _Pass:
    lane: _Lane
    block: torch.Tensor
    frees_workspaces: bool

    def capture(
        self, signatures: Sequence[Signature], needs: Sequence[Needs | None]
    ) -> list[Outcome]:
        """A call that has its `needs`, as the first pass found them, has all its memory moved."""
        stream, watch = self.lane.stream, private.cuda_memory_history(self.block.device.index)
        with (
            torch.cuda.stream(stream),
            watch if allocations.is_caching() else nullcontext() as seen,
        ):
            found = list(map(self._attempt, signatures, needs))
        if seen is None:
            return found
        lists = allocations.in_history(seen, stream.cuda_stream, len(found), self.lane.workspaces)
        return [
            replace(each, allocated=own) if isinstance(each, Capture) else each
            for each, own in zip(found, lists, strict=True)
        ]

    def _attempt(self, signature: Signature, needs: Needs | None) -> Outcome:
        try:
            return self._capture(signature, needs)
        except (Unrecordable, CompilerError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or is_from_a_handler(error):
                raise
            return Unrecordable(str(error))  # without the traceback, which keeps tensors alive

    def _capture(self, signature: Signature, needs: Needs | None) -> Capture:
        device, operands, is_random = self.block.device, _given(signature), _is_random(signature)
        given = [
            Region(self.block.data_ptr() + _start(n, needs is not None) + each.residue, each.span)
            for n, each in enumerate(operands)
        ]
        tensors = list(map(viewed, (private.tensor_at(*each, device) for each in given), operands))
        with self._capturing(is_random) as graph:
            pads = allocations.pads(needs) if needs else []
            allocations.mark()
            try:
                results = [
                    Region(result.data_ptr(), traced.span)
                    for result, traced in zip(
                        call(signature, tensors, device), signature.results.values(), strict=True
                    )
                ]
                if is_random:
                    self.block[:4].view(torch.float32).uniform_()
            except BaseException as error:  # All that the graph allocates must be freed inside it.
                if not is_from_a_handler(error):
                    traceback.clear_frames(error.__traceback__)
                raise
            finally:
                allocations.mark()
                pads.clear()
                if self.frees_workspaces:
                    allocations.free_workspaces()
        [(nodes, allocated)] = graph
        [own] = allocations.between_marks(allocated) or [[]]
        capture = Capture(nodes, given, own, [] if writes_out(signature) else results)
        return _with_generator(capture) if is_random else capture

    @contextmanager
    def _capturing(self, is_random: bool) -> Iterator[list[tuple[list[Node], list[Region]]]]:
        found: list[tuple[list[Node], list[Region]]] = []
        if is_random:  # The generator serves only torch's captures, and no other thread meanwhile.
            graph = torch.cuda.CUDAGraph(keep_graph=True)
            with torch.inference_mode(False):  # or its state could not be written later
                graph.capture_begin(capture_error_mode="relaxed")
            try:
                yield found
            finally:
                graph.capture_end()
            found.append(read_graph(c_void_p(graph.raw_cuda_graph())))
            return
        stream, handle = c_void_p(self.lane.stream.cuda_stream), c_void_p()
        driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            try:
                yield found
            finally:
                driver.call("cuStreamEndCapture", stream, byref(handle))
            found.append(read_graph(handle))
        finally:
            driver.succeeds("cuGraphDestroy", handle)


def _with_generator(capture: Capture) -> Capture:
    *nodes, probe = capture.nodes
    length, seed, offset, draws, is_captured = _PROBE.unpack_from(probe.arguments)
    if length != 1 or not is_captured:
        raise Unrecordable("this torch passes the generator's state in another form")
    return replace(capture, nodes=nodes, generator=(seed, offset), draws=draws)
