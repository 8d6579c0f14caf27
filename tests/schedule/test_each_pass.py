"""Each pass alone keeps the meaning of seeded random programs, with the interpreter as judge."""

import functools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from firesteel.contain.snapshot import copies_of
from firesteel.ir.printer import program_text
from firesteel.ir.verifier import verify
from firesteel.lowering.lower import lower
from firesteel.runtime.interpreter import interpret
from firesteel.schedule.passes import passes
from tests.lowered import CPU, GPU, plain_graphs

SEEDS = range(40)
SHAPES = [(2, 12, 5, 16), (3, 6, 7, 9), (1, 24, 11, 32), (2, 18, 23, 4)]
# Thresholds so low that tensors of these sizes meet every one of them.
EAGER_TUNING = {"enough_rows": 64, "row_chunk": 7, "column_chunk": 3, "longest_column_chunk": 5}
DEVICES = [
    CPU,
    GPU,
    replace(CPU, tuning=replace(CPU.tuning, **EAGER_TUNING)),
    replace(GPU, tuning=replace(GPU.tuning, **EAGER_TUNING, small_matrix=0, few_reads=0)),
]


def written_in_part(x, y):
    x = x * 2
    x[:, 1] = y[:, 0].sin()
    return x


def over_lists(x, y):
    """Kernels of two kinds in turn, as an optimiser has for weights of two types."""
    pieces = [
        x.flatten()[:8],
        (y * 9).long().flatten()[:24],
        y.flatten()[:40],
        x.long().flatten()[:16],
    ]
    return (
        x
        + sum(
            piece.sort().values[-1] for piece in torch._foreach_mul([p.detach() for p in pieces], 3)
        ).cos()
    )


def group_norm(x, y):
    return F.group_norm(x.contiguous(memory_format=torch.channels_last), 3) + y


# Each takes two tensors of one shape, and gives a third.
STEPS = [
    lambda x, y: x * y.sigmoid() + 1,
    lambda x, y: (x - y).tanh(),
    lambda x, y: x.softmax(-1) + y.softmax(1),
    lambda x, y: x - y.mean((0, 2), keepdim=True),
    lambda x, y: x / (1 + y.var()),
    lambda x, y: x * y.amax(2, keepdim=True).cos() + y.sum(2, keepdim=True).sin(),
    lambda x, y: F.layer_norm(x + y, x.shape[-1:]),
    lambda x, y: x.transpose(1, 3).contiguous().sin().transpose(1, 3) + y,
    lambda x, y: x.flip(2) + y.roll(2, -1),
    lambda x, y: torch.cat([-x[..., x.size(3) // 2 :], y[..., : x.size(3) // 2]], -1),
    lambda x, y: F.pad(x, (2, 0))[..., :-2] * F.avg_pool2d(y, 3, 1, 1),
    lambda x, y: x.flatten(1).exp().sqrt().view(x.shape).log() + y,
    lambda x, y: x.gather(1, y.argsort(1)).cos(),
    lambda x, y: x.cumsum(2).sin() * y,
    written_in_part,
    over_lists,
    group_norm,
]


def random_function(generator, trains):
    steps = [generator.choice(STEPS) for _ in range(generator.randint(2, 5))]
    operands = [[generator.randrange(n + 2) for _ in range(2)] for n in range(len(steps))]
    writes_back = generator.random() < 0.4 and not trains

    def function(x, y):
        values = [x, y]
        for number, (step, (first, second)) in enumerate(zip(steps, operands, strict=True)):
            values.append(step(values[-1 if number % 2 else first], values[second]))
        if writes_back:
            y.copy_(values[-1].detach())
        return values[-1], values[2].sum(1)

    return function


@functools.cache
def histories(seed):
    """For each graph of a random function: its inputs, ATen's results, and its program as lowering
    and then each pass left it."""
    generator, device = random.Random(seed), DEVICES[seed % len(DEVICES)]
    torch.manual_seed(seed)
    x, y = torch.randn(2, *generator.choice(SHAPES), dtype=torch.float64).unbind()
    x = x.clone(memory_format=generator.choice([torch.channels_last, torch.contiguous_format]))
    inputs = x.requires_grad_(seed % 3 == 0), y.clone()
    function, found = random_function(generator, x.requires_grad), []
    for graph, given, expected in plain_graphs(
        function, *inputs, device=device, dynamic=seed % 7 == 6
    ):
        programs = {"lower": lower(graph, {device.name: device})}
        for name, transform in passes({device.name: device}).items():
            programs[name] = transform([*programs.values()][-1])
        found.append((given, expected, programs))
    assert found, f"seed {seed} was not captured"
    return found


def meaning(program, inputs):
    inputs = copies_of(inputs)
    return interpret(program, inputs), inputs


def test_lowering_gives_atens_results():
    for seed in SEEDS:
        for inputs, expected, programs in histories(seed):
            actual = meaning(programs["lower"], inputs)[0]
            torch.testing.assert_close(actual, expected, msg=f"seed {seed}: {{}}".format)


@pytest.mark.parametrize("name", [each for each in passes({}) if each != "products"])  # in float32
def test_a_pass_keeps_the_meaning(name):
    changed = 0
    for seed in SEEDS:
        for inputs, _, programs in histories(seed):
            before = [*programs.values()][[*programs].index(name) - 1]
            if program_text(programs[name]) != program_text(before):
                changed += 1
                verify(programs[name], name)
                actual, expected = meaning(programs[name], inputs), meaning(before, inputs)
                torch.testing.assert_close(actual, expected, msg=f"seed {seed}: {{}}".format)
    assert changed >= 2, "these seeds hardly reach the pass"
