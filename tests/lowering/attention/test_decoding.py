import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.ir.kinds.attention import Attention
from firesteel.ir.kinds.contraction import VectorContraction
from tests.lowered import gpu_programs
from tests.references import check_by_float64


@pytest.mark.parametrize(
    ("groups", "mask_shape", "scale"),
    [(4, None, None), (2, (2, 1, 1), 0.3), (2, (1, 4, 1), None), (1, (1,), None)],
)
def test_one_query_over_a_growing_cache_is_generated(randn, groups, mask_shape, scale):
    def attend(query, keys, values, bias):
        function = torch.ops.aten._scaled_dot_product_cudnn_attention
        return function(query, keys, values, bias, False, scale=scale)[0]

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


def repeated(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("queries", "length", "width"), [(1, 1024, 128), (3, 777, 64), (16, 90, 80)]
)
def test_a_few_queries_over_a_masked_cache(gpu, randn, dtype, queries, length, width):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeated(k, 4), repeated(v, 4), mask)

    q, k, v = (randn(2, h, n, width, dtype=dtype) for h, n in [(8, queries), *[(2, length)] * 2])
    mask = torch.arange(length, device=gpu) < torch.tensor([40, length], device=gpu).view(
        2, 1, 1, 1
    )
    check_by_float64(attend, q, k, v, mask)


def test_a_layer_is_three_launches_and_copies_no_head():
    def rotated(x, cos, sin):
        return x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin

    def layer(x, weights, keys, values, position, cos, sin):
        q, k, v = (F.linear(F.rms_norm(x, [256]), w).view(1, -1, 1, 32) for w in weights)
        keys.index_copy_(2, position, rotated(k, cos, sin))
        values.index_copy_(2, position, v)
        attend = torch.ops.aten._scaled_dot_product_cudnn_attention
        return attend(rotated(q, cos, sin), repeated(keys, 4), repeated(values, 4), None, False)[0]

    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16)

    weights, caches = [ones(n, 256) for n in (256, 64, 64)], [ones(1, 2, 512, 32) for _ in "kv"]
    inputs = ones(1, 256), weights, *caches, torch.tensor([5]), ones(32), ones(32)
    [program] = gpu_programs(layer, *inputs, runs=False)
    product, attention, join = program.steps
    assert (type(product), type(attention)) == (VectorContraction, Attention)
    assert [part.has_computed_stores for part in product.parts] == [False, True, True]
    assert join.inner
    assert [each.extent for each in attention.outer] == [1, 2, 8, 4]
