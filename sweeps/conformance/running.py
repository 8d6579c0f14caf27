"""Runs one case: an entry in one variant, named as in "nn.functional.gelu/bfloat16"."""

import warnings
from dataclasses import replace
from typing import Any

from firesteel.lowering.lower import RULES
from sweeps import known, ledger
from sweeps.conformance.samples import VARIANTS, as_function, chosen_samples, entries
from sweeps.judging import Reference
from sweeps.ledger import Outcome
from sweeps.routes import BACKWARD
from sweeps.trial import Setup, judge

# Where each sample breaks the graph, the time grows with the square of this.
_SAMPLES_IN_A_GRAPH = 20


def run(case: str, device: str, most: int | None = None, public: bool = False) -> Outcome:
    name, variant = case.split("/")
    entry, setup = entries()[name], Setup(public, VARIANTS[variant].symbolic)
    if "empty" in name or getattr(entry, "has_nondeterministic_output", False):
        return Outcome(ledger.SKIPPED, "its values are not defined", samples=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = chosen_samples(entry, variant, device, most)
        if not samples:
            return Outcome(ledger.SKIPPED, "eager mode runs no sample", samples=0)
        starts = range(0, len(samples), _SAMPLES_IN_A_GRAPH)
        parts = [
            _judge_together(entry, samples[n : n + _SAMPLES_IN_A_GRAPH], setup) for n in starts
        ]
    return replace(
        max(parts, key=lambda part: (part.status in ledger.FAULTS, part.status != ledger.PASSED)),
        samples=len(samples),
        kernels=sum(part.kernels for part in parts),
        library_calls=sorted({op for part in parts for op in part.library_calls}),
    )


def _judge_together(entry: Any, samples: list[Any], setup: Setup) -> Outcome:
    """They go into one graph, which is quickest. To name a culprit, they run one by one."""
    outcome = together = judge([Reference(*as_function(entry, samples))], setup)
    for sample in samples if together.status in (ledger.WRONG, ledger.ERROR) else ():
        alone = judge([Reference(*as_function(entry, [sample]))], setup)
        if known.is_a_cancelling_convolution(entry.name, alone.detail):
            outcome = replace(together, status=ledger.KNOWN)
        elif alone.status in (ledger.WRONG, ledger.ERROR):
            return replace(together, detail=f"{alone.detail}, for {sample.summary()}")
    return outcome


def is_generated(outcome: Outcome) -> bool:
    """Whether kernels do all the work, or at least all but that of the gradient."""
    return outcome.kernels > 0 and all(op.startswith(BACKWARD) for op in outcome.library_calls)


def is_generated_at_times(outcome: Outcome) -> bool:
    """Whether each op that the library took has a rule, as a scatter does that only a few samples
    leave to it."""
    ops = (op for op in outcome.library_calls if not op.startswith(BACKWARD))
    return outcome.kernels > 0 and all(RULES.find(op.removeprefix("aten.")) for op in ops)


def kind_of(outcome: Outcome) -> str:
    if is_generated(outcome):
        return "generated"
    if outcome.library_calls:
        return "library calls"
    return "views" if outcome.status == ledger.PASSED else "not compiled"
