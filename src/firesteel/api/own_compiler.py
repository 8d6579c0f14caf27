"""One of Dynamo's graphs through our own compiler: from the cache, or else traced and stored."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from firesteel.cache.store import Cache
from firesteel.cache.uncacheable import optional
from firesteel.capture.aot import compile_with_autograd, trace_again
from firesteel.capture.devices import other_device_of
from firesteel.capture.nodes import GraphFunction
from firesteel.capture.reader import read_graph
from firesteel.compat.patches import Scope
from firesteel.compat.patching import applied
from firesteel.compat.releases import Feature
from firesteel.contain.call import Compiled, GuardedCall
from firesteel.contain.captured import Captured
from firesteel.contain.faults import Reporter
from firesteel.contain.graph import GraphRecovery
from firesteel.contain.op import GuardedArtifact
from firesteel.contain.snapshot import without_trace
from firesteel.driver.artifact import Artifact, SavedLayouts, interface_of
from firesteel.driver.pipeline import Pipeline
from firesteel.ir.origin import CompilerError
from firesteel.targets.target import Run


def own_recovery(reporter: Reporter) -> GraphRecovery:
    def with_kernels(captured: Captured, inputs: Sequence[Any]) -> Compiled:
        graph = OwnGraph(captured, reporter)
        return Compiled(graph.load(inputs) or graph.trace(inputs), graph.evict, graph.ticket)

    def without_kernels(module: GraphModule, role: str) -> Run:
        """Faults in kernels are mended op by op, so a search at this level needs none."""
        pipeline = Pipeline(reporter.settings, Cache(reporter.settings.cache))
        with _disable_current_modes():
            graph = read_graph(module, role)
            return pipeline.load(pipeline.compile(graph, {node.name for node in graph.nodes}))[0]

    trial = partial(compile_with_autograd, compile_aten=without_kernels)
    return GraphRecovery("autograd", with_kernels, trial, reporter)


def restore(reporter: Reporter, captured: Captured, ticket: Any, *found: Any) -> GuardedCall:
    """A graph of a stored frame."""
    graph = OwnGraph(captured, reporter)
    return own_recovery(reporter).guard(
        captured, Compiled(graph.restore(ticket, *found), graph.evict)
    )


class OwnGraph:
    """The provenance of a graph's artifacts. They are stored once each has run without a fault."""

    def __init__(self, captured: Captured, reporter: Reporter) -> None:
        self._captured, self._cache = captured, Cache(reporter.settings.cache)
        self._reporter = replace(reporter, captured=captured)
        self._optional = partial(optional, strict=reporter.settings.strict)
        self._slot: Any = None
        self.ticket: Any = None
        self._wrappers: Any = None  # set while an entry is still to be saved
        self.key, self._is_evicted = uuid.uuid4(), False
        self._guarded: dict[str, GuardedArtifact] = {}
        self._aten: dict[str, GraphModule] = {}
        self._interfaces: dict[str, str] = {}
        self._proven: dict[str, Artifact] = {}

    def load(self, inputs: Sequence[Any]) -> GraphFunction | None:
        # Where another device's graph goes depends on the way in, which no key holds.
        if not Feature.WARM_START.is_on or other_device_of(self._module):
            return None
        entry = None
        with self._optional("look up"):
            # Imported here, so that a torch that has moved what this needs only misses.
            from firesteel.cache.entries import Slot

            self._slot = Slot(self._module, inputs, self._reporter.settings)
            entry = self._slot.load()
        if entry is not None:
            runs = self._guard_all(entry.artifacts)
            with self._optional("load"):
                is_bare, held = entry.wrappers.are_needless(inputs), self._slot.held
                compiled = entry.wrappers.around(held, is_bare, *runs)
                self.ticket = self._slot.ticket(is_bare)
                return compiled
        return None

    def restore(
        self, ticket: Any, files: Mapping[str, str], tensors: Sequence[Any]
    ) -> GraphFunction:
        self.ticket, entry = ticket, ticket.load(self._cache, files, tensors)
        return entry.wrappers.around((), ticket.is_bare, *self._guard_all(entry.artifacts))

    def trace(self, inputs: Sequence[Any]) -> GraphFunction:
        if self._slot is None:
            return compile_with_autograd(self._module, inputs, self._compile_aten)
        seen: dict[str, Any] = {}
        try:
            with applied(Scope.CACHING, seen):
                compiled = compile_with_autograd(self._module, inputs, self._compile_aten)
        except TensorifyScalarRestartAnalysis:
            with self._optional("save"):
                self._slot.save_restart()
            raise
        with self._optional("save"):
            self._wrappers = wrappers = self._slot.note_trace(seen)
            self.ticket = self._slot.ticket(is_bare := wrappers.are_needless(inputs))
            if is_bare:
                return wrappers.around((), is_bare, self._guarded["inference"].run)
        return compiled

    def aten_graph(self, role: str) -> GraphModule:
        if role not in self._aten:
            try:
                with self._captured.modes.entered(), without_trace(()):
                    graphs = trace_again(self._module)
            except Exception as error:
                raise CompilerError.of("loading", error) from error
            # The stored wrappers, and a backward pass that is under way, rely on this.
            if interface_of(read_graph(graphs[role], role)) != self._interfaces[role]:
                self.evict()
                raise CompilerError("loading", "a cached graph is now traced otherwise")
            self._aten[role] = graphs[role]
        return self._aten[role]

    def saved_layouts(self) -> SavedLayouts:
        return self._guarded["forward"].saved_layouts

    def has_run(self, artifact: Artifact) -> None:
        if self._wrappers is not None and not self._is_evicted:
            self._proven[artifact.role] = artifact
            if list(self._proven) in (["inference"], ["forward", "backward"]):
                with self._optional("save"):
                    artifacts = tuple(self._proven.values())
                    self._slot.save(self._wrappers, artifacts, self._aten.values())
                self._wrappers, self._proven = None, {}

    def evict(self) -> None:
        self._is_evicted = True
        if self._slot is not None:
            self._slot.evict()
        elif self.ticket is not None:
            self._cache.remove(self.ticket.variant)

    @property
    def _module(self) -> GraphModule:
        return self._captured.module

    def _compile_aten(self, module: GraphModule, role: str) -> Run:
        self._aten[role] = module
        return self._guard(role)

    def _guard_all(self, artifacts: Sequence[Artifact]) -> list[Run]:
        self._interfaces = {each.role: each.interface for each in artifacts}
        return [self._guard(each.role, each) for each in artifacts]

    def _guard(self, role: str, cached: Artifact | None = None) -> Run:
        self._guarded[role] = GuardedArtifact(role, self, self._reporter, cached)
        return self._guarded[role].run
