"""Runs the case of a seed between guard pages."""

import random
from dataclasses import replace

from sweeps import ledger
from sweeps.judging import Reference
from sweeps.ledger import Outcome
from sweeps.memory import Guarded
from sweeps.products.cases import FAMILIES, Case
from sweeps.trial import Setup, attempt


def case_of(seed: int) -> tuple[Case, Setup]:
    draw = random.Random(seed)
    case, trains = FAMILIES[seed % len(FAMILIES)](draw), draw.random() < 0.5
    for each in case.inputs:
        each.requires_grad_(trains and each.is_floating_point())
    setup = Setup(
        symbolic=draw.random() < 0.15,
        vectors=draw.choice(["host", "host", "avx2", "avx512"]),
        guarded=Guarded(at_end=draw.random() < 0.7),
        cross_builds=draw.random() < 0.04,
    )
    return case, setup


def run(seed: int) -> Outcome:
    (function, inputs, description), setup = case_of(seed)
    outcome = attempt([Reference(function, inputs)], setup)
    if outcome.status == ledger.PASSED:
        return outcome
    layouts = [(tuple(each.shape), each.stride()) for each in inputs]
    return replace(outcome, detail=f"{outcome.detail} ({description}, {layouts})")
