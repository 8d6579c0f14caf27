"""What a GPU's libraries do slowly is spelled otherwise."""

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.ir.program import Call
from firesteel.runtime.interpreter import interpret
from tests.eager import assert_same, check
from tests.lowered import GPU, gpu_programs, plain_graphs, scheduled


@pytest.mark.parametrize(
    ("groups", "mask_shape", "scale"),
    [(4, None, None), (2, (2, 1, 1), 0.3), (2, (1, 4, 1), None), (1, (1,), None)],
)
def test_one_query_over_a_growing_cache_is_generated(randn, groups, mask_shape, scale):
    def attend(query, keys, values, bias):
        function = torch.ops.aten._scaled_dot_product_cudnn_attention
        return function(query, keys, values, bias, False, scale=scale)[0]

    firesteel.reset()
    compiled = firesteel.compile(attend, strict=True)
    for length in (9, 64, 1001):
        query, (keys, values) = randn(2, 4, 1, 16), (randn(2, groups, length, 16) for _ in "kv")
        bias = mask_shape and randn(*mask_shape, length)
        if bias is not None:
            bias[..., :3] = bias.view(-1, length)[1:2] = -torch.inf
        for tensor, dim in ((keys, 2), (values, 2), (bias, len(mask_shape or ()))):
            if tensor is not None:
                torch._dynamo.mark_dynamic(tensor, dim)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = F.scaled_dot_product_attention(
                query, keys, values, bias, scale=scale, enable_gqa=True
            )
        torch.testing.assert_close(compiled(query, keys, values, bias), expected)
    assert not firesteel.report().to_dict()["library_calls"]


def test_a_large_product_with_odd_sides_is_padded_for_tensor_cores():
    torch.manual_seed(0)
    x, w, bias = (
        (torch.randn(shape) / 8).bfloat16().requires_grad_()
        for shape in [(512, 520), (515, 520), 515]
    )
    products = []
    for graph, inputs, results in plain_graphs(
        lambda *a: F.linear(*a).sin(), x, w, bias, device=GPU
    ):
        program = scheduled(graph, GPU)
        products += [step for step in program.steps if isinstance(step, Call)]
        found = interpret(program, inputs)
        wanted = [(a, b) for a, b in zip(found, results, strict=True) if torch.is_tensor(b)]
        for got, expected in wanted:
            torch.testing.assert_close(got, expected, rtol=2e-2, atol=4e-2)
    steps = [max(view.strides) for call in products for view in call.args if view.rank == 2]
    assert len(products) == 3 and not any(step % 8 for step in steps)


def test_a_padded_product_on_the_device(randn):
    x, w = randn(520, 517, dtype=torch.float16) / 8, randn(517, 1001, dtype=torch.float16) / 8
    compiled = firesteel.compile(lambda x, w: (x @ w).tanh(), strict=True)
    assert_same(compiled(x, w), (x @ w).tanh(), rtol=1e-2, atol=1e-2)


def four_bits(w):
    return torch.stack([w & 15, (w >> 4) & 15], -1).flatten(1)[:, :256] - 8


DEQUANTISED = {
    "scaled_after": lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale,
    "scaled_before": lambda x, w, scale: F.linear(x, w.to(x.dtype) * scale[:, None], scale),
    "transposed": lambda x, w, scale: (x * scale[:256]) @ w[:256].to(x.dtype),
    "packed": lambda x, w, scale: F.linear(x, four_bits(w).to(x.dtype) * scale[:, None]),
}


@pytest.mark.parametrize("name", DEQUANTISED)
def test_one_row_times_a_quantised_weight_writes_no_wide_copy_of_it(name):
    torch.manual_seed(0)
    x, w, scale = torch.randn(1, 1, 256), torch.randint(-127, 128, (300, 256)), torch.rand(300) / 99
    [(graph, inputs, results)] = plain_graphs(DEQUANTISED[name], x, w.char(), scale, device=GPU)
    program = scheduled(graph, GPU)
    assert not any(isinstance(step, Call) for step in program.steps)
    assert max(each.typical_bytes for step in program.steps for each in step.writes) < w.numel()
    torch.testing.assert_close(interpret(program, inputs), results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", DEQUANTISED)
def test_one_row_times_a_quantised_weight_on_the_device(gpu, randn, name, dtype):
    w = (randn(300, 256) * 30).clamp(-127, 127).char()
    x, scale = randn(1, 1, 256, dtype=dtype), randn(300, dtype=dtype) / 512
    check(DEQUANTISED[name], x, w, scale, rtol=2e-2, atol=4e-2)


def test_one_row_times_a_stored_weight_stays_a_library_call():
    [program] = gpu_programs(F.linear, torch.randn(1, 256), torch.randn(300, 256))
    assert [step.function for step in program.steps] == [torch.ops.aten.mm.default]
