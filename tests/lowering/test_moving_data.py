import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.compat.releases import RELEASE
from tests.eager import check

SCATTERS = ("index_put", "scatter_add", "index_add", "embedding_dense_backward")


def test_views_are_read_where_they_lie(randn):
    def look(x):
        y = x * 2
        views = y.permute(2, 0, 1)[1::2], y.diagonal(1, 1, 2), y.unfold(2, 3, 2), y.view(10, 21).t()
        views += (*y.split([1, 5], 1), y[:, :1].expand(5, 4, 7), y.as_strided((4, 4), (3, 2), 5))
        return [view.sin() for view in views], y.transpose(0, 1).reshape(7, 30) + 1, y[1]

    check(look, randn(5, 6, 7))


@pytest.mark.parametrize("dynamic", [False, True])
def test_joining_padding_and_rearranging(randn, dynamic):
    def move(a, b):
        joined = torch.cat([a.exp(), b], 1), torch.cat([a, b, a, b, a], 1), torch.stack([a, -a], -1)
        padded = F.pad(a.cos(), (2, -1, 1, 0), value=3.0), a.flip(1), a.roll(2, 1), a.repeat(2, 3)
        return joined, padded, a.tril(1), a.triu(-1)

    inputs = [(randn(n, n + 14, grad=True), randn(n, 3, grad=True)) for n in (5, 8)]
    check(move, *inputs[0], then=inputs[1:] * dynamic, dynamic=dynamic)


def test_padding_with_the_edges(randn):
    check(
        lambda x: [F.pad(x, (2, 3, 1, 0), mode) for mode in ("reflect", "replicate", "circular")],
        randn(2, 3, 5, 19),
    )


def test_assigning_to_slices(randn):
    def assign(x, y):
        out = x.clone()
        out[:, 1::3], out[2], out[-1, -2:] = y, 7.0, y[0, :2].exp()
        return out

    check(assign, randn(6, 20, grad=True), randn(6, 7, grad=True))


def test_reading_at_given_positions(randn, device):
    def pick(x, rows):
        fancy = x[rows, :, rows - 3], x[:, rows], x[rows[:, :1], rows[0]]
        return fancy, x.index_select(2, rows[0]), x[0].gather(1, rows), F.embedding(rows, x[1])

    rows = torch.tensor([[0, 4, 2], [1, 1, 3]], device=device)
    check(pick, randn(5, 6, 21, grad=True), rows, library=SCATTERS)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[i] * 2,
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: F.cross_entropy(x, i),
    ],
)
def test_a_position_out_of_range_raises_what_eager_raises(device, pick):
    if device != "cpu":
        pytest.skip("on a GPU this ends the process's use of the device")
    inputs = torch.randn(3, 3), torch.tensor([0, 1, 40])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        pick(*inputs)
    with pytest.raises(eager.type) as compiled:
        firesteel.compile(pick, strict=True)(*inputs)
    assert str(compiled.value) == str(eager.value)


def test_masked_off_positions_are_not_checked(randn, device):
    rows = torch.tensor([2, 0], device=device)
    check(lambda x, rows: F.pad(x[rows + 1], (0, 0, 3, 3)), randn(4, 20), rows)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling(randn, layout):
    def pool(x):
        largest = F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(x, 2, ceil_mode=True)
        # On a GPU, eager's own gradient is wrong for padded channels-last means (PyTorch #188344).
        y = x.contiguous() if x.is_cuda else x
        means = F.avg_pool2d(y, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(x, (3, 5))
        return largest, means

    x = randn(2, 18, 9, 10).contiguous(memory_format=layout).requires_grad_()
    check(pool, x, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling(randn, mode):
    def enlarge(x):
        return F.interpolate(x, scale_factor=2.0, mode=mode), F.interpolate(x, (7, 20), mode=mode)

    check(
        enlarge, randn(2, 3, 5, 9, grad=True), library=("_unsafe_index_put",), atol=1e-5, rtol=1e-5
    )


def test_factories(randn):
    def make(x):
        ranges = (
            torch.arange(3, 40, device=x.device) * 2_000_000_011,
            torch.arange(0, 2, 0.3, device=x.device),
        )
        return (
            ranges,
            torch.eye(3, 5, device=x.device),
            x.new_full((2, 19), 1.5),
            torch.ones_like(x.t()),
        )

    check(make, randn(4, 5))


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_converts_bit_for_bit(randn, device, fp8):
    patterns = torch.arange(256, dtype=torch.uint8, device=device).view(fp8)
    values = randn(2000) * torch.logspace(-4, 5, 2000, device=device)
    check(
        lambda w, x: (w.float(), w.bfloat16(), x.to(fp8), (x > 0).to(fp8)),
        patterns,
        values,
        exact=True,
    )


def test_an_explicit_cast_rounds(randn):
    check(
        lambda x: (x.half().float(), x.bfloat16().double(), (x * 50).to(torch.int8) + 0.5),
        randn(77),
        exact=True,
    )


def test_an_op_without_a_rule_is_a_library_call(randn):
    def mixed(x):
        return torch.fft.rfft(x.t().sin()).abs().logcumsumexp(0).sort().values + 1

    report = check(mixed, randn(8, 6), library=None, atol=1e-5, rtol=1e-5)
    assert report["kernels"] == 2


def test_shared_attention_heads_are_not_copied(randn, device):
    def attend(query, keys, values, position):
        keys.index_copy_(2, position, query[:, :2])
        repeated = [
            x[:, :, None].expand(2, 2, 3, 9, 16).reshape(2, 6, 9, 16) for x in (keys, values)
        ]
        values.index_copy_(2, position, query[:, 2:4])
        return F.scaled_dot_product_attention(query, *repeated)

    inputs = (
        randn(2, 6, 1, 16),
        randn(2, 2, 9, 16),
        randn(2, 2, 9, 16),
        torch.tensor([4], device=device),
    )
    report = check(attend, *inputs, library=None, atol=1e-4, rtol=1e-4)
    assert (
        device != "cpu" or RELEASE < (2, 9) or report["kernels"] == 3
    )  # two updates, and `values` before its own


def test_a_short_tail_of_every_other_double(randn):
    def positions(x):
        return x[:, ::2].flatten()[:33].nan_to_num(0, 1, 2).long() * 3 % 32

    check(positions, randn(32, 64, dtype=torch.float64))
