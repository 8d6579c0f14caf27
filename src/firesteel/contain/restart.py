"""A frame from the cache, with its graphs under the same containment as fresh ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, Protocol

import torch
from torch._dynamo.types import ConvertFrameReturn
from torch.fx import GraphModule

from firesteel.cache.frames.entries import FrameSlot
from firesteel.cache.frames.evidence import Findings
from firesteel.cache.frames.sizes import SizeMemory, Sizes
from firesteel.cache.frames.witness import Witness
from firesteel.cache.graph_key import reach_of
from firesteel.cache.surroundings import Reach
from firesteel.cache.uncacheable import Uncacheable, optional
from firesteel.capture.nodes import GraphFunction
from firesteel.compat.patches import Scope
from firesteel.compat.patching import applied
from firesteel.contain.call import GuardedCall
from firesteel.contain.captured import Captured
from firesteel.contain.faults import Fault, Reporter
from firesteel.contain.snapshot import copies_of, like_in_autograd, without_trace
from firesteel.reporting.records import Event, Fallback, Recompile, Reused


class Past(Protocol):
    """What a frame has had from the cache, or has given it, since Dynamo was last reset."""

    stored: set[str]
    sizes: Sizes


class Restart:
    """One attempt at a frame."""

    def __init__(self, frame: Any, fullgraph: bool, reporter: Reporter, past: Past) -> None:
        self._reporter, self._past = reporter, past
        self._optional = partial(optional, strict=reporter.settings.strict, what="frame")
        self._slot = FrameSlot(frame, fullgraph, reporter.settings)
        self._witness, self._records = Witness(), list[tuple[Any, Any]]()
        self._withdrawals: list[Callable[[], None]] = []  # Graphs hold this, and not the frame.
        past.sizes = self._slot.changing_sizes() | past.sizes
        self._sizes = SizeMemory(past.sizes)

    def load(self, hooks: Any, state: Any, is_first: bool) -> ConvertFrameReturn | None:
        config = torch._dynamo.config
        is_limited = len(self._past.stored) >= config.recompile_limit or config.error_on_recompile
        if is_limited and not is_first:
            return None
        with self._optional("load"):
            for key in self._slot.keys(is_first):
                if key in self._past.stored or not (
                    loaded := self._slot.load(key, self._restore, hooks, state)
                ):
                    continue
                self._past.stored.add(key)
                self._past.sizes |= loaded.product.sizes
                self._withdrawals.append(loaded.withdraw)
                for record_key, record in loaded.product.notes:
                    if not (is_first and isinstance(record, Recompile)):
                        moved = replace(record, file=loaded.files.get(record.file, record.file))
                        self._reporter.journal.record(moved, record_key)
                return loaded.result
        return None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            self._reporter.journal.watched(self._records),
            applied(Scope.SIZES, self._sizes),
            applied(Scope.WITNESS, self._witness),
        ):
            yield

    def save(self, result: ConvertFrameReturn) -> None:
        if self._witness.output is None or not result.apply_to_code:
            return
        with self._optional("save"):
            self._slot.remember(self._sizes.seen)
            if any(isinstance(record, Fallback) for _, record in self._records):
                raise Uncacheable("a part of it fell back")
            notes = [each for each in self._records if isinstance(each[1], Event | Reused)]
            self._past.stored.add(
                self._slot.save(result, self._witness, self._sizes.seen, notes, _stand_in)
            )

    def _restore(self, found: Findings, files: dict[str, str], data: Any) -> Any:
        graph, ticket = data
        compiled = self._reporter.restore(self._reporter, graph, ticket, files, found.tensors)
        mend = partial(_mend, self._reporter, graph, compiled.evict, self._withdrawals)
        return GuardedCall(graph, compiled, self._reporter, mend)


def _mend(
    reporter: Reporter,
    graph: Captured,
    evict: Callable[[], None],
    withdrawals: list[Callable[[], None]],
    error: Exception,
    inputs: Any,
) -> GraphFunction | None:
    """The search for a fault needs the fakes of a trace, so that waits for the next call."""
    try:
        with without_trace(inputs):
            graph.eager(*like_in_autograd(copies_of(inputs), inputs))
    except Exception:
        return None
    for drop in (evict, *withdrawals):
        drop()
    outcome = "This call runs in eager mode, and the next is compiled anew."
    reporter.report(Fault("launching", error, graph.beginning, outcome))
    return graph.eager


def _stand_in(reaches: list[Reach], value: Any) -> Any:
    if isinstance(value, GuardedCall):
        if value.ticket is None:
            raise Uncacheable("one of its graphs is not kept")
        reaches.append(value.ticket.reach)
        return value.graph, value.ticket
    if isinstance(value, Captured):
        reaches.append(reach_of(value.module, ()))
    if type(value) is MethodType and isinstance(value.__self__, GraphModule):
        raise Uncacheable("a graph runs in eager mode")
    return None
