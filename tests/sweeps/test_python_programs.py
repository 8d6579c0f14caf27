import pytest

from sweeps import ledger
from sweeps.python_programs.generator import generate
from sweeps.python_programs.program import Call, Program, Statement, Variable
from sweeps.python_programs.running import judge, run
from tests.programs import switched_off


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_python_keeps_its_results_and_side_effects(first):
    outcomes = {seed: run(seed) for seed in range(first, first + 10)}
    assert {seed: each for seed, each in outcomes.items() if each.status in ledger.FAULTS} == {}
    assert any(each.status == ledger.PASSED and each.kernels for each in outcomes.values())


def test_a_lost_side_effect_is_found():
    recent = Variable(0, "OrderedDict", "argument", "OrderedDict(a=1, b=2)")
    use = Statement(f"{recent.path}.move_to_end('a')")
    program = Program((recent,), (use,), (Call((), (0, 0.5, "a")),))
    assert judge(program, {"fullgraph": False}).status == ledger.PASSED
    with switched_off("write_back_whole"):
        assert judge(program, {"fullgraph": False}).status == ledger.WRONG


def test_a_seed_names_one_python_program():
    assert generate(5) == generate(5) != generate(6)
