"""An `except` clause in compiled code must see the errors of the ops that it guards.

An op that can fail on its values is left to eager mode. Any op can run out of memory, but few ever
do. So those stay in the graph, and `contain/rerun.py` has the frame run again if it comes to that.
"""

from dataclasses import dataclass
from typing import Any

from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._guards import TracingContext

from firesteel.compat.patching import Original
from firesteel.reporting.journal import Journal
from firesteel.semantics.except_clauses import Catch, what_is_caught
from firesteel.semantics.graph_breaks import break_graph
from firesteel.semantics.rules import EagerRule

_MARK = "firesteel_handlers"  # on the context of a trace


@dataclass
class Handlers:
    """For one attempt at a frame."""

    journal: Journal
    may_break: bool
    _breaks_at: Catch = Catch.VALUES
    _most: Catch = Catch.NOTHING

    @staticmethod
    def around_this_graph() -> "Handlers | None":
        """None if no handler waits for a lack of memory in the graph that is being compiled."""
        return getattr(TracingContext.try_get(), _MARK, None)

    def at_op(self, original: Original, graph: Any, *call: Any, **more: Any) -> Any:
        """A row of `compat/patches.py`."""
        kind, target, arguments, *_ = *call, more.get("args", ())
        tx = graph.current_tx if kind in ("call_function", "call_method") else None
        while tx is not None:
            if caught := what_is_caught(target, arguments, tx):
                if self.may_break and caught >= self._breaks_at:
                    break_graph(self.journal, EagerRule.HANDLED_OP, target)
                self._most = max(self._most, caught)
                setattr(graph.tracing_context, _MARK, self)
            tx = getattr(tx, "parent", None)
        return original(graph, *call, **more)

    def cannot_rerun(self) -> None:
        """Have Dynamo trace the frame again, with a break at each op whose memory is in doubt."""
        if self.may_break and self._most >= Catch.MEMORY and self._breaks_at is not Catch.MEMORY:
            self._breaks_at = Catch.MEMORY
            raise TensorifyScalarRestartAnalysis  # the one restart that a backend may ask for
