"""Small models of repeated blocks, and a check of which were reused."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs import compare

WIDTH, DEPTH = 8, 4


class Block(nn.Module):
    def __init__(self, number=0):
        super().__init__()
        self.number, self.scale = number, 0.5
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.activation = F.silu

    def mix(self, x):
        return x + self.down(self.activation(self.up(self.norm(x)))) * self.scale

    def forward(self, x):
        return self.mix(x)


class Stack(nn.Module):
    def __init__(self, kind=Block, depth=DEPTH):
        super().__init__()
        self.blocks = nn.ModuleList(map(kind, range(depth)))

    def forward(self, x, *more, **named):
        x = x * 2
        for block in self.blocks:
            x = block(x, *more, **named)
        return x


def block_of(forward):
    """Decorates a function, to be the `forward` of a class of blocks."""
    return type(forward.__name__, (Block,), {"forward": forward, "__module__": __name__})


def sample(*sizes):
    return torch.randn(*sizes or (3,), WIDTH)


def inferred(model, *inputs, **named):
    with torch.no_grad():
        return model(*inputs, **named)


def trained(model, compiled, *inputs, **named):
    """The result, and each weight's gradient."""
    model.zero_grad()
    result = compiled(*inputs, **named)
    result.square().mean().backward()
    return result, [weight.grad for weight in model.parameters()]


def reuses(program, calls, again=None, **expectations):
    """`calls` has the number of each trace that served several. `again` is a part of the reason
    for which some block was traced again, if one was."""
    report, _ = compare(program, **expectations)
    reasons = [event["reason"] for event in report["blocks_retraced"]]
    assert [block["calls"] for block in report["blocks_reused"]] == calls, reasons
    assert any(again in reason for reason in reasons) if again else not reasons, reasons
    return report
