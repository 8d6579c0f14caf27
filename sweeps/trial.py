"""One function against eager mode, and whose fault it is if they differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sweeps import chips, ledger, routes
from sweeps.judging import Reference
from sweeps.ledger import Outcome
from sweeps.memory import Guarded
from sweeps.routes import Function, Work


@dataclass(frozen=True)
class Setup:
    public: bool = False  # through `firesteel.compile`, which symbolic sizes need
    symbolic: bool | None = False  # None: from the second size on
    warm: bool = False  # once more, from the cache
    vectors: str = "host"
    guarded: Guarded = Guarded()  # noqa: RUF009
    cross_builds: bool = False


def attempt(references: Sequence[Reference], setup: Setup) -> Outcome:
    """The references are of one function. There are several only with symbolic sizes."""
    function, work = references[0].function, Work()
    with chips.forced(setup.vectors) as kernels, setup.guarded.for_kernels():
        if setup.public or setup.symbolic:
            compiled = routes.public(function, strict=True, dynamic=setup.symbolic)
            outcome, work = _compare(references, compiled, setup.guarded), routes.reported_work()
            if setup.warm and outcome.status == ledger.PASSED:
                compiled = routes.public(function, strict=True, dynamic=setup.symbolic)
                outcome = _compare(references, compiled, setup.guarded)
        else:
            compiled = routes.direct(function, references[0].eager.results, work)
            outcome = _compare(references, compiled, setup.guarded)
    if setup.cross_builds and (problem := chips.cross_build(kernels)):
        outcome = Outcome(ledger.ERROR, problem)
    return replace(outcome, kernels=work.kernels, library_calls=sorted(work.library_calls))


def judge(references: Sequence[Reference], setup: Setup) -> Outcome:
    """Like `attempt`, but a fault of torch's front end need only be contained."""
    outcome = attempt(references, setup)
    if outcome.status == ledger.PASSED:
        return outcome
    function = references[0].function
    if setup.public or setup.symbolic:
        traced = routes.public_front_end_alone(function, setup.symbolic)
    else:
        traced = routes.front_end_alone(function, references[0].eager.results)
    theirs = _compare(references, traced)
    if theirs.status == ledger.PASSED:
        return outcome
    contained = _compare(references, routes.public(function, strict=False, dynamic=setup.symbolic))
    if contained.status == ledger.PASSED:
        return replace(outcome, status=ledger.CONTAINED, detail=theirs.detail)
    if contained.detail != theirs.detail:
        return replace(outcome, status=contained.status, detail=contained.detail)
    return replace(outcome, status=ledger.NOT_CONTAINED, detail=contained.detail)


def _compare(
    references: Sequence[Reference], compiled: Function, guarded: Guarded | None = None
) -> Outcome:
    for reference in references:
        try:
            if difference := reference.difference(compiled, guarded):
                return Outcome(ledger.WRONG, difference)
        except Exception as error:
            return Outcome(ledger.ERROR, ledger.error_text(error))
    return Outcome(ledger.PASSED)
