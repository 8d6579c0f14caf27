"""A compile leaves the global random generators alone, since other threads draw from them."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.programs import TORCH_ALONE, compare, leaf

DRAWS = {"torch": lambda: torch.randint(2**62, ()).item(), "python": random.random}


@pytest.mark.parametrize(
    ("generator", "needs"),
    # "TraceWithoutRewinding" and "spare_pythons_generator" cannot be switched off.
    [
        ("torch", [TORCH_ALONE, "leave_generators_alone", "preserve_without_rewinding"]),
        ("python", [TORCH_ALONE]),
    ],
)
def test_a_thread_that_draws_during_a_compile_gets_no_number_twice(generator, needs, monkeypatch):
    drawn = []

    def draw_elsewhere():
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(DRAWS[generator]).result())

    @torch.compiler.allow_in_graph
    def sine(x):
        draw_elsewhere()  # in Dynamo, and in AOTAutograd
        return x.sin()

    def program(compile):
        drawn.clear()
        compile(lambda x: sine(x) + 1)(leaf(8)).sum().backward()
        for _ in range(3):
            draw_elsewhere()
        return len(drawn) - len(set(drawn))

    compare(program, needs=needs)


def test_a_program_can_still_set_pythons_state():
    def program(compile):
        random.seed(0)
        state = random.getstate()
        random.random()
        result = compile(torch.sin)(torch.ones(2))
        random.setstate(state)
        return result, random.random()

    compare(program)
