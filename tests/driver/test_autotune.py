import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.driver import autotune
from firesteel.lowering.cpu_products import FEWEST_LANES
from firesteel.targets.cpu.target import CpuTarget


def network(x, filters, weight):
    return F.linear(F.conv2d(x, filters, padding=1).flatten(1), weight).square().mean()


def step(function):
    torch.manual_seed(0)
    shapes = (3, 16, 4, 4), (16, 16, 3, 3), (20, 256)
    inputs = [torch.randn(shape).div(4).requires_grad_() for shape in shapes]
    loss = function(*inputs)
    return loss, torch.autograd.grad(loss, inputs), torch.rand(1)


def test_each_product_is_timed_once_and_the_result_is_eagers(monkeypatch, tmp_path):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    raced, race = [], autotune._race
    monkeypatch.setattr(
        autotune,
        "_race",
        lambda graph, *rest: raced.append(graph.nodes[0].family) or race(graph, *rest),
    )
    for tag in ("first", "second"):  # a new tag, so that the graph is compiled again
        firesteel.reset()
        with torch.compiler.config.patch(cache_key_tag=tag):
            compiled = firesteel.compile(network, strict=True, mode="max-autotune")
            torch.testing.assert_close(step(compiled), step(network), rtol=1e-4, atol=1e-4)
    assert sorted(raced) == ["convolution", "convolution_backward", "mm", "mm", "mm"]


@pytest.mark.skipif(
    CpuTarget.describe("cpu").lanes < FEWEST_LANES,
    reason="this chip leaves products to its library",
)
@pytest.mark.parametrize(("winner", "calls"), [(b"ours", 0), (b"library", 5)])
def test_the_winner_is_used(monkeypatch, tmp_path, winner, calls):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "_race", lambda *_: winner)
    step(firesteel.compile(network, strict=True, mode="max-autotune"))
    assert sum(firesteel.report().to_dict()["library_calls"].values()) == calls
