"""Random models of repeated blocks, as source text. Each is called three times."""

import random
from textwrap import indent

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.capture.blocks.stacks import WIDTH, Block, sample

PURE = (
    "x = self.mix(x)",
    "y = self.mix(y) * 0.5",
    "x, y = y, x",
    "y = x",
    "x = x + y.tanh()",
    "y = y.detach() + x.sin()",
    "x = x * self.gain + self.total",
    "x = x * owner.shared",
    "x = x.t().contiguous().t()",
    "x = x / len(x) + x.mean(0)",
    "x, y = torch.cat([x, y], 1).tanh().chunk(2, 1)",
    "x = F.dropout(x, 0.25, self.training)",
    "x = (x + 1).relu_()",
    "x = x + (1 if self.number % 2 else 2)",
    "x = x + state['items'][self.number].sum()",
    "x = x + state['items'][self.number - 1]",
    "x = x @ self.up.weight[:WIDTH]",
    "x = x + F.softmax(x @ y.t(), -1) @ y",
    "with torch.no_grad():\n    y = self.mix(y)",
    "if self.scale > 0.6:\n    x = x.cos()",
)
WRITES = (
    "self.total.add_(x.detach().mean(0))",
    "self.total[:2] = y.detach()[0, :2]",
    "self.total = self.total * 0.5 + x.detach()[0]",
    "self.last = x.detach()",
    "state['items'][self.number] = x.detach().mean(0)",
    "state['items'][self.number].mul_(0.9)",
    "state['sum'].add_(y.detach()[0])",
    "owner.loss = owner.loss + x.square().mean()",
    "x = self.statistics(x)",
    "with torch.no_grad():\n    self.gain.mul_(0.99)",
)
# What a block returns, and what the model does with that.
RESULTS = (
    ("x, y", "x, y = result"),
    ("x", "x = result"),
    ("x, x", "x, y = result"),
    ("x, y", "x = result[0]"),
    ("x[:, :], y", "x, y = result"),
    ("{'x': x, 'size': len(y)}", "x = result['x'] + result['size']"),
    ("[x + y, None]", "y = result[0]"),
    ("x.sum(), y > 0", "x = x * result[1] + result[0] / 99"),
    ("None", "x = x.sin()"),
)
CALLS = (
    *["block(x, y, state, self)"] * 3,
    "block(x, x, state, self)",
    "block.forward(x, y, state=state, owner=self)",
    "self.blocks[0](x, y, state, self)",
)
CHECKPOINT = "checkpoint(block, x, y, state, self, use_reentrant=False)"
BETWEEN = (
    *["pass"] * 3,
    "kept.append(x)",
    "x = x * 0.5; x.add_(1)",
    "y = y + block.total",
    "x = x + block.gain",
    "state['sum'].mul_(0.5)",
    "block.total.mul_(0.5)",
)
SET_UPS = (
    *["pass"] * 2,
    "model.eval()",
    "model.requires_grad_(False)",
    "model.blocks[:2].requires_grad_(False)",
    "for block in model.blocks: block.up.requires_grad_(False)",
    "for block in model.blocks: block.gain = model.blocks[0].gain",
    "model.blocks[2].total = model.blocks[1].total",
    "model.blocks[2].scale = 0.75",
    "model.blocks[3].activation = F.relu",
    "model.blocks[1].up.weight.data.mul_(2)",
    "state['items'][3] = state['items'][1]",
)
SOURCE = """
class Random(Block):
    def __init__(self, number):
        super().__init__(number)
        self.gain, self.total = nn.Parameter(torch.rand(WIDTH)), nn.Buffer(torch.rand(WIDTH))
        self.statistics, self.last = nn.BatchNorm1d(WIDTH), None

    def forward(self, x, y, state, owner):
{body}
        return {result}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Random, range(4)))
        self.shared = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, y, state):
        x, y, kept, self.loss = x * 2, y + 1, [], x.sum()
        for block in self.blocks:
            result = {call}
            {use}
            {between}
        return x, y, self.loss, *kept

def program(compile):
    model, seen = Model(), []
    state = dict(items=[torch.rand(WIDTH) for _ in model.blocks], sum=torch.zeros(WIDTH))
    compiled = compile(model)
    for rows, set_up in {steps}:
        exec(set_up, globals() | dict(model=model, state=state))
        x, y = sample(rows).requires_grad_(), sample(rows)
        model.zero_grad()
        with torch.set_grad_enabled({trains}):
            results = compiled(x, y, state)
            if {trains}:
                sum(each.tanh().mean() for each in results).backward()
        held = *model.state_dict().values(), *state['items'], state['sum']
        seen += [results, x.grad, [weight.grad for weight in model.parameters()]]
        seen += [[each.clone() for each in held], [block.last for block in model.blocks]]
    return seen
"""


def source_of(seed):
    chance = random.Random(seed)
    trains, writes = chance.random() < 0.5, chance.sample(WRITES, chance.choice([0, 0, 1, 2]))
    body = ["x = self.mix(x)", *chance.sample(PURE, chance.randint(1, 4)), *writes]
    chance.shuffle(body)
    result, use = chance.choice(RESULTS)
    is_checkpointed = trains and not writes and chance.random() < 0.4
    return SOURCE.format(
        body=indent("\n".join(body), " " * 8),
        result=result,
        call=CHECKPOINT if is_checkpointed else chance.choice(CALLS),
        use=use,
        between=chance.choice(BETWEEN[:-2] if is_checkpointed else BETWEEN),
        steps=[(rows, chance.choice(SET_UPS)) for rows in (3, 3, chance.choice([3, 3, 5]))],
        trains=trains,
    )


def program_of(source):
    names = {"torch": torch, "F": F, "nn": nn, "checkpoint": checkpoint, "__name__": __name__}
    names |= {"WIDTH": WIDTH, "Block": Block, "sample": sample}
    exec(compile(source, "<random stack>", "exec"), names)
    return names["program"]
