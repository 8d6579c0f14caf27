"""Graphs on a device that no target knows. The meta device stands in for AMD's and Apple's."""

import pytest
import torch
from torch import nn

import firesteel
from firesteel.api.backend import Inductor
from firesteel.api.compile import Compiler

SAYING = "Firesteel generates nothing for the device 'meta'"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, device="meta")

    def forward(self, x):
        return (self.layer(x).sin() * 2 + 1).cos().tanh() - x


@pytest.mark.no_kernels("there is no target")
def test_compile_says_so_once_and_calls_the_library():
    with pytest.warns(UserWarning, match=f"{SAYING}. Ops there run as in eager mode") as caught:
        for function in (lambda x: x.sin(), lambda x: x.cos()):
            assert firesteel.compile(function, strict=True)(torch.ones(3, device="meta")).is_meta
    assert len(caught) == 1 and firesteel.report().to_dict()["graphs"] == 2


def test_under_run_such_a_graph_stays_with_inductor_and_any_other_is_ours(monkeypatch):
    def stand_in(inductor):
        return lambda module, _inputs: given.append((inductor.mode, module.code)) or module

    given = []
    monkeypatch.setattr(Inductor, "compiler", stand_in)
    compile = Compiler(
        "firesteel", True, False, {"mode": "max-autotune"}, was_inductor=True
    ).compile
    model, x = nn.Sequential(Block(), Block(), Block()), torch.ones(2, 4)
    with pytest.warns(UserWarning, match=f"{SAYING}. Graphs there stay with Inductor"):
        assert compile(model)(x.to("meta")).shape == (2, 4)
    [(mode, code)] = given
    assert (mode, code.count("linear("), "call_block" in code) == ("max-autotune", 3, False)
    torch.testing.assert_close(compile(lambda x: x.sin() + 1)(x), x.sin() + 1)
    assert len(given) == 1 and firesteel.report().to_dict()["kernels"] == 1
