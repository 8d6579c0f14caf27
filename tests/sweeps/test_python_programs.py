from unittest import mock

import pytest

from sweeps import ledger
from sweeps.python_programs.generator import generate
from sweeps.python_programs.program import Call, Program, Statement, Variable
from sweeps.python_programs.running import judge, run
from tests.marks import one_in, since
from tests.programs import empty_cache


@since(2, 7, lacking="a way to trace a module that is made twice")
@pytest.mark.parametrize("first", one_in(2, range(0, 40, 10)))
def test_random_python_keeps_its_results_and_side_effects(first):
    outcomes = {seed: run(seed) for seed in range(first, first + 10)}
    assert {seed: each for seed, each in outcomes.items() if each.status in ledger.FAULTS} == {}
    assert any(each.status == ledger.PASSED and each.kernels for each in outcomes.values())


def test_a_lost_side_effect_is_found():
    def forget(self, cg, *rest, **named):
        pass

    log = Variable(0, "list", "argument", "[1]")
    note = Statement(f"{log.path}.append(n)")
    program = Program((log,), (note,), (Call((), (0, 0.5, "a")),))
    assert judge(program, {"fullgraph": False}).status == ledger.PASSED
    forgetting = mock.patch("torch._dynamo.side_effects.SideEffects.codegen_update_mutated", forget)
    with forgetting, empty_cache():
        assert judge(program, {"fullgraph": False}).status == ledger.WRONG


def test_a_seed_names_one_python_program():
    assert generate(5) == generate(5) != generate(6)
