"""Convolutions run channels-last, as our own matrix products or as library calls.

The copies to and from that layout are ordinary stages, so they mostly fuse away.
"""

from dataclasses import replace
from typing import Any

from firesteel.ir.algebra import dense_strides
from firesteel.ir.dtypes import DType
from firesteel.ir.index import hint
from firesteel.ir.memory import View
from firesteel.ir.scalar import Expr
from firesteel.lowering import direct_convolution as direct
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.direct_convolution import CHANNELS_LAST
from firesteel.lowering.graph import Layout
from firesteel.lowering.library import call_for
from firesteel.lowering.rules import Rules
from firesteel.lowering.space import Result, Site, widen

rules = Rules()

FEWEST_CHANNELS = 8


def _require_gain(x: View, weight: View, groups: Any) -> None:
    is_wide = max(map(hint, weight.sizes[:2])) >= FEWEST_CHANNELS
    is_plain_or_depthwise = groups == 1 or weight.sizes[1] == 1
    has_fast_path = x.dtype.is_float and x.dtype is not DType.float64
    if not (x.rank == 4 and is_wide and is_plain_or_depthwise and has_fast_path) or 0 in x.sizes:
        raise Unsupported


def _rearranged(site: Site, x: View) -> View:
    copy = site.temporary(x.dtype, x.sizes, CHANNELS_LAST)
    space = site.space(x.sizes)
    site.store(copy.whole, space.result(space.load(x)))
    return copy.whole


def _channels_last(layout: Layout | None) -> Layout | None:
    return layout and replace(layout, strides=dense_strides(layout.sizes, CHANNELS_LAST))


@rules.lowers("convolution")
def _convolution(site: Site, x: View, weight: View, bias: View | None, *settings: Any) -> Expr:
    if any(operand and operand.dtype is not x.dtype for operand in (weight, bias)):
        raise Unsupported  # Tracing lets this mistake through. The library will name it.
    space, spacing = site.space(), direct.spacing_of(site, x, *settings)
    total = direct.forward(site, x, weight, spacing) if spacing else None
    if total is None:
        _require_gain(x, weight, settings[-1])
        # oneDNN adds the bias as it goes. cuDNN would take another pass, which we can fuse.
        bias, theirs = (None, bias) if site.device.kind == "cpu" else (bias, None)
        args = (_rearranged(site, x), _rearranged(site, weight), theirs, *settings)
        (result,) = call_for(site, site.node.function, args, [_channels_last(site.out)])
        total = space.load(result)
    return total if bias is None else widen(total) + space.read(bias, dims=[1])


@rules.lowers("convolution_backward")
def _convolution_backward(
    site: Site, grad: View, x: View, weight: View, bias_sizes: Any, *settings_and_mask: Any
) -> list[Result | None]:
    *settings, asked = settings_and_mask
    _require_gain(x, weight, settings[-1])
    spacing, spaces = (
        direct.spacing_of(site, x, *settings),
        [site.space(x.sizes), site.space(weight.sizes)],
    )
    totals = [
        ours(site, grad, x, weight, spacing) if spacing and is_asked else None
        for ours, is_asked in zip(
            (direct.input_gradient, direct.weight_gradient), asked, strict=False
        )
    ]
    left = [is_asked and total is None for total, is_asked in zip(totals, asked, strict=False)]
    if any(left):
        layouts = [
            _channels_last(out) if wanted else None
            for out, wanted in zip(site.outs, left, strict=False)
        ]
        tensors = [_rearranged(site, each) for each in (grad, x, weight)]
        args = (*tensors, bias_sizes, *settings, [*left, False])
        for position, result in enumerate(call_for(site, site.node.function, args, layouts)):
            totals[position] = spaces[position].load(result) if result else totals[position]
    results = [None if t is None else s.result(t) for s, t in zip(spaces, totals, strict=True)]
    return [*results, _bias_gradient(site, grad) if asked[2] else None]


def _bias_gradient(site: Site, grad: View) -> Result:
    space, summed = site.space(grad.sizes), [0, 2, 3]
    return space.without(summed).result(space.sum(space.read(grad), summed))
