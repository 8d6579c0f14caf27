"""Recovery from a fault that shows only on real inputs: the call is undone, and made again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch._dynamo.eval_frame import innermost_fn
from torch.autograd import forward_ad

from firesteel.capture.nodes import GraphFunction
from firesteel.compat.patching import warn_of_missing
from firesteel.compat.private import has_saving_hooks
from firesteel.contain.backward import EagerBackward
from firesteel.contain.captured import Captured
from firesteel.contain.errors import OUT_OF_MEMORY, must_pass
from firesteel.contain.faults import Fault, Reporter, error_text
from firesteel.contain.fitting import first_misfit
from firesteel.contain.signals import passing_signals
from firesteel.contain.snapshot import Snapshot, is_affordable
from firesteel.contain.verify import Verifier, coarsest_epsilon
from firesteel.ir.origin import CompilerError
from firesteel.semantics.rules import EagerRule
from firesteel.semantics.shared_memory import OverlapWatch

# Gives a function to use from now on, or None if eager mode fails on these inputs as well.
Mend = Callable[[Exception, Sequence[Any]], GraphFunction | None]


class Compiled(NamedTuple):
    run: GraphFunction
    evict: Callable[[], None] = lambda: None  # drops what a cache has kept of it
    ticket: Any = None  # by which a stored frame finds it in the cache


class GuardedCall:
    def __init__(self, graph: Captured, compiled: Compiled, reporter: Reporter, mend: Mend) -> None:
        self.graph, self.ticket = graph, compiled.ticket
        # Dynamo switches itself off around `run`, and to do so again costs microseconds.
        self._compiled = innermost_fn(compiled.run)
        self._reporter, self._mend = reporter, mend
        self._written, self._repeatable = graph.effects.written, graph.effects.is_repeatable
        self._overlap: OverlapWatch | None = None
        if self._written and sum(graph.have_memory) > 1:
            self._overlap = OverlapWatch(graph.have_memory, self._written, graph.is_fixed)
        self._backward: EagerBackward | None = None
        # While this is set, it takes the place of the usual call.
        self._detour: GraphFunction | None = self._run_first

    def run(self, *inputs: Any) -> Sequence[Any]:
        """This is on the path of every call, so each line of it counts."""
        if forward_ad._current_level >= 0:
            return self._run_aside(inputs, EagerRule.FORWARD_AD)
        if self._overlap and self._overlap.finds_one(inputs):
            return self._run_aside(inputs, EagerRule.LATE_OVERLAP)
        if self._detour is not None:
            return self._detour(*inputs)
        return self._run_compiled(inputs, None)

    def _run_compiled(self, inputs: Sequence[Any], snapshot: Snapshot | None) -> Sequence[Any]:
        backward = self._backward
        try:
            if backward is None:
                return self._compiled(*inputs)
            random = backward.random_state() if backward.random_state else None
            outputs = self._compiled(*inputs)
            backward.remember(inputs, outputs, random)
            return outputs
        except Exception as error:
            if not self._can_go_back(error, snapshot):
                raise
            failure = error
        if snapshot is not None:
            snapshot.restore(inputs)
        self.graph.modes.restore()
        self._replace(failure, inputs)
        return (self._detour or self._run_eagerly)(*inputs)

    @passing_signals()
    def _run_first(self, *inputs: Any) -> Sequence[Any]:
        """Nearly every fault shows at once, so this call keeps a way back."""
        if misfit := first_misfit(self.graph.kinds, inputs):
            self._give_up("capture", TypeError(misfit))
            return self._run_eagerly(*inputs)
        self._detour = None
        if self._repeatable and self._reporter.settings.verify:
            self._verify(inputs)
            if self._detour is not None:
                return self._detour(*inputs)
        affordable = is_affordable(inputs[index] for index in self._written)
        snapshot = Snapshot(inputs, self._written if affordable else ())
        try:
            outputs = self._run_compiled(inputs, snapshot if affordable else None)
        except BaseException:
            self._detour = self._detour or self._run_first
            raise
        if self._detour is None and self._repeatable:
            try:
                self._backward = EagerBackward.after_first_call(self, snapshot, inputs, outputs)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                warn_of_missing(f"autograd node of the form that we know ({error_text(error)})")
        return outputs

    def _verify(self, inputs: Sequence[Any]) -> None:
        try:
            verifier = Verifier(self.graph.eager, inputs, coarsest_epsilon(self.graph.module))
        except Exception:  # The user's own error, which the real run is about to raise.
            return
        try:
            verifier.check(self._compiled)
        except Exception as error:
            if must_pass(error, self._reporter):
                raise
            self._replace(error, inputs)

    def _can_go_back(self, error: Exception, snapshot: Snapshot | None) -> bool:
        if must_pass(error, self._reporter) or isinstance(error, OUT_OF_MEMORY):
            return False
        is_certain = isinstance(error, CompilerError)
        if self._reporter.is_own and self.graph.effects.has_custom_ops and not is_certain:
            return False  # Our own faults were mended below, so the error is that of the user's op.
        return self._repeatable and (snapshot is not None or not self._written)

    def _replace(self, error: Exception, inputs: Sequence[Any]) -> None:
        try:
            with self.graph.modes.entered(), passing_signals():
                self._detour = self._mend(error, inputs) or self._detour
        except Exception as second_error:
            if must_pass(second_error, self._reporter):
                raise
            self._give_up("launching", error)

    def backward_failed(self, error: Exception, inputs: Sequence[Any]) -> None:
        if must_pass(error, self._reporter):
            raise error
        reported = (fallback.error for fallback in self._reporter.journal.snapshot().fallbacks)
        is_mended = isinstance(error, CompilerError) and error_text(error) in reported
        if self._detour is None and not is_mended:
            self._replace(error, inputs)

    def backward_unsuitable(self, error: Exception) -> None:
        """The program uses this graph's gradients in a way that only eager mode allows."""
        self._give_up("autograd", error)
        self._detour = self._run_eagerly_unless_checkpointed

    def _give_up(self, stage: str, error: Exception) -> None:
        outcome = "The graph that begins there now runs in eager mode."
        self._reporter.report(Fault(stage, error, self.graph.beginning, outcome))
        self._detour = self._run_eagerly

    def _run_eagerly_unless_checkpointed(self, *inputs: Any) -> Sequence[Any]:
        """A checkpoint's second run must take the path of its first, which may be long past."""
        if has_saving_hooks():
            return self._run_compiled(inputs, None)
        return self._run_eagerly(*inputs)

    def _run_aside(self, inputs: Sequence[Any], rule: EagerRule) -> Sequence[Any]:
        rule.fire(self._reporter.journal, *self.graph.beginning)
        return self._run_eagerly(*inputs)

    def _run_eagerly(self, *inputs: Any) -> Sequence[Any]:
        try:
            return self.graph.eager(*inputs)
        except BaseException:
            self.graph.modes.restore()  # In a graph, a `with` block is only a pair of calls.
            raise
