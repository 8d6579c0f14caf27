"""What older releases of torch get wrong. Newer ones must get it right by themselves."""

import subprocess
import sys
from collections import OrderedDict, defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from tests.programs import between, compare, matches_eager, until


@matches_eager(needs=["raise_for_missing_name"])
def test_a_library_can_try_a_name_that_torch_lacks(compile):
    def portable(x):
        try:
            return torch.compiler.not_yet_invented(x)
        except AttributeError:
            return x.sin()

    return compile(portable)(torch.randn(3))


def test_a_models_output_that_is_made_between_graphs_keeps_its_fields():
    def forward(x):
        for _ in range(2):  # With a break in a loop, this frame runs as Python.
            x = doubled(x)
            torch._dynamo.graph_break()
        return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=x)

    def doubled(x):
        return x * 2

    compare(lambda compile: OrderedDict(compile(forward)(torch.randn(3)).items()))


class Lora(nn.Module):
    """As kohya's scripts apply one."""

    def __init__(self, layer):
        super().__init__()
        self.down, self.up, self.multiplier = nn.Linear(4, 1), nn.Linear(1, 4), 1
        self.plain, layer.forward = layer.forward, self.forward

    def forward(self, x):
        return self.plain(x) + self.up(self.down(x)).sin() * self.multiplier


@matches_eager(needs=["reach_methods_owner"])
def test_a_lora_that_has_taken_over_a_layers_forward_is_in_its_graph(compile):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    lora, compiled, results = Lora(model[0]), compile(model, fullgraph=True), []
    for lora.multiplier in (1, 3):
        results.append(torch.autograd.grad(compiled(x).sum(), lora.up.weight))
    return results


@matches_eager(needs=["divide_in_floats"])
def test_a_quotient_of_integers_with_symbolic_sizes_is_a_float(compile):
    return compile(lambda counts: counts / (counts + 2), dynamic=True)(torch.arange(5))


@matches_eager(rules=until((2, 7), "container_method"), needs=["at_lazy_objects"])
def test_a_new_defaultdict_is_returned_as_one(compile):
    return type(compile(lambda x: (x + 1, defaultdict(list)))(torch.ones(2))[1])


DRAWS_AFTER_A_CONTEXT_MANAGER = """
import torch
from tests.programs import compare

class Quiet:
    def __enter__(self): pass
    def __exit__(self, *error): pass

def step(x):
    with Quiet():
        return x.sin()

def draws(compile):
    return compile(step)(torch.randn(3)), torch.randn(3)

compare(draws, needs=["import_no_test_tools"])
"""


def test_tracing_a_context_manager_seeds_nothing():
    """In a process that has not imported torch's test tools yet."""
    command = [sys.executable, "-c", DRAWS_AFTER_A_CONTEXT_MANAGER]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("empty", [torch.empty, torch.ops.aten.empty.out])
def test_empty_resizes_its_out_argument(empty):
    def refill(buffer):
        empty((3, 5), out=buffer)
        return buffer.fill_(2.0) + 1

    def program(compile):
        buffer = torch.empty(0)
        return compile(refill)(buffer), buffer

    compare(program, rules=between((2, 8), (2, 12), "resized_out"), needs=["at_empty_with_out"])
