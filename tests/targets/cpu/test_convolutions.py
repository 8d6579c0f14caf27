import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from tests.eager import check
from tests.references import check_by_float64

CLOSE = {"rtol": 1e-4, "atol": 1e-3}

pytestmark = pytest.mark.usefixtures("at_every_size")


def test_a_mobile_block_copies_no_image(randn):
    block = nn.Sequential(
        *(nn.Conv2d(16, 48, 1, bias=False), nn.BatchNorm2d(48), nn.SiLU()),
        *(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(48, 48, 3, 2, groups=48), nn.SiLU()),
        nn.Conv2d(48, 24, 1),
    )
    x = randn(1, 16, 20, 20).contiguous(memory_format=torch.channels_last)
    # Beside the three, there are the norm's scale and the depthwise weight's new order.
    assert check(block.eval().requires_grad_(False), x, **CLOSE)["kernels"] == 5


def test_padding_is_not_folded_in_once_its_source_has_changed(randn):
    def convolve(x, weight):
        padded = F.pad(x, (1, 2, 0, 1))
        x.mul_(2)
        return F.conv2d(padded, weight)

    check(convolve, randn(1, 16, 6, 7), randn(20, 16, 2, 2), **CLOSE)


@pytest.mark.parametrize(("padding", "value"), [((1, 1, 1, 1), 2.0), ((1, -2, -1, 1), 0.0)])
def test_padding_that_crops_or_is_not_zeros(randn, padding, value):
    def convolve(x, weight):
        return F.conv2d(F.pad(x, padding, value=value), weight, padding=1)

    check(convolve, randn(1, 16, 6, 7), randn(20, 16, 2, 2), **CLOSE)


@pytest.mark.parametrize(("stride", "library"), [((2, 2), []), ((2, 1), ["convolution"])])
def test_a_transposed_convolution_is_never_a_plain_loop(randn, stride, library):
    def upsample(x, weight):
        return F.conv_transpose2d(x, weight, stride=stride).relu()

    report = check(upsample, randn(1, 16, 9, 9), randn(16, 20, 2, 2), library=library, **CLOSE)
    assert len(report["library_calls"]) == len(library)


def test_winograds_algorithm_is_about_as_precise_as_eager_mode(randn):
    x, weight = randn(2, 200, 13, 12).relu(), randn(40, 200, 3, 3)
    check_by_float64(lambda *given: F.conv2d(*given, padding=1), x.requires_grad_(), weight)


def test_infinities_and_nan_reach_just_the_results_that_they_do_in_eager_mode(randn):
    x, weight = randn(1, 32, 15, 15), randn(35, 32, 3, 3)
    inputs = [(x.clone(), weight.clone()) for _ in range(3)]
    spoilt = inputs[0][0][0]
    spoilt[3, 4, 4], spoilt[5, 9, 13], spoilt[0, 12, 1] = math.inf, -math.inf, math.nan
    inputs[1][1][7, 2, 1, 1] = math.inf
    inputs[2][0][0, 3, 6:9, 6:9] = 3e38  # Its sums overflow, though no product with 0.01 does.
    inputs[2][1][:, 3] = 0.01
    check(F.conv2d, *inputs[0], then=inputs[1:], **CLOSE)


def test_an_infinite_weight_spoils_only_the_phase_that_meets_it(randn):
    x, weight = randn(1, 16, 1, 1), randn(16, 20, 3, 3)
    weight[0, 0, 2, 2] = math.inf
    result = firesteel.compile(F.conv_transpose2d, strict=True)(x, weight, stride=2)
    expected = (x[0, :, :, :, None] * weight).sum(0, keepdim=True)
    torch.testing.assert_close(result[..., 1], expected[..., 1])


@pytest.mark.parametrize("groups", [1, 40])
def test_one_kernel_takes_images_of_every_size(randn, groups):
    layer = nn.Conv2d(40, 40, 3, padding=1, groups=groups)
    sizes = [(2, 14, 13), (3, 2, 2), (2, 37, 45)]
    first, *later = [(randn(n, 40, h, w, grad=True),) for n, h, w in sizes]
    assert check(layer, *first, then=later, dynamic=True, **CLOSE)["graphs"] == 2


def test_a_depthwise_gradient_over_a_large_image_is_summed_in_parts(randn):
    x, weight = randn(1, 16, 300, 300).abs(), randn(16, 1, 3, 3, grad=True)
    check_by_float64(lambda *given: F.conv2d(*given, groups=16).exp().log().sum(), x / 8, weight)
