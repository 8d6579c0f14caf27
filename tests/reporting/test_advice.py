import copy
import logging
import time
import zlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.ir.origin import Origin
from firesteel.reporting.advice import advice_for
from firesteel.reporting.records import (
    Fallback,
    FrameTime,
    GraphBreak,
    GraphRecord,
    Recompile,
    Records,
    Time,
    Uncompiled,
)
from firesteel.reporting.remedies import _RULES
from firesteel.semantics.rules import EagerRule
from tests.eager import assert_same

ITEM = "Unsupported Tensor.item() call"
LIBRARY = "/env/site-packages/diffusers/unet.py"


def recompile(line, cause, seconds, guard=""):
    return Recompile("a.py", line, f"{cause}, from 1 to 2", guard, cause, "Keep it.", seconds)


def causes(records, lost=None):
    return [each.cause[:12] for each in advice_for(Records(records), lost)]


def test_like_causes_are_one_piece_of_advice_with_the_costliest_line_first():
    records = Records([GraphBreak("a.py", line, ITEM) for line in (3, 5)])
    [advice] = advice_for(records, {("a.py", 3): 0.001, ("a.py", 5): 0.002})
    assert advice.costliest_places == [("a.py", 5), ("a.py", 3)]
    assert advice.effect == "2 graph breaks, up to 3.0 ms a step"


def test_unmeasured_an_uncompiled_function_comes_first_and_then_the_longest_wait():
    records = [
        GraphBreak("a.py", 1, ITEM),
        *[recompile(2, "short", 1.0)] * 3,
        recompile(3, "long", 4.0),
        GraphBreak("a.py", 4, "Data-dependent branching"),
        Uncompiled("loop", "a.py", 4),
    ]
    assert causes(records) == ["An `if`, `wh", "long", "short", "A tensor is "]
    measured = {("a.py", 1): 0.0035, ("a.py", 4): 0.0001}
    assert causes(records, measured) == ["long", "A tensor is ", "short", "An `if`, `wh"]


def test_a_recompile_has_its_share_of_what_is_compiled_after_its_frame():
    records = Records([recompile(2, "size", 1.0), FrameTime(4.0), Time("building", 6.0)])
    assert advice_for(records)[0].compile_seconds == 1.5


def test_a_value_that_is_carried_over_a_break_recompiles_for_that_break():
    records = [GraphBreak("a.py", 3, ITEM), recompile(3, "carried", 2.0, "___stack0 == 1.5")]
    [advice] = advice_for(Records(records))
    assert (advice.kind, advice.compile_seconds) == ("break", 2.0)


def test_the_limit_counts_for_the_commonest_cause():
    limit = Fallback("recompiling", "f", "a.py", 2, "RecompileLimit"), Uncompiled("f", "a.py", 2)
    records = Records([recompile(2, "rare", 9.0), *[recompile(2, "step", 1.0)] * 7, *limit])
    first, second = advice_for(records)
    assert (first.cause, first.uncompiled, second.uncompiled) == ("step", ["f"], [])


def test_a_line_of_a_library_is_not_for_the_user_to_edit():
    [advice] = advice_for(Records([GraphBreak(LIBRARY, 3, ITEM)]))
    assert "is in diffusers" in advice.remedy


def test_each_rule_with_a_remedy_exists():
    assert _RULES.keys() - {rule.name.lower() for rule in EagerRule} == {"no_kernel"}


@torch.compiler.disable
def kept_out(x):
    return x + 1


BREAKS = {
    "`print` is called": lambda x: print(end="") or x,
    "A tensor is read as a Python number": lambda x: x + x.sum().item(),
    "An `if`, `while` or `assert`": lambda x: x + 1 if x.sum() > 0 else x,
    "A mask or `nonzero`": lambda x: x[x > 0],
    "`unique` gives a result": lambda x: torch.unique(x),
    "`kept_out` is under": lambda x: kept_out(x),
    "The clock is read": lambda x: time.time() and x,
    "`zlib.crc32` is not Python": lambda x: x + zlib.crc32(b"") % 2,
    "A message is logged": lambda x: LOG.debug("seen") or x,
    "A tensor is copied": lambda x: copy.deepcopy(x),
    "Code under a checkpoint": lambda x: checkpoint(lambda x: SEEN.append(1) or x + 1, x, **ANEW),
}
LOG = logging.getLogger(__name__)
SEEN, ANEW = [], {"use_reentrant": False}


@pytest.mark.filterwarnings("ignore:.*(Dynamo does not know|Graph break due to)")
@pytest.mark.parametrize("cause", BREAKS)
def test_a_break_is_told_in_the_users_terms_at_the_users_line(cause):
    def function(x):
        return BREAKS[cause](x.sin()).cos()

    x = torch.arange(4.0)
    assert_same(firesteel.compile(function, backend="eager", strict=True)(x), function(x))
    advice = firesteel.report().to_dict()["advice"][0]
    assert advice["cause"].startswith(cause)
    assert advice["places"] == [{"file": __file__, "line": BREAKS[cause].__code__.co_firstlineno}]


def test_a_break_in_a_loop_is_said_to_cost_its_function():
    def looping(x):
        for _ in range(3):
            x = helper(x.sin())
        return x

    def helper(x):
        return kept_out(x.cos())

    x = torch.arange(4.0)
    assert_same(firesteel.compile(looping, strict=True)(x), looping(x))
    assert firesteel.report().to_dict()["advice"][0]["uncompiled"] == ["looping"]


def test_a_recompile_takes_no_blame_for_what_runs_uncompiled_on_its_line():
    op = GraphRecord("inference", (), (Origin("n", "mine.op.default", "a.py", 2),), 0, {})
    first, second = advice_for(Records([recompile(2, "size", 1.0), op]), {("a.py", 2): 0.01})
    assert ("custom op" in first.cause, first.seconds_a_step, second.seconds_a_step) == (
        True,
        0.01,
        0,
    )
