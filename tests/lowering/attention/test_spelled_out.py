import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import firesteel
from firesteel.ir.kinds.attention import Attention
from firesteel.lowering.attention import spelled_out
from tests.lowered import GPU, gpu_programs
from tests.references import check_by_float64, interpreted


def masked(q, k, v, mask):
    scores = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(~mask, -math.inf)
    return scores.softmax(-1) @ v


def capped(q, k, v, mask):
    scores = torch.tanh(q @ k.mT * 0.01) * 30 + torch.where(mask, 0, -1e4).to(q.dtype)
    weights = F.softmax(scores, -1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    return (F.dropout(weights, 0.1, training=False) @ v).transpose(1, 2).contiguous()


def added(q, k, v, mask):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(mask[0].to(q.dtype), q, k.mT, beta=2, alpha=0.2).softmax(-1).bmm(v)


def summed(q, k, v, _mask):
    weights = torch.einsum("bhid,bhjd->bhij", q, k).mul(0.1).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


def by_math(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], mask, enable_gqa=True)


def one_head(q, k, v, _mask):
    return (q[0, 0] @ k[0, 0].T * 0.1).softmax(1) @ v[0, 0]


SPELLINGS = [masked, capped, added, summed, by_math, one_head]


def inputs_of(randn, dtype):
    mask = randn(2, 1, 50, 70, dtype=torch.bool)
    mask[1, 0, 7] = False
    q, k, v = (
        randn(2, n, 4, d, dtype=dtype).transpose(1, 2) for n, d in [(50, 32), (70, 32), (70, 24)]
    )
    return q, k, v, mask


@pytest.mark.parametrize("function", SPELLINGS)
def test_it_stores_no_scores(function, randn, device, monkeypatch):
    if device != "cpu":  # Before sm_80, scores as few as these are the library's.
        monkeypatch.setattr(spelled_out, "LARGE_SCORES", 0)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    check_by_float64(function, *inputs_of(randn, dtype))


@pytest.mark.parametrize("function", SPELLINGS)
def test_a_gpu_multiplies_in_16_bits(function, randn):
    inputs = [each.cpu() for each in inputs_of(randn, torch.bfloat16)]
    inputs[3][..., 0] = True  # Some CPUs' products let a row of NaN leak into the next.
    [program] = interpreted(function, *inputs, device=GPU, atol=5e-2, rtol=2e-2)
    [kernel] = (each for each in program.steps if type(each) is Attention)
    assert {operand.dtype.name for operand in kernel.others} == {"bfloat16"}
    assert max(each.typical_bytes for step in program.steps for each in step.writes) < 50 * 70 * 16


def weights_are_returned(q, k, v, _mask):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def over_queries(q, k, v, _mask):
    return (q @ k.mT).softmax(-2) @ v


def keys_change_meanwhile(q, k, v, _mask):
    k = k * 2
    scores = q @ k.mT
    k[:, :, 3] = 0
    return scores.softmax(-1) @ v, k


def scores_are_moved(q, k, v, _mask):
    return (q @ k.mT).flip(0).softmax(-1) @ v


@pytest.mark.parametrize(
    "function", [weights_are_returned, over_queries, keys_change_meanwhile, scores_are_moved]
)
def test_what_only_looks_like_it_is_left_alone(function, randn, device):
    inputs = inputs_of(randn, torch.float16)
    report = check_by_float64(function, *inputs, library=["bmm"])
    if device != "cpu":  # Some CPUs generate these products.
        assert report["library_calls"] == {"aten.bmm.default": 2}
    programs = gpu_programs(function, *(each.cpu() for each in inputs))
    assert not any(isinstance(step, Attention) for each in programs for step in each.steps)


def with_dropout(q, k, v, _bias):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)


def with_a_trained_bias(q, k, v, bias):
    return (q @ k.mT + bias).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "cause"), [(with_dropout, "dropout"), (with_a_trained_bias, "trained bias")]
)
def test_large_scores_that_are_stored_get_one_warning(function, cause, randn, monkeypatch):
    monkeypatch.setattr(spelled_out, "LARGE_SCORES", 4 * 2 * 40 * 40)
    compiled = firesteel.compile(function, strict=True, dynamic=False)

    def check(length):
        inputs = [*(randn(1, 2, length, 16, grad=True) for _ in "qkv"), randn(length, grad=True)]
        torch.manual_seed(0)
        found = compiled(*inputs)
        torch.manual_seed(0)
        torch.testing.assert_close(found, function(*inputs))
        found.sum().backward()

    check(39)
    with pytest.warns(UserWarning, match=f"holds all its scores, because .*{cause}") as caught:
        check(40)
        check(41)
    assert [each.filename for each in caught] == [__file__]
