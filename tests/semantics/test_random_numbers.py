"""Python's own generators draw as they do without a compiler."""

import random

import pytest
import torch

from tests.marks import since
from tests.programs import compare, matches_eager, until


@pytest.mark.parametrize(
    "fullgraph", [False, pytest.param(True, marks=since(2, 10, lacking="item() in a whole graph"))]
)
def test_a_random_gain_scales_a_tensor(fullgraph):
    def program(compile):
        random.seed(1)
        step = compile(lambda x: x * random.uniform(0.5, 1.5) + 1, fullgraph=fullgraph)
        return [step(torch.randn(7)) for _ in range(3)], random.random()

    compare(program, rules=[] if fullgraph else ["python_random"], needs=["at_draws"])


@matches_eager(needs=until((2, 14), "leave_generator_opaque"))
def test_a_programs_own_generator_advances(compile):
    generator = random.Random(0)
    step = compile(lambda x: x + generator.randint(0, 1000))
    return [step(torch.arange(5)) for _ in range(4)], generator.random()


@matches_eager(rules=["python_random"], needs=["at_new_generators"])
def test_a_new_generator_without_a_seed_differs_at_each_call(compile):
    def shuffled(x):
        y, order = x + 1, list(range(30))
        random.Random().shuffle(order)
        return y, order

    step = compile(shuffled)
    return step(torch.ones(2))[1] != step(torch.ones(2))[1]
