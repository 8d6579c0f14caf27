"""Seeded random chains of products of a few rows keep their meaning, whatever is fused."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.lowered import GPU
from tests.references import interpreted

WIDTH = 128


def linear(x, w):
    return F.linear(x, w.float()) / 400


def written_between(x, y, w):
    normed = F.rms_norm(y, [WIDTH])
    y.add_(x)
    return linear(normed, w) + y


def cached(x, y, w):
    position = x[0, :1].gt(0).long()
    y.index_copy_(0, position, linear(x, w)[:1])
    return linear(x, w.flip(0)) + y


# Each takes two tensors of rows and a weight.
STEPS = [
    lambda x, y, w: linear(x, w) + y,
    lambda x, y, w: linear(F.rms_norm(x + y, [WIDTH]), w),
    lambda x, y, w: linear(n := F.layer_norm(x, [WIDTH]), w) + n,
    lambda x, y, w: F.silu(linear(x, w)) * linear(x, w.t()),
    lambda x, y, w: linear(x, w) * linear(x, torch.cat([w, w // 2]))[:, 64:192],
    lambda x, y, w: linear(x.softmax(0), w).view(-1, 4, 32).transpose(0, 1).reshape(x.shape),
    lambda x, y, w: linear(linear(x, w).tanh(), w).roll(5, 1) + linear(y, w),
    lambda x, y, w: linear(x / x.norm(), w) - linear(x, w).mean(1, keepdim=True),
    written_between,
    cached,
]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_chain(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), rng.randrange(n + 2), rng.randrange(2)) for n in range(3)]

    def function(x, y, weights):
        values = [x, y]
        for step, other, number in steps:
            values.append(step(values[-1] * 1.5, values[other], weights[number]))
        return values[-1], values[-2]

    torch.manual_seed(seed)
    x, y = (torch.randn(2 + seed % 3, WIDTH) for _ in "xy")
    weights = [torch.randint(-60, 60, (WIDTH, WIDTH), dtype=torch.int8) for _ in range(2)]
    interpreted(function, x, y, weights, device=GPU, rtol=1e-4, atol=1e-4)
