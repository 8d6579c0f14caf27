"""The case of each seed: a function of tensors, and its inputs.

Values are small multiples of a power of two, so that sums in any order come out alike.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Case(NamedTuple):
    function: Callable[..., tuple[Tensor, ...]]
    inputs: list[Tensor]
    description: str


def _values(draw: random.Random, *sizes: int, scale: float = 0.5) -> Tensor:
    """In one of three layouts: as usual, with the last two dimensions swapped, or channels-last."""
    order = list(range(len(sizes)))
    order = draw.choice([order, order[:-2] + order[-2:][::-1], order[:1] + order[2:] + order[1:2]])
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    values = torch.randint(-3, 4, sizes, generator=generator)
    return torch.empty_permuted(sizes, order).copy_(values * scale)


def _convolution(
    draw: random.Random,
    groups: int,
    widths: tuple[int, int],
    window: list[int],
    pixels: list[int],
    strides: tuple[int, ...] = (1, 1, 2, 3),
    dilations: tuple[int, ...] = (1, 1, 2),
) -> Case:
    stride = [draw.choice(strides) for _ in window]
    dilation = [draw.choice(dilations) if step == 1 else 1 for step in stride]
    is_transposed, (channels, outs) = draw.random() < 0.25, widths
    padding = [draw.randint(0, (length - is_transposed) // 2) for length in window]
    beyond = [draw.randrange(step) * is_transposed for step in stride]
    pixels = [n + (length - 1) * d for n, length, d in zip(pixels, window, dilation, strict=True)]
    around = [draw.randint(0, 2) for _ in range(2 * len(window))] if draw.random() < 0.25 else []
    first, second = (channels, outs) if is_transposed else (outs, channels)
    inputs = [
        _values(draw, draw.randint(1, 3), groups * channels, *pixels),
        _values(draw, groups * first, second, *window, scale=1 / 16),
        _values(draw, groups * outs),
    ]
    settings = tuple(stride), tuple(padding), tuple(dilation), is_transposed, tuple(beyond), groups
    # Written out, since numbers that a function captures could become symbolic.
    call = f"torch.convolution(F.pad(x, {around}), w, b, *{settings})"
    sizes = tuple(inputs[1].shape)
    source = f"def convolve(x, w, b): assert w.shape == {sizes}; return ({call}.relu(),)"
    exec(source, names := {"torch": torch, "F": F, "__name__": __name__})
    return Case(names["convolve"], inputs, source)


def _shape(draw: random.Random) -> tuple[list[int], list[int]]:
    rank = draw.choice([1, 2, 2, 2, 3])
    window = [draw.choice([1, 2, 3, 3, 5][: 3 if rank == 3 else 5]) for _ in range(rank)]
    return window, [draw.randint(1, {1: 70, 2: 19, 3: 6}[rank]) for _ in window]


def dense(draw: random.Random) -> Case:
    widths = draw.choice([1, 3, 8, 17, 64, 150]), draw.choice([1, 3, 16, 40, 70, 130])
    return _convolution(draw, draw.choice([1, 1, 1, 2, 3]), widths, *_shape(draw))


def depthwise(draw: random.Random) -> Case:
    widths = draw.choice([(1, 1), (1, 1), (1, 1), (1, 2), (4, 4), (3, 1)])
    return _convolution(draw, draw.choice([8, 19, 32, 100]), widths, *_shape(draw))


def slim(draw: random.Random) -> Case:
    """Groups whose results, or whose gradient's, fill one vector."""
    widths = draw.choice([(8, 8), (8, 8), (16, 16), (3, 8), (8, 3), (12, 9), (24, 8)])
    return _convolution(draw, draw.choice([1, 2, 13]), widths, *_shape(draw))


def patches(draw: random.Random) -> Case:
    """Windows that do not meet."""
    widths, side = (draw.choice([3, 16, 70]), draw.choice([8, 40])), draw.choice([2, 3])
    window, pixels = [draw.choice([1, side])] * 2, [draw.randint(1, 19) for _ in range(2)]
    return _convolution(draw, draw.choice([1, 1, 2]), widths, window, pixels, (side,))


def winograd(draw: random.Random) -> Case:
    widths = draw.choice([32, 40, 64, 150]), draw.choice([32, 35, 80, 130])
    pixels = [draw.randint(11, 26) for _ in range(2)]
    return _convolution(draw, 1, widths, [3, 3], pixels, (1,), (1,))


def _layer(a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor]:
    return ((a @ b + bias).relu(),)


def _product(draw: random.Random, rows: int, columns: int, depth: int) -> Case:
    batch = draw.choice([(), (), (3,)])
    shapes = (*batch, rows, depth), (*batch, depth, columns), (columns,)
    inputs = [_values(draw, *each, scale=1 / 8) for each in shapes]
    return Case(_layer, inputs, "a layer")


def matrices(draw: random.Random) -> Case:
    choices = [13, 16, 33, 100, 197, 400], [16, 77, 130, 300, 600], [70, 256, 400, 1300]
    return _product(draw, *map(draw.choice, choices))


def few_rows(draw: random.Random) -> Case:
    sides = [draw.choice([1, 1, 2, 5, 12]), draw.choice([250, 333, 512])]
    return _product(draw, *sides[:: draw.choice([1, 1, -1])], draw.choice([67, 256, 1300]))


def long_sums(draw: random.Random) -> Case:
    sides = (draw.choice([1, 4, 20]) for _ in range(2))
    return _product(draw, *sides, draw.choice([17_000, 20_480, 40_009]))


def quantised(draw: random.Random) -> Case:
    def in_bytes(x: Tensor, weight: Tensor, scales: Tensor) -> tuple[Tensor]:
        return (F.linear(x, weight.to(x.dtype)) * scales[:, 0, 0],)

    def in_nibbles(x: Tensor, packed: Tensor, scales: Tensor) -> tuple[Tensor]:
        nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(2)
        return (F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1)),)

    columns, groups, group = draw.choice([130, 256]), draw.choice([4, 9]), draw.choice([32, 64])
    x = _values(draw, draw.choice([1, 1, 3, 12, 40]), groups * group)
    scales = _values(draw, columns, groups, 1, scale=1 / 64)
    if draw.random() < 0.5:
        weight = _values(draw, columns, groups * group, scale=40).to(torch.int8)
        return Case(in_bytes, [x, weight, scales], "int8")
    packed = _values(draw, columns, groups, group // 2, scale=37).add(128).to(torch.uint8)
    return Case(in_nibbles, [x, packed, scales], "int4")


def attention(draw: random.Random) -> Case:
    choices = [1, 2], [2, 3], [1, 1, 3], [1, 1, 3, 70, 197], [260, 333, 1100], [32, 40, 64]
    batch, groups, repeats, queries, keys, width = map(draw.choice, choices)
    shapes = (groups * repeats, queries), (groups, keys), (groups, keys)
    inputs = [_values(draw, batch, *each, width, scale=0.25) for each in shapes]
    inputs = [each if each.stride(-1) == 1 else each.contiguous() for each in inputs]
    masking = draw.choice(["none", "causal", "mask"])
    inputs += [_values(draw, batch, 1, queries, keys) > 0] if masking == "mask" else []
    is_causal = masking == "causal"

    def attend(*given: Tensor) -> tuple[Tensor]:
        return (F.scaled_dot_product_attention(*given, is_causal=is_causal, enable_gqa=True),)

    return Case(attend, inputs, masking)


FAMILIES = (
    dense,
    depthwise,
    winograd,
    matrices,
    few_rows,
    long_sums,
    quantised,
    attention,
    patches,
    slim,
)
