"""Convolutions and their gradients as matrix products over a padded, channels-last image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from firesteel.ir.algebra import dense_strides, within
from firesteel.ir.dtypes import DType
from firesteel.ir.index import Index, hint, product
from firesteel.ir.memory import View
from firesteel.ir.scalar import TRUE, Expr, cast, inside, where
from firesteel.lowering.panel_products import dot, is_ours, pays
from firesteel.lowering.space import Site

CHANNELS_LAST = (0, 2, 3, 1)
SUMMED = (4, 5, 6)
FEWEST_CHANNELS = 16
# Pixels that lie a multiple of this apart compete for the same few places in the first-level cache.
CROWDING_CHANNELS = 128
CACHE_LINE = 16  # floats
MANY_PIXELS = 1024
SMALL_CONVOLUTION = 1 << 26  # multiplications


@dataclass(frozen=True)
class Spacing:
    strides: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


def spacing_of(site: Site, x: View, *settings: Sequence[int] | Index) -> Spacing | None:
    """None for a convolution that is not a plain, two-dimensional one for our own kernels."""
    *spacings, is_transposed, _output_padding, groups = settings
    if x.rank != 4 or is_transposed or groups != 1 or not is_ours(site.device, x.dtype):
        return None
    pairs = [list(each) * (2 // len(each)) for each in spacings]  # type: ignore[arg-type]
    return Spacing(*pairs) if all(type(n) is int for pair in pairs for n in pair) else None


def _pays(site: Site, pixels: Sequence[Index], weight: View, result: str) -> bool:
    """Measured against oneDNN, which wins once it has the pixels to repay rearranging weights."""
    outs, channels, *window = map(hint, weight.sizes)
    count, taps = hint(product(pixels)), math.prod(window)
    rows, columns, depth = {
        "output": (count, outs, channels * taps),
        "input": (count, channels, outs * taps),
        "weight": (channels * taps, outs, count),
    }[result]
    if rows * columns * depth < SMALL_CONVOLUTION or weight.dtype.is_narrow:
        is_faster = True
    elif result == "weight":
        is_faster = taps > 1 and count < MANY_PIXELS // 2
    else:
        is_faster = taps == 1 or count < MANY_PIXELS or channels < FEWEST_CHANNELS
    return columns >= FEWEST_CHANNELS and pays(site, rows, columns, depth, is_faster)


def _padded(site: Site, x: View, padding: Sequence[int]) -> View:
    sizes = [
        *x.sizes[:2],
        *(size + 2 * pad for size, pad in zip(x.sizes[2:], padding, strict=True)),
    ]
    space, exists = site.space(sizes), TRUE
    at = list(space.at)
    for dim, pad in enumerate(padding, 2):
        exists &= inside(at[dim] - pad, x.sizes[dim])
        at[dim] = within(at[dim] - pad, x.sizes[dim])
    copy = site.temporary(DType.float32, sizes, CHANNELS_LAST)
    if any(padding) and isinstance(sizes[1], int) and sizes[1] % CROWDING_CHANNELS == 0:
        spaced = [sizes[0], sizes[1] + CACHE_LINE, *sizes[2:]]
        copy = replace(copy, strides=dense_strides(spaced, CHANNELS_LAST))
    value = where(exists, cast(site.load(x, at, exists), DType.float32), 0)
    site.store(copy.whole, space.result(value))
    return copy.whole


def _pixel(spacing: Spacing, position: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
    spacings = zip(position, spacing.strides, tap, spacing.dilation, strict=True)
    return [place * stride + offset * dilation for place, stride, offset, dilation in spacings]


def forward(site: Site, x: View, weight: View, spacing: Spacing) -> Expr | None:
    batch, _, height, width = site.out.sizes
    if not _pays(site, [batch, height, width], weight, "output"):
        return None
    space = site.space([*site.out.sizes, *weight.sizes[1:]])
    image, out, row, column, channel, *tap = space.at
    pixel = _pixel(spacing, [row, column], tap)
    streamed = site.load(_padded(site, x, spacing.padding), [image, channel, *pixel])
    packed = site.load(weight, [out, channel, *tap])
    return dot(space, streamed, packed, SUMMED, [*CHANNELS_LAST, *SUMMED])


def input_gradient(site: Site, grad: View, x: View, weight: View, spacing: Spacing) -> Expr | None:
    """The convolution of the padded gradient with the weights turned around."""
    batch, _, height, width = x.sizes
    outs, _, *window = weight.sizes
    if list(spacing.strides) != [1, 1] or not all(type(length) is int for length in window):
        return None
    reaches = [(length - 1) * step for length, step in zip(window, spacing.dilation, strict=True)]
    padding = [hint(reach) - pad for reach, pad in zip(reaches, spacing.padding, strict=True)]
    if min(padding) < 0 or not _pays(site, [batch, height, width], weight, "input"):
        return None
    space = site.space([*x.sizes, outs, *window])
    image, channel, row, column, out, *tap = space.at
    turned = [length - 1 - offset for length, offset in zip(window, tap, strict=True)]
    pixel = _pixel(spacing, [row, column], turned)
    streamed = site.load(_padded(site, grad, padding), [image, out, *pixel])
    packed = site.load(weight, [out, channel, *tap])
    return dot(space, streamed, packed, SUMMED, [*CHANNELS_LAST, *SUMMED])


def weight_gradient(site: Site, grad: View, x: View, weight: View, spacing: Spacing) -> Expr | None:
    batch, _, height, width = grad.sizes
    if not _pays(site, [batch, height, width], weight, "weight"):
        return None
    space = site.space([*weight.sizes, batch, height, width])
    out, channel, *tap, image, row, column = space.at
    pixel = _pixel(spacing, [row, column], tap)
    streamed = site.load(_padded(site, x, spacing.padding), [image, channel, *pixel])
    return dot(space, streamed, site.load(grad, [image, out, row, column]), SUMMED)
