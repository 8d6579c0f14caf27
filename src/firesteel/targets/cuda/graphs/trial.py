"""Runs a template beside the call that it was made from, at addresses that no capture has seen."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from firesteel.compat.private import schema_of
from firesteel.ir.dtypes import DType
from firesteel.targets.commands import Command, Operand, Replay, Signature, Template, layout_of
from firesteel.targets.cuda.graphs.calls import call, viewed

_MOST_BYTES = 128 << 20  # Larger calls have kernels of the same families.
_COMPARED = 1 << 16  # elements of each tensor
_TOLERANCE = 0.02  # Atomic sums of 16 bits do not repeat exactly.
_UNWRITTEN = 0xFF


def passes_trial(
    signature: Signature,
    template: Template,
    replay_of: Callable[[Sequence[Command]], Replay],
    device: torch.device,
) -> bool:
    operands, traced = signature.operands, list(signature.results.values())
    if sum(each.span for each in (*operands, *traced)) + sum(template.scratch) > _MOST_BYTES:
        return True
    # Indices are all zero, so that they are in range. Then it must not matter who writes last.
    is_even = any(each.sizes and each.dtype in (DType.int32, DType.int64) for each in operands)
    noise = None if is_even else torch.Generator(device)
    ours = [_filled(each, number, noise, device) for number, each in enumerate(operands)]
    is_mutable = schema_of(signature.function).is_mutable
    theirs = list(map(_copy, ours, operands)) if is_mutable else ours
    results = [_unwritten(each.span, device) for each in traced]
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    memory = [*ours, *results, *(_unwritten(n, device) for n in template.scratch), state.to(device)]
    replay_of(template.commands)([each.data_ptr() for each in memory])
    try:
        expected = call(signature, list(map(viewed, theirs, operands)), device)
        drawn = generator.get_offset() - int(state.view(torch.int64)[1])
    finally:
        if template.draws is not None:
            generator.set_state(state)
    pairs = list(zip(results, map(_bytes_of, expected, traced), traced, strict=True))
    pairs += zip(ours, theirs, operands, strict=True) if is_mutable else ()
    return template.draws in (None, drawn) and all(_agree(*pair) for pair in pairs)


def _unwritten(size: int, device: torch.device, residue: int = 0) -> Tensor:
    return torch.full([residue + size], _UNWRITTEN, dtype=torch.uint8, device=device)[residue:]


def _filled(
    operand: Operand, number: int, noise: torch.Generator | None, device: torch.device
) -> Tensor:
    memory = _unwritten(operand.span, device, operand.residue)
    if not operand.dtype.is_float:
        return memory.fill_(operand.dtype.size == 1)
    values = memory.view(layout_of(operand)[2])
    if noise is None or operand.dtype.size == 1:
        values.fill_(1 / (number + 2))
    else:
        values.uniform_(1 / 64, 1 / 8, generator=noise)
    return memory


def _copy(memory: Tensor, operand: Operand) -> Tensor:
    return _unwritten(operand.span, memory.device, operand.residue).copy_(memory)


def _bytes_of(tensor: Tensor, operand: Operand) -> Tensor:
    return tensor.as_strided([operand.span // operand.dtype.size], [1]).view(torch.uint8)


def _agree(ours: Tensor, theirs: Tensor, operand: Operand) -> bool:
    """A library may leave parts of a result unwritten, such as padding or an unused seed."""
    width, count = operand.dtype.size, operand.span // operand.dtype.size
    step = (count // _COMPARED) | 1
    ours, theirs = (each.view(count, width)[::step].contiguous().cpu() for each in (ours, theirs))
    is_written = (ours != _UNWRITTEN).any(1)
    differs = is_written & (ours != theirs).any(1)
    if not differs.any():
        return count <= 2 or bool(is_written.any()) or torch.equal(ours, theirs)
    got, wanted = (each.view(layout_of(operand)[2]).flatten().double() for each in (ours, theirs))
    scale = wanted[is_written].nan_to_num(0, 0, 0).norm()
    return operand.dtype.is_float and bool((got - wanted)[differs].norm() <= _TOLERANCE * scale)
