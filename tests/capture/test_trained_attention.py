import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import firesteel
from firesteel.capture import attention
from tests.references import check_by_float64


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(attention, "FEWEST_SCORES", 0)
    monkeypatch.setattr(attention, "pays", lambda *_: True)


def masked(q, k, v, mask):
    scores = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(~mask, -math.inf)
    return scores.softmax(-1) @ v


def capped(q, k, v, mask):
    scores = torch.tanh(torch.matmul(q, k.mT) * 0.01) * 30
    scores += torch.where(mask, 0, -1e4).to(q.dtype)
    weights = F.softmax(scores, dim=-1, dtype=torch.promote_types(q.dtype, torch.float32))
    return torch.matmul(F.dropout(weights.to(q.dtype), 0.0), v).transpose(1, 2).contiguous()


def without_heads(q, k, v, _mask):
    return torch.bmm(q[0].bmm(k[0].mT).mul_(0.2).softmax(2), v[0])


def by_math(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], mask, enable_gqa=True)


def causal_in_three_dimensions(q, k, v, _mask):
    return F.scaled_dot_product_attention(q[0], k[0], v[0], is_causal=True, scale=0.1)


def inputs_of(randn, device):
    dtype, mask = torch.float32 if device == "cpu" else torch.bfloat16, randn(2, 1, 50, 70) > 0
    sizes = [(50, 32), (70, 32), (70, 24)]
    return *(randn(2, 4, n, d, dtype=dtype, grad=True) for n, d in sizes), mask


@pytest.mark.parametrize(
    "function", [masked, capped, without_heads, by_math, causal_in_three_dimensions]
)
def test_no_scores_are_saved(function, randn, device):
    hiding = inputs_of(randn, device)
    hiding[3][1, 0, 7] = False
    check_by_float64(function, *inputs_of(randn, device), then=[hiding] * (function is by_math))


def test_a_row_that_sees_nothing_is_nan_as_in_eager(randn, device):
    *inputs, mask = inputs_of(randn, device)
    mask[1, 0, 7] = False
    check_by_float64(masked, *(each.detach() for each in inputs[:2]), inputs[2], mask)


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.bfloat16).min])
def test_a_row_with_a_finite_mask_everywhere_sees_all_keys_alike(lowest, randn, device):
    def padded(q, k, v, mask):
        return (q @ k.mT / 8).masked_fill(~mask, lowest).softmax(-1) @ v

    *inputs, mask = inputs_of(randn, device)
    mask[1, 0, 7] = False
    check_by_float64(padded, *inputs, mask)


def test_aten_can_run_what_was_traced(randn, device):
    compiled = firesteel.compile(capped, strict=True, verify=True)
    compiled(*inputs_of(randn, device)).sum().backward()
    assert not firesteel.report().to_dict()["library_calls"]


@pytest.fixture
def flex_calls(monkeypatch):
    calls, attend = [], attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *given: calls.append(1) or attend(*given))
    return calls


@pytest.mark.parametrize("masking", ["none", "causal", "tensor"])
def test_attention_that_the_library_fuses_is_traced_as_that(masking, randn, device, flex_calls):
    def attend(q, k, mask):
        mask = mask if masking == "tensor" else None
        return F.scaled_dot_product_attention(q, k, k * 2, mask, is_causal=masking == "causal")

    q, k, _, mask = inputs_of(randn, device)
    kernels = [
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    ]
    fused = [f"_scaled_dot_product_{each}{end}" for each in kernels for end in ("", "_backward")]
    calls = check_by_float64(attend, q, k, mask, library=fused)["library_calls"]
    assert len(calls) == (0 if device == "cpu" else 2)  # A CPU's is lowered to our own kernels.
    assert not flex_calls


def with_a_trained_bias(q, k, v, _mask):
    return (q @ k.mT + v[..., 0].unsqueeze(2)).softmax(-1) @ v


def with_a_bias_that_changes(q, k, v, _mask):
    bias = k.detach()[..., 0].unsqueeze(2) * 1
    scores = q @ k.mT + bias
    bias.zero_()
    return scores.softmax(-1) @ v


@pytest.mark.parametrize("function", [with_a_trained_bias, with_a_bias_that_changes])
def test_what_the_kernel_cannot_take_is_traced_as_written(function, randn, device, flex_calls):
    report = check_by_float64(function, *inputs_of(randn, device), library=["bmm"])
    assert report["library_calls"] == ({} if device == "cpu" else {"aten.bmm.default": 6})
    assert not flex_calls
