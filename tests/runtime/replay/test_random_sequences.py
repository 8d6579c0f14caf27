"""Seeded sequences of calls, as a job might make them, give what they give in eager mode."""

import random
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from tests.eager import assert_same
from tests.runtime.replay.layers import strictly

WIDTH, ACTIONS = 16, 24


def model(x, first, second, total):
    hidden = F.layer_norm(F.gelu(x @ first), [WIDTH])
    total.mul_(0.5).add_(hidden.detach().mean(0))
    hidden = F.dropout(hidden, 0.25) if x.is_cuda else hidden
    return (hidden.logcumsumexp(0) @ second).tanh() + x, hidden.sum(0)


@contextmanager
def on(stream):
    if stream is None:
        yield
        return
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def job(function, seed, streams, device):
    chance, held = random.Random(seed), []
    torch.manual_seed(seed)

    def new(*shape):
        return (torch.randn(shape) / 3).to(device)

    weights, total = [torch.nn.Parameter(new(WIDTH, WIDTH)) for _ in range(2)], new(WIDTH)
    sizes, waiting = [chance.randrange(2, 14) for _ in range(3)], []
    for _ in range(ACTIONS):
        action, weight = chance.random(), chance.choice(weights)
        if action < 0.6:
            is_training = chance.random() < 0.6
            with on(stream := chance.choice(streams)), torch.set_grad_enabled(is_training):
                y, summary = function(new(chance.choice(sizes), WIDTH), *weights, total)
                waiting += [(y.square().mean() + summary.mean(), stream)] if is_training else []
            held += [y.detach(), summary.detach()] if chance.random() < 0.5 else []
        elif action < 0.8 and waiting:  # in any order, onto the gradients that are there
            loss, stream = waiting.pop(chance.randrange(len(waiting)))
            with on(stream):
                loss.backward()
        elif action < 0.9 and not waiting:
            held.append(weight.data)
            weight.data = new(WIDTH, WIDTH)
        elif weight.grad is not None:
            held.append(weight.grad)
            weight.grad = None
    return held, total, [weight.grad for weight in weights if weight.grad is not None]


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("group", range(4))
def test_a_sequence_of_calls(device, replays, group):
    """A GPU gets 200 of them."""
    if device == "cpu" and group:
        pytest.skip("one group is enough for the stand-in")
    streams = [None] if device == "cpu" else [None, torch.cuda.Stream()]
    compiled = strictly(model, dynamic=True)
    for seed in range(50 * group, 50 * group + 50):
        found, expected = (job(each, seed, streams, device) for each in (compiled, model))
        assert_same(found, expected, rtol=1e-3, atol=1e-3)
    assert len(replays) > 50 * ACTIONS // 3
