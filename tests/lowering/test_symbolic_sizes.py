import math

import pytest
import torch
import torch.nn.functional as F

import firesteel
from tests.eager import check
from tests.marks import since
from tests.programs import compare


@since(2, 10, lacking="the gradient of a norm over symbolic channels")
def test_one_graph_serves_every_size(randn):
    def block(x, weight):
        y = F.silu(F.group_norm(F.conv2d(x, weight, stride=2, padding=1), 4))
        return y.flatten(2).transpose(1, 2).softmax(-1) * math.cos(x.shape[2] / 7)

    inputs = [
        (randn(2, 8, h, w, grad=True), randn(16, 8, 3, 3)) for h, w in [(9, 12), (20, 7), (13, 30)]
    ]
    library = ("convolution", "convolution_backward")
    report = check(
        block, *inputs[0], then=inputs[1:], dynamic=True, library=library, atol=2e-3, rtol=2e-3
    )
    assert report["graphs"] == 2


def test_sizes_that_the_algebra_cannot_express(randn):
    def head(x):
        return x.new_ones(int(x.shape[0] ** 0.5)) * x[0] + round(x.shape[0], -1)

    check(head, randn(26), then=[(randn(55),)], dynamic=True)


@since(2, 7, lacking="a way to trace this softmax")
def test_sizes_that_depend_on_data(randn):
    def positive(x):
        kept = x[x[:, 0] > 0]
        return kept * 2, kept.sum(0), kept.softmax(1).mean(1)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(positive, randn(30, 20), then=[(-randn(30, 20).abs(),)], library=None)


@since(2, 9, lacking="a way to trace floats that depend on data")
def test_a_number_taken_from_a_tensor(randn, device):
    def ramp(x, count):
        length = count.item()
        return torch.arange(length, device=x.device) * x.sum().item()

    inputs = [(randn(5), torch.tensor(n, device=device)) for n in (7, 0, 40)]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(ramp, *inputs[0], then=inputs[1:], library=None)


def test_a_changing_float_is_not_stale(randn):
    x = randn(6, 20)
    check(
        lambda x, gain: x * gain + gain,
        x,
        0.3,
        then=[(x, 0.7), (x, 2.5)],
        dynamic=True,
        library=None,
    )


def test_empty_tensors(randn):
    check(
        lambda x, y: (x.exp() + 1, torch.cat([x, y]), x.softmax(1), x.sum(0)),
        randn(0, 9),
        randn(2, 9),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_more_than_two_billion_elements(device, dynamic):
    def count(row, column):
        return ((row[:, None] ^ column) == 0).sum(), (row[:, None] & column).flatten().argmax()

    row = torch.zeros(2**16 + 3, dtype=torch.uint8, device=device)
    column = torch.ones(2**15, dtype=torch.uint8, device=device)
    row[-1] = 1
    matches, first = firesteel.compile(count, strict=True, dynamic=dynamic)(row, column)
    assert (matches, first) == (2**15, (2**16 + 2) * 2**15)


def test_a_size_that_only_a_saved_tensor_gives(randn):
    def block(x):
        return torch.utils.checkpoint.checkpoint(F.dropout, x.sin(), 0.5, use_reentrant=False).cos()

    check(
        block, randn(5, 9, grad=True), then=[(randn(7, 4, grad=True),)], dynamic=True, library=None
    )


def test_a_formula_that_is_one_broadcasts(randn):
    def centre(x, table):
        first = x[: (len(x) + 7) // 8]
        return table - first, F.mse_loss(*torch.broadcast_tensors(first, table))

    check(centre, randn(5), randn(4, 3), then=[(randn(7), randn(2, 6))], dynamic=True)


def test_a_formula_that_is_one_fills_a_result_of_one_element():
    def program(compile):
        return compile(lambda x: F.dropout(x[1::2], 0.01), dynamic=True)(torch.randn(3))

    compare(program)


def test_the_offset_into_an_empty_tensor_divides_by_no_zero(randn):
    def second_half(x):
        thinned = x[max(2, len(x) - 30) :: max(1, len(x) // 20)].clone()
        return thinned[min(100, len(thinned) // 2) :], x.sum(1) + 1

    check(second_half, randn(24, 0), then=[(randn(6, 0),)], dynamic=True)


def test_a_size_that_no_kernel_uses(randn):
    check(lambda x: x.flatten()[:5] * 2, randn(4, 3), then=[(randn(6, 7),)], dynamic=True)
