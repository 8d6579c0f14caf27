import pytest
import torch
import torch.nn.functional as F

import firesteel
from tests.eager import check

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("dims", [(0,), (2,), (0, 2), (0, 1, 2)])
def test_reductions_over_any_dimensions(randn, dims):
    def summarise(x):
        extremes = x.amax(dims), x.amin(dims, keepdim=True), (x > 2).any(dims), (x > -2).all(dims)
        norms = torch.linalg.vector_norm(x, 2, dims), x.logsumexp(dims)
        return x.sum(dims), x.mean(dims), torch.var_mean(x, dims), x.std(dims), extremes, norms

    check(summarise, randn(11, 3, 37, grad=True), **CLOSE)


def test_the_first_of_tied_extremes_wins_and_nan_wins_over_all(randn):
    x = randn(13, 50).round()
    x[3, 7] = x[3, 30] = float("nan")
    check(lambda x: (x.max(1), x.min(0), x.argmax(), x[4:].t().argmin(), x[:, :3].argmax(1)), x)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float16])
def test_reductions_of_other_types(randn, dtype):
    check(
        lambda x: (x.sum(1), x[:, :2].prod(1), x.amax(0), x.any(), x.min(1)),
        randn(9, 70, dtype=dtype),
    )


def test_reductions_of_nothing(randn):
    check(lambda x: (x.sum(1), x.mean(1), x.prod(1), x.sum(0), (x > 0).all(1)), randn(3, 0))


def test_a_long_sum_does_not_stall(device):
    ones = torch.ones(1, device=device)
    total = firesteel.compile(lambda x: (x.expand(3 * 2**24 + 4) * 1).sum(), strict=True)(ones)
    assert total == 3 * 2**24 + 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_split_reductions_keep_variance_accurate_and_repeat_bit_for_bit(randn, dynamic):
    def summarise(x):
        return x.var(), x.var(0), x.mean(0), x.argmax(), x.amin(0)

    x = randn(10007, 23) + 1000
    compiled = firesteel.compile(summarise, strict=True, dynamic=dynamic)
    results, threads = compiled(x), torch.get_num_threads()
    torch.testing.assert_close(results, summarise(x.double()), check_dtype=False, rtol=1e-4, atol=0)
    torch.set_num_threads(1)
    try:
        torch.testing.assert_close(compiled(x), results, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dim", [0, -1])
def test_softmax_with_masked_rows(randn, dim):
    x = randn(19, 45) * 30
    x[2], x[5, ::2] = -torch.inf, -torch.inf
    check(lambda x: (x.softmax(dim), x.log_softmax(dim)), x, **CLOSE)
    check(lambda x: (x.softmax(dim), x.log_softmax(dim)), randn(19, 45, grad=True), **CLOSE)


def test_layer_and_rms_norm(randn):
    def norms(x, weight, bias):
        return (
            F.layer_norm(x, (3, 50)),
            F.layer_norm(x, (50,), weight, bias),
            F.rms_norm(x, (50,), weight),
        )

    check(norms, randn(7, 3, 50, grad=True), randn(50, grad=True), randn(50, grad=True), **CLOSE)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_group_and_batch_norm(randn, layout):
    def norms(x, weight, bias, mean, variance):
        frozen = F.batch_norm(x, mean * 1, variance * 1, weight, bias)
        trained = F.batch_norm(x, mean, variance, weight, bias, training=True)
        return F.group_norm(x, 2, weight, bias).contiguous(), frozen, trained

    x = randn(3, 20, 7, 9).contiguous(memory_format=layout).requires_grad_()
    check(norms, x, randn(20, grad=True), randn(20, grad=True), randn(20), randn(20).abs(), **CLOSE)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(randn, device, reduction):
    def losses(x, target, labels, weight):
        return (
            F.cross_entropy(x, labels, weight, ignore_index=2, reduction=reduction),
            F.cross_entropy(x[..., 0], labels[:, 0], label_smoothing=0.1, reduction=reduction),
            F.mse_loss(x, target, reduction=reduction),
            F.l1_loss(x, target, reduction=reduction),
            F.huber_loss(x, target, reduction=reduction),
            F.binary_cross_entropy_with_logits(x, target.sigmoid(), reduction=reduction),
        )

    labels = torch.arange(30, device=device).view(10, 3) % 11
    check(losses, randn(10, 11, 3, grad=True), randn(10, 11, 3), labels, randn(11).abs(), **CLOSE)


def test_a_reduction_that_is_split_twice(randn):
    x = randn(1, 128, 64, 64).contiguous(memory_format=torch.channels_last)
    check(lambda x: x.view(1, 8, 16, 64, 64).sum((2, 3, 4)), x, rtol=1e-4, atol=1e-3)


def test_the_gradient_of_a_smooth_loss_does_not_hide_a_nan(randn):
    x = randn(4, 9) * 2
    x[1, 2] = torch.nan
    check(lambda x, y: F.smooth_l1_loss(x, y, beta=0.7), x.requires_grad_(), randn(4, 9))


@pytest.mark.parametrize("order", [2, 3, -2])
def test_the_norm_of_one_huge_element_is_finite(randn, order):
    check(lambda x: (x * 1e30).norm(order, 1), randn(5, 1))
