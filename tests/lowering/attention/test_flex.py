import math
import random
import warnings

import pytest
import torch
import torch.nn.attention.flex_attention as flex
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)

import firesteel
from firesteel.compat.releases import RELEASE
from firesteel.ir.dtypes import DType
from firesteel.ir.kinds.attention import Attention
from firesteel.targets.cuda.target import CudaTarget
from tests.lowered import CPU, GPU, gpu_programs
from tests.marks import since
from tests.references import check_by_float64, interpreted

TYPES = (torch.bfloat16, torch.float16, torch.float32)


def causal(b, h, i, j):
    return i >= j


def masks(rng, device):
    documents = (torch.arange(512, device=device) + rng.randrange(50)) // rng.choice([37, 150])
    lengths = torch.tensor([rng.randrange(300) for _ in range(3)], device=device)
    return [
        None,
        causal,
        lambda b, h, i, j: (i > j + 2) & (i - j < 70),
        lambda b, h, i, j: documents[i] == documents[j],
        lambda b, h, i, j: (j < lengths[b]) | (i // 16 % 3 == h),
    ]


def score_mods(randn):
    slopes, bias = randn(8) / 40, randn(3, 512, 512, dtype=torch.bfloat16)
    return [
        None,
        lambda s, b, h, i, j: s + slopes[h] * (j - i),
        lambda s, b, h, i, j: 3 * torch.tanh(s / 3),
        lambda s, b, h, i, j: s + bias[b][i][j],
        lambda s, b, h, i, j: torch.where((i - j).abs() % 5 == 0, torch.tensor(-math.inf), s * s),
    ]


def laid_out(rng, randn, sizes, dtype, grad):
    """By heads or by tokens, whole or as a part of a wider tensor, which may not be aligned."""
    start, order = rng.choice([0, 0, 8, 3]), rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    whole = randn(*(sizes[dim] for dim in order[:3]), sizes[3] + start, dtype=dtype)
    return whole.permute(order)[..., start:].requires_grad_(grad)


def attend(q, k, v, mask=None, score_mod=None):
    if RELEASE < (2, 9):
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_lse=True)
    output, aux = flex_attention(
        q, k, v, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
    )
    return output, aux.lse


def random_case(seed, randn, device):
    rng = random.Random(seed)
    batch, groups, repeats = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, 1, 2, 3])
    queries, keys = rng.choice([1, 5, 64, 129, 200]), rng.choice([17, 128, 191, 300])
    is_old = device != "cpu" and DType.bfloat16 not in CudaTarget.describe(device).matrix_units
    width = rng.choice([16, 20, 64, 80, 128, 128 if is_old else 256])
    key_batch, value_width = (
        rng.choice([batch, batch, 1 if seed % 5 else batch]),
        rng.choice([width, width, 7, 48]),
    )
    shapes = [
        (batch, groups * repeats, queries, width),
        (key_batch, groups, keys, width),
        (key_batch, groups, keys, value_width),
    ]
    sees, score_mod = masks(rng, device)[seed % 5], rng.choice(score_mods(randn))
    blocks = rng.choice([128, 32, (64, 256), 50])
    mask = sees and create_block_mask(sees, *shapes[0][:3], keys, device, BLOCK_SIZE=blocks)
    grad = seed % 2 == 0
    inputs = [laid_out(rng, randn, each, TYPES[seed % 3], grad) for each in shapes]
    return lambda *tensors: attend(*tensors, mask, score_mod), inputs


@since(2, 7, lacking="flex_attention for heads of any width")
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_strides_masks_and_scores(seed, randn, device):
    function, inputs = random_case(seed, randn, device)
    check_by_float64(function, *inputs, library=["sort"])  # Torch's stand-in for no mask has one.


def test_many_rows_of_wide_heads(gpu, randn):
    mask = create_block_mask(causal, None, None, 1100, 1100, gpu)
    inputs = [randn(2, 8, 1100, 128, dtype=torch.bfloat16, grad=True) for _ in "qkv"]
    check_by_float64(lambda *a: attend(*a, mask), *inputs)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("queries", "grad"), [(40, True), (2, False)])
def test_the_reference_expansion_means_the_same(target, queries, grad):
    torch.manual_seed(0)
    mask = create_block_mask(
        lambda b, h, i, j: (j < 2 * i) | (j > 60), None, None, queries, 70, "cpu", BLOCK_SIZE=16
    )
    q, k, v = (
        torch.randn(2, h, n, 8).requires_grad_(grad) for h, n in [(4, queries), *[(2, 70)] * 2]
    )
    programs = interpreted(
        lambda *a: attend(*a, mask, lambda s, b, h, i, j: (s + h).tanh()), q, k, v, device=target
    )
    kernels = [each for program in programs for each in program.kernels if type(each) is Attention]
    assert len(kernels) == (3 if grad else 1)
    assert grad or (kernels[0].row.extent == 4 and kernels[0].batch[-1].extent > 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_hidden_rows_infinities_and_nan_give_what_eager_gives(dtype, randn, device):
    mask = create_block_mask(
        lambda b, h, i, j: i > j + 3, None, None, 96, 96, device, BLOCK_SIZE=32
    )
    cases = []
    for which, token, value in [
        *((0, 50, math.nan), (0, 1, math.nan), (1, 90, math.nan), (1, 40, math.inf)),
        *((2, 70, math.nan), (2, 40, math.inf), (2, 95, -math.inf), (3, 10, math.inf)),
        *((3, 0, -math.inf), (3, slice(None), -math.inf), (3, 20, math.nan)),
    ]:
        inputs = [
            *(randn(1, 2, 96, 16, dtype=dtype) for _ in "qkv"),
            torch.zeros(2, 96, device=device),
        ]
        inputs[which][(0, 1, token, 3) if which < 3 else (1, token)] = value
        cases.append([*(x.requires_grad_() for x in inputs[:3]), inputs[3]])

    def function(q, k, v, bias):
        return attend(q, k, v, mask, lambda s, b, h, i, j: s + bias[h, j])

    check_by_float64(function, *cases[0], then=cases[1:])


def test_a_row_of_the_lowest_finite_scores_is_not_hidden(randn):
    def lowest(s, b, h, i, j):
        return torch.where(i == 2, torch.finfo(torch.float32).min, s)

    inputs = [randn(1, 1, 40, 16) for _ in "qkv"]
    check_by_float64(lambda *a: flex_attention(*a, lowest), *inputs)


def test_positions_are_64_bits_wide_as_in_eager(randn):
    def hashed(s, b, h, i, j):
        return s + (i * 2_000_000_011 + j * 1_000_003) % 7

    check_by_float64(lambda *a: flex_attention(*a, hashed), *(randn(1, 1, 40, 16) for _ in "qkv"))


def test_the_largest_scores_can_be_returned(gpu, randn):
    def function(*inputs):
        return flex_attention(*inputs, return_aux=flex.AuxRequest(max_scores=True))[1].max_scores

    check_by_float64(function, *(randn(1, 2, 70, 16) for _ in "qkv"))


def test_lengths_may_be_symbolic(randn, device):
    def case(length):
        documents = torch.arange(length, device=device) // 50
        mask = create_block_mask(
            lambda b, h, i, j: documents[i] == documents[j], None, None, length, length, device
        )
        return *(randn(2, 2, length, 32, dtype=torch.float16, grad=True) for _ in "qkv"), mask

    def function(q, k, v, mask):
        length = q.size(2)
        return attend(q, k, v, mask, lambda s, b, h, i, j: s - j / length)

    report = check_by_float64(function, *case(300), then=[case(257), case(384)], dynamic=True)
    assert report["graphs"] == 2


def test_a_captured_tensor_that_is_too_short_raises(randn):
    def function(q, bias):
        return flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j])

    compiled, q = firesteel.compile(function, strict=True, dynamic=True), randn(1, 2, 50, 16)
    torch.testing.assert_close(compiled(q, bias := randn(60)), function(q, bias))
    if q.is_cpu:  # Eager mode has the last word on an error, and on a GPU that ends the process.
        with pytest.raises(IndexError):
            compiled(q, randn(49))


def test_a_tensor_that_is_captured_for_its_size_gets_no_gradient_from_that(randn):
    def by(length):
        return lambda q: flex_attention(q, q, q, lambda s, b, h, i, j: s - j / length(q))

    q = randn(1, 2, 50, 16, grad=True)
    compiled = firesteel.compile(by(lambda q: q.shape[2]), strict=True, dynamic=True)
    gradients = [torch.autograd.grad(f(q).square().sum(), q) for f in (compiled, by(lambda q: 50))]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_blocks_that_no_list_names_are_skipped(randn, device):
    """Eager mode ignores the lists, and Inductor does not."""
    entries = torch.tensor([[[[1, 0], [0, 1]]]], device=device, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(torch.ones_like(entries[..., 0]), entries, BLOCK_SIZE=32)
    q, k, v = (randn(1, 1, 64, 16) for _ in "qkv")
    found = firesteel.compile(flex_attention, strict=True)(q, k, v, block_mask=mask)
    crossed = (
        torch.arange(64, device=device)[:, None] // 32 != torch.arange(64, device=device) // 32
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, crossed)
    torch.testing.assert_close(found, expected)


def test_memory_is_linear_in_the_length():
    mask = create_block_mask(causal, None, None, 512, 512, "cpu")
    inputs = [torch.randn(1, 2, 512, 16, requires_grad=True) for _ in "qkv"]
    for program in gpu_programs(lambda *a: attend(*a, mask), *inputs):
        assert max(each.typical_bytes for step in program.steps for each in step.writes) <= 1 << 16


def test_a_long_sequence_runs(gpu, randn):
    tokens, window = 32_768, 256
    make_mask = firesteel.compile(create_block_mask, strict=True)
    q, k, v = (randn(1, 2, tokens, 64, dtype=torch.bfloat16, grad=True) for _ in "qkv")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = make_mask(
        lambda b, h, i, j: (i >= j) & (i - j < window), None, None, tokens, tokens, gpu
    )
    output = firesteel.compile(flex_attention, strict=True)(q, k, v, block_mask=mask)
    output.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 12 * q.nbytes
    last = (q[:, :, -1:], k[:, :, -window:], v[:, :, -window:])
    expected = torch.nn.functional.scaled_dot_product_attention(*last)
    torch.testing.assert_close(output[:, :, -1:], expected, atol=4e-3, rtol=2e-2)


@since(2, 10, lacking="a way to trace create_block_mask")
def test_a_block_mask_is_made_without_the_whole_mask(device):
    documents = torch.arange(1000, device=device) // 300

    def make():
        mask = create_block_mask(
            lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]), 1, 1, 1000, 1000, device
        )
        return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.q_indices

    compiled = firesteel.compile(make, strict=True, fullgraph=True)
    torch.testing.assert_close(compiled(), make())
    if device == "cpu":
        [program] = gpu_programs(make)
        written = (each for kernel in program.kernels for each in kernel.writes)
        assert max(each.typical_bytes for each in written) < 1000**2 // 10


@pytest.mark.parametrize("reason", ["needs a gradient", "float64"])
def test_what_no_kernel_takes_runs_with_one_warning(reason, randn):
    dtype = torch.float64 if reason == "float64" else torch.float32
    inputs = [*(randn(1, 2, 40, 16, dtype=dtype, grad=True) for _ in "qkv"), randn(40, dtype=dtype)]
    inputs[3].requires_grad_(reason != "float64")

    def function(q, k, v, bias):
        return flex_attention(q * 2, k, v, lambda s, b, h, i, j: s + bias[j])

    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "flex_attention holds")
        library = ["flex_attention", "flex_attention_backward", "sort"]
        report = check_by_float64(function, *inputs, then=[inputs], library=library)
    [warning] = caught
    assert reason in str(warning.message) and "memory" in str(warning.message)
    assert warning.filename == __file__ and len(report["eager_by_design"]) == 1
