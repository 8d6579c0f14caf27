"""A block may update its activations in place, as those of ComfyUI's FLUX do."""

import pytest
import torch
from torch import nn

from tests.programs import compare


class Updating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, y):
        x += self.layer(x * 2).sin() * y.tanh()
        y += x.cos()
        return x, y


def plain(blocks, x, y):
    x, y = x * 2, y + 1
    for block in blocks:
        x, y = block(x, y)
    return x[1:], y


def through_an_older_view(blocks, x, y):
    x, y = x * 2, y + 1
    row = x[0]
    for block in blocks:
        x, y = block(x, y)
    return row + 1, y


def through_a_newer_view(blocks, x, y):
    x, y, rows = x * 2, y + 1, []
    for block in blocks:
        x, y = block(x, y)
        rows.append(x[0])
    return torch.stack(rows), y


def of_an_inputs_view(blocks, x, y):
    given, x, y = x, x.view(x.shape), y + 1
    for block in blocks:
        x, y = block(x, y)
    return given + 1, y


@pytest.mark.parametrize(
    "model", [plain, through_an_older_view, through_a_newer_view, of_an_inputs_view]
)
def test_each_update_is_seen_wherever_eager_mode_shows_it(model):
    def program(compile):
        blocks, inputs = nn.ModuleList(Updating() for _ in range(4)), torch.randn(2, 3, 4).unbind()
        inputs = [each.clone() for each in inputs]
        with torch.no_grad():
            return compile(model)(blocks, *inputs), inputs

    report, _ = compare(program)
    assert report["blocks_reused"] and bool(report["blocks_retraced"]) == (model is not plain)
