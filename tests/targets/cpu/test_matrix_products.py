from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.lowering import direct_convolution, matmul
from firesteel.lowering.panel_products import FEWEST_LANES
from firesteel.targets.cpu.target import CpuTarget
from tests.eager import check

CLOSE = {"rtol": 1e-4, "atol": 1e-3}

pytestmark = pytest.mark.skipif(
    CpuTarget.describe("cpu").lanes < FEWEST_LANES,
    reason="other chips leave matrix products to their library",
)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    """As if autotuning had chosen every product, on a chip without units for bfloat16."""
    device = replace(CpuTarget.describe("cpu"), matrix_units=frozenset())
    monkeypatch.setattr(CpuTarget, "describe", staticmethod(lambda name: device))
    for rules in (matmul, direct_convolution):
        monkeypatch.setattr(rules, "pays", lambda *_, **__: True)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 300, 70), (5, 203, 31), (100, 77, 900), (1601, 40, 20)]
)
def test_a_linear_layer_and_its_gradients(randn, m, n, k):
    check(F.linear, randn(m, k, grad=True), randn(n, k, grad=True), randn(n, grad=True), **CLOSE)


def test_bias_activation_and_residual_fuse_in(randn):
    def layer(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    inputs = randn(3, 20, 50), randn(130, 50), randn(130), randn(3, 20, 130)
    assert check(layer, *inputs, **CLOSE)["kernels"] == 1


def test_float8_weights_are_widened_while_packing(randn):
    weight = randn(70, 90).to(torch.float8_e4m3fn)
    assert (
        check(lambda x, w: F.linear(x, w.float()), randn(33, 90), weight, **CLOSE)["kernels"] == 1
    )


def test_bfloat16_sums_in_float32(randn):
    x, weight = randn(33, 900, dtype=torch.bfloat16), randn(70, 900, dtype=torch.bfloat16)
    result = firesteel.compile(F.linear, strict=True)(x, weight)
    torch.testing.assert_close(result, F.linear(x.double(), weight.double()).bfloat16())


def test_symbolic_sizes(randn):
    inputs = [
        (randn(m, k), randn(k, n)) for m, k, n in [(40, 30, 100), (900, 7, 17), (2, 1000, 65)]
    ]
    assert check(torch.mm, *inputs[0], then=inputs[1:], dynamic=True, **CLOSE)["graphs"] == 1


def test_a_weight_changed_behind_autograds_back_is_noticed(randn):
    x, weight = randn(20, 30), randn(40, 30)
    compiled = firesteel.compile(F.linear, strict=True)
    compiled(x, weight)
    weight.data.mul_(2)
    torch.testing.assert_close(compiled(x, weight), F.linear(x, weight), **CLOSE)


@pytest.mark.parametrize(
    ("window", "settings"),
    [
        ((3, 3), {"padding": 1}),
        ((1, 1), {}),
        ((3, 2), {"stride": 2, "padding": (0, 2)}),
        ((2, 3), {"dilation": 2}),
    ],
)
def test_a_convolution_and_its_gradients(randn, window, settings):
    inputs = randn(2, 19, 9, 12, grad=True), randn(70, 19, *window, grad=True), randn(70, grad=True)
    library = ["convolution_backward"] if "stride" in settings else []
    check(lambda *tensors: F.conv2d(*tensors, **settings).tanh(), *inputs, library=library, **CLOSE)
