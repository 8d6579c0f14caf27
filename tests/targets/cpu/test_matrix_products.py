from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.ir.algebra import ceil_divide
from firesteel.ir.index import product
from firesteel.ir.kinds.contraction import Contraction
from firesteel.targets.cpu import emitter
from tests.eager import check
from tests.lowered import CPU, plain_graphs, scheduled
from tests.references import check_by_float64

CLOSE = {"rtol": 1e-4, "atol": 1e-3}

pytestmark = pytest.mark.usefixtures("at_every_size")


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


def test_a_long_sum_of_one_sign_is_about_as_precise_as_eager_modes(randn):
    check_by_float64(F.linear, randn(100, 1024).abs(), randn(100, 1024).abs())


def test_symbolic_sizes(randn):
    inputs = [
        (randn(m, k), randn(k, n)) for m, k, n in [(40, 30, 100), (900, 7, 17), (2, 1000, 65)]
    ]
    assert check(torch.mm, *inputs[0], then=inputs[1:], dynamic=True, **CLOSE)["graphs"] == 1


def test_a_sum_of_nothing_is_zero(randn):
    def product_of_kept(x, weight, is_kept):
        kept = is_kept.nonzero()[:, 0]
        return x[:, kept] @ weight[kept] + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        inputs = [(randn(30, 50), randn(50, 40), torch.arange(50) < n) for n in (20, 0, 1)]
        check(
            product_of_kept,
            *inputs[0],
            then=inputs[1:],
            library=["nonzero", "_assert_scalar"],
            **CLOSE,
        )


def _convolution(x, weight):
    return F.conv2d(x, weight, padding=1, groups=x.size(1) // weight.size(1))


EVERY_KIND = {
    "panel": (F.linear, (200, 300), (70, 300)),
    "turned": (F.linear, (32, 2500), (700, 2500)),
    "row": (F.linear, (2, 300), (700, 300)),
    "window": (_convolution, (1, 64, 30, 30), (64, 1, 3, 3)),
    "winograd": (_convolution, (1, 32, 30, 30), (32, 32, 3, 3)),
}


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_no_weight_goes_stale_and_no_result_depends_on_the_threads(randn, kind):
    function, *shapes = EVERY_KIND[kind]
    (x, weight), usual = (randn(*shape) for shape in shapes), torch.get_num_threads()
    compiled = firesteel.compile(function, strict=True)
    compiled(x, weight)
    weight.data.mul_(2)
    first = compiled(x, weight)
    torch.testing.assert_close(first, function(x, weight), **CLOSE)
    try:
        torch.set_num_threads(1 if usual > 1 else 3)
        assert torch.equal(compiled(x, weight), first)
    finally:
        torch.set_num_threads(usual)


@pytest.mark.no_kernels("only plans the work")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(128, 768), (768, 768)]),
        (F.linear, [(512, 3072), (768, 3072)]),
        (F.linear, [(1, 2048), (2048, 2048)]),
        (torch.mm, [(64, 1 << 18), (1 << 18, 64)]),
        (_convolution, [(1, 256, 64, 64), (256, 256, 3, 3)]),
        (_convolution, [(1, 144, 56, 56), (144, 1, 3, 3)]),
    ],
)
def test_a_product_has_work_for_64_threads(function, shapes):
    device = replace(CPU, lanes=16, threads=64)
    [(graph, _, _)] = plain_graphs(function, *map(torch.zeros, shapes), runs=False)
    [kernel] = [each for each in scheduled(graph, device).kernels if isinstance(each, Contraction)]
    blocks, grain, _ = vars(emitter._loops_of(kernel, device).sharing).values()
    assert product(ceil_divide(a.extent, n) for a, n in blocks.items()) // grain >= 56
