import pytest
import torch
import torch.nn.functional as F

from tests.eager import check

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def bias_gelu(x, y, weight):
    return F.gelu(x + weight)


def residual_layer_norm(x, y, weight):
    return x + y, F.layer_norm(x + y, weight.shape, weight, weight)


def rms_norm(x, y, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def masked_softmax(x, y, weight):
    return (x * 0.125).masked_fill(y[0] > 1, -torch.inf).softmax(-1)


def rotary(x, y, weight):
    def rotate(head):
        first, second = head.chunk(2, -1)
        return head * y[0] + torch.cat([-second, first], -1) * y[1]

    return rotate(x), rotate(y)


def interleaved_rotary(x, y, weight):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * y[0] + torch.stack([-imaginary, real], -1).flatten(-2) * y[1]


def siblings(x, y, weight):
    return x.sum(-1), x.amax(-1), x.exp()


def adam(x, y, weight):
    y.lerp_(weight, 0.1)
    x.mul_(0.99).addcdiv_(y, y.abs().sqrt() + 1e-8, value=-0.01)


@pytest.mark.parametrize(
    "block",
    [
        bias_gelu,
        residual_layer_norm,
        rms_norm,
        masked_softmax,
        rotary,
        interleaved_rotary,
        siblings,
        adam,
    ],
)
def test_a_block_is_one_kernel(randn, block):
    assert check(block, randn(3, 10, 64), randn(3, 10, 64), randn(64), **CLOSE)["kernels"] == 1


@pytest.mark.parametrize("block", [residual_layer_norm, masked_softmax, rotary])
def test_a_block_is_one_kernel_at_symbolic_sizes(randn, block):
    inputs = [(randn(3, n, 64), randn(3, n, 64), randn(64)) for n in (10, 7)]
    assert check(block, *inputs[0], then=inputs[1:], dynamic=True, **CLOSE)["kernels"] == 1


def test_a_reduction_fuses_through_a_reshape(randn):
    def by_head(x, weight):
        return F.rms_norm((x + weight).view(6, 4, 16), (16,)).view(6, 64).tanh()

    assert check(by_head, randn(6, 64), randn(64), **CLOSE)["kernels"] == 1


def test_kernels_stay_apart_where_one_needs_all_of_the_other(randn):
    def twice(x):
        y = x.softmax(1)
        return y + y.t()

    assert check(twice, randn(24, 24))["kernels"] == 2


def test_fusion_makes_no_cycle_through_a_library_call(randn):
    def detour(x):
        y = x.exp()
        return y + y.logcumsumexp(0)

    assert check(detour, randn(30), library=["logcumsumexp"], **CLOSE)["kernels"] == 2


def test_a_long_chain_compiles(randn):
    def chain(x):
        for step in range(100):
            x = (x + step).sin() if step % 50 else x.flip(0) * x
        return x

    assert check(chain, randn(40, dtype=torch.float64), atol=1e-6, rtol=1e-6)["kernels"] <= 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_transposed_operands_and_results(randn, dtype):
    def mix(x, y):
        both = torch.maximum(x, y.transpose(1, 2))
        return both, both.transpose(1, 2).contiguous()

    check(mix, randn(2, 37, 50, dtype=dtype), randn(2, 50, 37, dtype=dtype), exact=True)


def test_a_small_result_is_computed_once(randn):
    def twice(x, angles):
        return (x * angles.cos()).logcumsumexp(0) * angles.cos()

    assert check(twice, randn(30, 20), randn(20), library=["logcumsumexp"], **CLOSE)["kernels"] <= 3


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "inline_invoke_subgraph"), reason="needs a newer torch"
)
def test_a_nested_region_fuses_with_its_surroundings(randn):
    layer = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    assert check(lambda x: layer(layer(x)) + 1, randn(4, 20, grad=True))["kernels"] == 2


def test_the_pieces_of_a_large_join_are_computed_straight_into_it(randn):
    def join(attended, hidden):
        return torch.cat([attended * 2, F.gelu(hidden)], -1)

    assert check(join, randn(1024, 256), randn(1024, 1000), **CLOSE)["kernels"] == 2
