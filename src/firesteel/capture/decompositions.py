"""The ops that are traced as simpler ones. Tracing is slow, so common ops have rules instead."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table, get_decompositions
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    statically_known_true,
)

from firesteel.compat.patching import Original

aten = torch.ops.aten
_MEAN = 1  # ATen's number for that reduction of a loss
# Up to this factor, eager's float32 arithmetic upsamples from the same element as integers do.
_LARGEST_FACTOR = 8

# Rarer ops whose decompositions in torch fuse again.
_BORROWED = (
    "binary_cross_entropy_backward binary_cross_entropy_with_logits "
    "huber_loss huber_loss_backward smooth_l1_loss "
    "soft_margin_loss soft_margin_loss_backward "
    "log_sigmoid_backward log_sigmoid_forward logit logit_backward glu_backward "
    "hardshrink softshrink _prelu_kernel_backward count_nonzero nansum heaviside "
    "select_backward slice_backward _unsafe_masked_index "
    "pixel_unshuffle"
)


def _is_known(condition: Any) -> bool:
    """With a guard. What depends on data is not."""
    try:
        return bool(condition)
    except GuardOnDataDependentSymNode:
        return False


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    """In pieces, so that a loss can save the logits and two numbers a row, and not a copy."""
    if x.dim() == 0 or not _is_known(x.numel() != 0):
        return NotImplemented
    wide = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _log_softmax_backward(
    grad: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype
) -> torch.Tensor:
    wide = torch.promote_types(grad.dtype, torch.float32)
    grad, output = grad.to(wide), output.to(wide)
    return (grad - output.exp() * grad.sum(dim, keepdim=True)).to(dtype).contiguous()


def _smooth_l1_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float
) -> torch.Tensor:
    """torch's own takes the sign of the difference, which hides a NaN."""
    if not _is_known(beta > 0):
        return NotImplemented
    wide = torch.promote_types(x.dtype, torch.float32)
    slope = ((x.to(wide) - target.to(wide)) / beta).clamp(-1, 1) * grad.to(wide)
    return (slope / x.numel() if reduction == _MEAN else slope).to(x.dtype)


def _binary_cross_entropy(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """torch's own leaves out the check, by which many a diverging run is noticed."""
    are_shares = ((x >= 0) & (x <= 1)).all()
    aten._assert_async.msg(are_shares, "all elements of input should be between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, *args, **kwargs)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **get_decompositions([getattr(aten, name) for name in _BORROWED.split()]),
        aten._log_softmax.default: _log_softmax,
        aten._log_softmax_backward_data.default: _log_softmax_backward,
        aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
        aten.binary_cross_entropy.default: _binary_cross_entropy,
    }


def upsample_by_repeating(
    original: Original, x: torch.Tensor, sizes: Sequence[int], scales: Any, exact: bool = False
) -> torch.Tensor:
    factors = list(map(_whole_factor, x.shape[2:], sizes, scales))
    if None in factors or not x.is_floating_point() or (x.is_cuda and x.shape[1] < 4):
        result = original(x, sizes, scales, exact)  # It gives only an image eager's layout.
        return result if x.dim() == 4 else result.contiguous(memory_format=suggest_memory_format(x))
    spread, repeated = x, list(x.shape[:2])
    for position, factor in enumerate(factors):
        spread = spread.unsqueeze(3 + 2 * position)
        repeated += [x.shape[2 + position], factor or 1]
    result = spread.expand(repeated).clone(memory_format=torch.contiguous_format)
    result = aten._unsafe_view(result, [*x.shape[:2], *sizes])
    return result.contiguous(memory_format=suggest_memory_format(x))


def _whole_factor(old: int, new: int, scale: float | None) -> int | None:
    for factor in range(1, _LARGEST_FACTOR + 1):
        fits = scale is None or statically_known_true(scale == factor)
        if fits and statically_known_true(new == old * factor):
            return factor
    return None
