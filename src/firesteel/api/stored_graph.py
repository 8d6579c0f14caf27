"""A graph of a stored frame, from the cache. Nothing has been traced for it."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from firesteel.cache.entries import Ticket
from firesteel.cache.store import Cache
from firesteel.contain.call import Compiled
from firesteel.contain.captured import Captured
from firesteel.contain.faults import Reporter
from firesteel.contain.op import GuardedArtifact
from firesteel.driver.artifact import Artifact
from firesteel.ir.origin import CompilerError


def restore(
    reporter: Reporter,
    captured: Captured,
    ticket: Ticket,
    files: Mapping[str, str],
    tensors: Sequence[Any],
) -> Compiled:
    """`files` says where each has moved. `tensors` are all that the frame is given."""
    cache = Cache(reporter.settings.cache)
    entry, source = ticket.load(cache, files, tensors), StoredGraph(cache, ticket)
    reporter = replace(reporter, captured=captured)
    runs = [GuardedArtifact(each.role, source, reporter, each).run for each in entry.artifacts]
    return Compiled(entry.wrappers.around((), ticket.is_bare, *runs), source.evict)


class StoredGraph:
    """The provenance of its artifacts. A fault goes up to the frame, which is traced again."""

    def __init__(self, cache: Cache, ticket: Ticket) -> None:
        self._cache, self._ticket, self.key = cache, ticket, uuid.uuid4()

    def aten_graph(self, role: str) -> NoReturn:
        raise CompilerError("loading", f"the cached code of a frame's {role} graph has failed")

    def saved_layouts(self) -> NoReturn:
        self.aten_graph("backward")

    def has_run(self, artifact: Artifact) -> None:
        pass

    def evict(self) -> None:
        self._cache.remove(self._ticket.variant)
