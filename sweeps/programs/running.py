"""Runs the program of a seed, and shrinks one that fails."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import fields, replace

from sweeps import chips, ledger
from sweeps.judging import Reference
from sweeps.ledger import Outcome
from sweeps.memory import Guarded
from sweeps.programs import themes
from sweeps.programs.generator import generate
from sweeps.programs.program import Program
from sweeps.surroundings import Surroundings
from sweeps.trial import Setup, attempt, judge

FIRST_THEMED_SEED = 10_000


def case_of(seed: int) -> tuple[Program, Setup]:
    """The periods have no common factor, so every combination comes up."""
    setup = Setup(
        symbolic=seed % 11 == 0,
        public=seed % 29 == 0,
        vectors=list(chips.VECTORS)[seed % 5],
        guarded=Guarded(at_end=seed % 3 > 0),
        cross_builds=seed % 23 == 0,
    )
    if seed < FIRST_THEMED_SEED:
        return generate(seed, setup.symbolic), setup
    program = themes.generate(seed)
    symbolic = len(program.sizes) > 1
    public = symbolic or program.surroundings.forward != "none" or seed % 2 == 0
    # Half of the programs whose sizes change are compiled for their first sizes at first.
    symbolic = symbolic and (seed % 2 == 0 or None)
    return program, replace(setup, symbolic=symbolic, public=public, warm=public and seed % 7 < 3)


def _references(program: Program, device: str) -> list[Reference]:
    """None if eager mode refuses, as when a write spoils what a gradient needs."""
    function = program.function()
    try:
        return [Reference(function, each, program.surroundings) for each in program.calls(device)]
    except (RuntimeError, IndexError, NameError, ValueError, ZeroDivisionError):
        return []


def run(seed: int, device: str) -> Outcome:
    program, setup = case_of(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        references = _references(program, device)
        return judge(references, setup) if references else Outcome(ledger.SKIPPED)


def shrink(seed: int, device: str) -> tuple[Program, Outcome]:
    """Drop results and statements for as long as the program still fails."""
    program, setup = case_of(seed)
    outcome = attempt(_references(program, device), setup)
    while outcome.status != ledger.PASSED:
        for smaller in _smaller(program):
            references = _references(smaller, device)
            if references and _kind(found := attempt(references, setup)) == _kind(outcome):
                program, outcome = smaller, found
                break
        else:
            break
    return program, outcome


def _kind(outcome: Outcome) -> tuple[str, list[str]]:
    return outcome.status, re.findall(r"[a-z]{5,}", outcome.detail)[:2]


def _smaller(program: Program) -> Iterator[Program]:
    statements, results = program.statements, program.results
    for field in fields(Surroundings):
        if getattr(program.surroundings, field.name) != field.default:
            plainer = replace(program.surroundings, **{field.name: field.default})
            yield replace(program, surroundings=plainer)
    for result in results if len(results) > 1 else ():
        yield replace(program, results=(result,))
    for place in reversed(range(len(statements))):
        rest = statements[:place] + statements[place + 1 :]
        name = statements[place].partition(" = ")[0]
        kept = tuple(result for result in results if result != name)
        yield replace(program, statements=rest, results=kept or (program.inputs[0].name,))
