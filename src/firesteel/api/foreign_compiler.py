"""One of Dynamo's graphs through another backend, whose faults we contain."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from firesteel.capture.aot import eager_gradients
from firesteel.capture.nodes import GraphFunction
from firesteel.compat.patches import Scope
from firesteel.compat.patching import applied
from firesteel.contain.call import Compiled
from firesteel.contain.captured import Captured
from firesteel.contain.faults import Reporter
from firesteel.contain.graph import GraphRecovery
from firesteel.contain.splitter import CompileGraph
from firesteel.reporting.records import GraphRecord


def foreign_recovery(reporter: Reporter, compiler: CompileGraph) -> GraphRecovery:
    def trial(module: GraphModule, inputs: Sequence[Any]) -> GraphFunction:
        with applied(Scope.FOREIGN_AUTOGRAD), eager_gradients():
            compiled = compiler(_copy_of(module), list(inputs))
        if not callable(compiled):
            raise TypeError(f"the backend returned {compiled!r}, which cannot be called")
        return compiled

    def compile_and_record(graph: Captured, inputs: Sequence[Any]) -> Compiled:
        compiled = trial(graph.module, inputs)
        trains = torch.is_grad_enabled() and any(getattr(v, "requires_grad", 0) for v in inputs)
        reporter.journal.record(GraphRecord("forward" if trains else "inference", (), (), 0, {}))
        return Compiled(compiled)

    return GraphRecovery("backend", compile_and_record, trial, reporter)


def _copy_of(module: GraphModule) -> GraphModule:
    """A backend may rewrite the graph that it is given, and then fail."""
    graph = copy.deepcopy(module.graph)
    for node, original in zip(graph.nodes, module.graph.nodes, strict=True):
        if hasattr(original, "_dynamo_source"):
            node._dynamo_source = original._dynamo_source
    duplicate = _LazyGraphModule(module, graph)
    for name in vars(module).keys() - vars(duplicate).keys():
        setattr(duplicate, name, getattr(module, name))
    duplicate.meta.update(module.meta)
    return duplicate
