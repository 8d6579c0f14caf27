"""Runs the program of a seed, and shrinks one that fails."""

import re
import warnings
from dataclasses import replace
from functools import partial

import torch

import firesteel
from sweeps import known, ledger
from sweeps.ledger import Outcome
from sweeps.python_programs.generator import generate
from sweeps.python_programs.program import Program
from sweeps.python_programs.watching import Seen, watch


def arguments_of(seed: int) -> dict[str, bool]:
    return {"fullgraph": seed % 7 == 0} | ({"dynamic": True} if seed % 11 == 0 else {})


def judge(program: Program, arguments: dict[str, bool]) -> Outcome:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _judge(program, arguments)


def _judge(program: Program, arguments: dict[str, bool]) -> Outcome:
    firesteel.reset()
    expected = watch(program, lambda step: step)
    actual = watch(program, partial(firesteel.compile, **arguments))
    report = firesteel.report().to_dict()
    outcome = partial(Outcome, kernels=report["kernels"])
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if arguments["fullgraph"] and isinstance(got.error, torch._dynamo.exc.TorchDynamoException):
            return outcome(ledger.SKIPPED, ledger.error_text(got.error))
        if difference := _difference(got, want):
            is_new_error = got.error is not None and want.error is None
            return outcome(
                ledger.ERROR if is_new_error else ledger.WRONG, f"call {number}: {difference}"
            )
    faults = [each["error"] for each in report["fallbacks"]]
    if not faults:
        return outcome(ledger.PASSED)
    is_by_design = arguments["fullgraph"] and all("Left to eager mode" in each for each in faults)
    is_contained = is_by_design or _fails_in_torch_alone(program, arguments)
    return outcome(ledger.CONTAINED if is_contained else ledger.ERROR, faults[0][:300])


def _fails_in_torch_alone(program: Program, arguments: dict[str, bool]) -> bool:
    """If it does not, the fallback hides a fault in one of our corrections."""
    firesteel.reset()
    expected = watch(program, lambda step: step)
    traced = watch(program, partial(torch.compile, backend="aot_eager", **arguments))
    return any(map(_difference, traced, expected))


def _difference(got: Seen, want: Seen) -> str | None:
    if got.error is not None and want.error is None:
        return ledger.error_text(got.error)
    for (here, found), (place, wanted) in zip(got.facts, want.facts, strict=False):
        if (here, found) != (place, wanted):
            return f"{place} is {wanted} in eager mode, but {here} is {found}"[:300]
    return None


def run(seed: int) -> Outcome:
    outcome = judge(generate(seed), arguments_of(seed))
    if outcome.status in ledger.FAULTS:
        small = f"{arguments_of(seed)}\n{shrink(seed)[0]}"
        for reason, pattern in known.PYTHON_PROGRAMS.items():
            if re.search(pattern, small, re.DOTALL):
                return replace(outcome, status=ledger.KNOWN, detail=reason)
    return outcome


def shrink(seed: int) -> tuple[Program, Outcome]:
    """Drop calls, statements and variables for as long as the program still fails."""
    program, arguments = generate(seed), arguments_of(seed)
    outcome = judge(program, arguments)
    while outcome.status != ledger.PASSED:
        for smaller in program.smaller():
            if (found := judge(smaller, arguments)).status == outcome.status:
                program, outcome = smaller, found
                break
        else:
            break
    return program, outcome
