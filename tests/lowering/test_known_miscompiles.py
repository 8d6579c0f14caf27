"""Programs that other compilers have got wrong below the ATen graph."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.programs import leaf, matches_eager


@matches_eager
def test_adding_zeros_makes_negative_zero_positive(compile):
    def reciprocal(x):
        total = x.ceil() + torch.zeros_like(x)
        return 1 / total, total.signbit()

    return compile(reciprocal)(torch.linspace(-1.8, 1.8, 19))


@matches_eager
def test_mask_becomes_exact_float8(compile):
    return compile(lambda mask: mask.to(torch.float8_e4m3fn))(torch.rand(77) < 0.5).float()


@matches_eager
def test_float8_weights_widen_as_in_eager_mode(compile):
    widen = compile(lambda weight: weight.float() * 8)
    patterns = torch.arange(256, dtype=torch.uint8)
    return [widen(patterns.view(kind)) for kind in (torch.float8_e4m3fn, torch.float8_e5m2)]


@matches_eager
def test_copy_of_an_input_written_back_shifted_keeps_old_values(compile):
    def shift(queue):
        queue[1:] = queue[:-1].clone()
        return queue.mean(0)

    queue, step = torch.randn(7, 18), compile(shift)
    return step(queue), step(queue), queue


@matches_eager
def test_fused_encoder_layer_takes_a_transposed_input(compile):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval()
    with torch.no_grad():
        return compile(lambda frames: layer(frames.mT).sum(1))(torch.randn(2, 16, 9))


@matches_eager
def test_flat_argmax_counts_in_logical_order_and_takes_the_first_tie(compile):
    scores = torch.rand(11, 19)
    scores[0, 4] = scores[3, 2] = 2.0
    return compile(lambda x: (x.t() + 1).argmax())(scores)


@matches_eager
def test_floor_division_floors_the_exact_quotient(compile):
    amounts = torch.arange(1.0, 30.0, dtype=torch.float64)[:, None]
    return compile(lambda a, b: a // b)(amounts, torch.tensor([0.1, 0.2], dtype=torch.float64))


@matches_eager
def test_arithmetic_on_a_range_keeps_64_bits(compile):
    def hashes(salt):
        return (torch.arange(len(salt)) * 3_000_000_019 + salt) % 999_983

    return compile(hashes)(torch.randint(0, 99, (37,))).tolist()


@matches_eager
def test_int8_batched_product_wraps(compile):
    left, right = (torch.randint(-50, 50, s, dtype=torch.int8) for s in ((4, 1, 6), (4, 6, 2)))
    return compile(lambda a, b: torch.bmm(a, b).abs())(left, right)


@matches_eager
def test_long_sum_keeps_growing(compile):
    return compile(lambda row: row.expand(64, -1).mean())(torch.rand(1_000_003) + 1)


@torch.library.custom_op("firesteel_tests::add_previous", mutates_args=("totals",))
def add_previous(totals: torch.Tensor, before: torch.Tensor) -> None:
    for index in range(1, len(totals)):
        totals[index] += before[index - 1]


@matches_eager
def test_custom_op_that_writes_one_argument_reads_a_true_copy(compile):
    def smooth(values):
        add_previous(values, values.clone())
        return values * 2

    values = torch.randn(5, 3)
    return compile(smooth)(values), values


@matches_eager
def test_neutral_arithmetic_gives_new_storage(compile):
    x = torch.randn(9)
    results = compile(lambda x: (x * torch.ones_like(x), x + 0, x + 0, torch.cat([x])))(x)
    for amount, result in enumerate(results, 1):
        result += amount
    return x, results


@matches_eager
def test_pieces_of_a_split_are_joined_in_the_order_asked_for(compile):
    def swap(row):
        first, second, third = row.split([2, 5, 3], 1)
        return torch.cat([first, third, second], 1)

    return compile(swap)(torch.randn(4, 10))


@matches_eager
def test_changing_float_reaches_arithmetic_and_parameters(compile):
    normalise = compile(lambda x, amount: F.layer_norm(x * amount, (6,), eps=amount / 4))
    x = torch.randn(3, 6)
    return [normalise(x, amount) for amount in (0.4, 1.3, 5.5)]


@matches_eager
def test_in_place_activation_under_a_selective_checkpoint(compile):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def block(x, weight):
        return (x @ weight - 1).tanh_() @ weight

    def loss(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False, context_fn=contexts).square().sum()

    weight = leaf(4, 4)
    return torch.autograd.grad(compile(loss)(torch.randn(3, 4), weight), weight)


@matches_eager
def test_out_argument_and_resize_change_the_callers_tensor(compile):
    def fill(out, x):
        out.resize_(x.shape)
        return torch.add(x, 1, out=out).exp()

    def make(out):
        return torch.zeros((2, 3), out=out) + 1

    first, second = torch.empty(0), torch.empty(0)
    return compile(fill)(first, torch.randn(3, 4)), compile(make)(second), first, second


@matches_eager
def test_resizing_a_view_leaves_its_base_alone(compile):
    def grow(x):
        base = x + 1
        base.view(-1).resize_(20)
        return base * 2

    return compile(grow)(torch.randn(5))


@matches_eager
def test_interleaved_sines_and_cosines_at_changing_lengths(compile):
    def encode(times):
        angles = times[:, None] * torch.exp(torch.arange(5) * -math.log(100.0) / 5)
        table = times.new_zeros(len(times), 10)
        table[:, ::2], table[:, 1::2] = angles.sin(), angles.cos()
        return torch.cat([table, F.pad(times[1:], (1, 0))[:, None].cos()], 1)

    compiled = compile(encode)
    return [compiled(torch.rand(length) * 9) for length in (16, 21)]


@matches_eager
def test_sampler_that_indexes_with_a_scalar_tensor(compile):
    levels = torch.linspace(0.9, 0.1, 8)

    def denoise(x, step):
        level = levels[step] if step > 0 else levels[0] / 2
        return x * level**0.5 + (1 - level) ** 0.5

    def sample(x, steps):
        for step in steps:
            x = denoise(x, step)
        return x

    return compile(sample)(torch.randn(4, 4), torch.tensor([5, 2, 0]))
