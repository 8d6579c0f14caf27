"""Telling a wrong result from one that is only rounded differently."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

# Compiled code may be this many times further from the float64 result than eager is.
_SLACK = 4
# A comparison or an argmax of floats may come out otherwise for one element in this many.
_RARE = 10_000
# Vector math is off by a few units, and a float64 result may have come from float32 values.
_FINEST = 32 * torch.finfo(torch.float32).eps


def disagreement(
    actual: Any,
    eager: Any,
    exact: Callable[[], Any],
    jittered: Callable[[], Sequence[Any]],
    may_jump: bool,
    epsilon: float,
) -> str | None:
    """How `actual` is wrong, or None.

    `exact` gives the float64 result, and `jittered` eager's results for slightly different
    inputs. Both are slow, and are asked for only when they are needed. `may_jump` says that a
    rounding can change the value by a large step, as it can the gradient of a ReLU. `epsilon`
    is that of the coarsest type that the value may have passed through.
    """
    if not isinstance(eager, torch.Tensor):
        plain = isinstance(eager, int | float) and not math.isnan(eager)
        return f"is {actual}, and {eager} in eager mode" if plain and actual != eager else None
    if not isinstance(actual, torch.Tensor):
        return f"is {actual}, and a tensor in eager mode"
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
        return f"is {_kind(actual)}, and {_kind(eager)} in eager mode"
    if eager.is_meta or eager.numel() == 0:
        return None
    got, want = _numbers(actual), _numbers(eager)
    if _same(got, want).all():
        return None
    truth = exact()
    truth = _numbers(truth) if _has_shape(truth, eager) else want
    if not want.is_floating_point():
        wrong = int(((got != want) & (got != truth)).sum())
        allowed = _SLACK * int((want != truth).sum()) + want.numel() // _RARE
        return _describe(got, want, got != want) if wrong > allowed else None

    # Where eager overflowed, or read uninitialised memory, it has no opinion.
    settled = want.isfinite() == truth.isfinite()
    special = settled & ~(want.isfinite() & got.isfinite())
    if (lost := special & ~_same(got, want) & ~_same(got, truth)).any():
        return _describe(got, want, lost)
    finite = settled & ~special
    if not finite.any():
        return None

    def others() -> list[torch.Tensor]:
        return [_numbers(run)[finite] for run in jittered() if _has_shape(run, eager)]

    epsilon = max(epsilon, torch.finfo(eager.dtype).eps, _FINEST)
    if _within_rounding(got[finite], want[finite], truth[finite], others, epsilon, may_jump):
        return None
    return _describe(got, want, finite)


def _within_rounding(
    got: torch.Tensor,
    want: torch.Tensor,
    truth: torch.Tensor,
    jittered: Callable[[], list[torch.Tensor]],
    epsilon: float,
    may_jump: bool,
) -> bool:
    gap = (want - truth).norm()
    if gap > 0.25 * truth.norm() and (got - truth).norm() > 0.25 * gap:
        truth = want  # The float64 run went its own way, most likely with other random numbers.

    def is_explained_by(honest: list[torch.Tensor]) -> bool:
        for order in (2, math.inf):
            noise = max((run - truth).nan_to_num(0, 0, 0).norm(order) for run in honest)
            if (got - truth).norm(order) > _SLACK * noise + epsilon * truth.norm(order):
                return False
        return True

    if is_explained_by([want]):
        return True
    # Eager may just have been lucky with its roundings, as happens when a sum cancels.
    is_small = (got - truth).abs().max() <= 8 * math.sqrt(epsilon) * truth.abs().max().clamp(min=1)
    return bool(is_small or may_jump) and is_explained_by([want, *jittered()])


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return (tensor.double() if tensor.is_floating_point() else tensor.long()).flatten()


def _has_shape(value: Any, like: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == like.shape


def _same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | (left.isnan() & right.isnan())


def _kind(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _describe(got: torch.Tensor, want: torch.Tensor, suspect: torch.Tensor) -> str:
    distance = (got.double() - want.double()).abs().nan_to_num(math.inf)
    index = int(distance.masked_fill(~suspect, -1).argmax())
    return (
        f"has {got[index].item():.7g} at element {index}, where eager has {want[index].item():.7g}"
    )
