"""A tensor as a few hundred numbers, so that memory and disk stay small with any model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from firesteel.compare.observations import Digest

_BUCKETS = 251  # a prime, which no tensor's rows fall in step with
_ROWS_AT_ONCE = {"cpu": 1 << 10, "other": 1 << 14}
_SHELF_ELEMENTS = 1 << 16
_HUGE = 1e30  # A mask's lowest number counts as an infinity, or it would hide all the others.


class Shelf:
    """Holds samples side by side. An allocation for each would give the program's own tensors new
    addresses at every call, and a GPU's replay would have to be told of them."""

    def __init__(self) -> None:
        self._free: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}

    def keep(self, sample: torch.Tensor) -> torch.Tensor:
        key, count = (sample.device, sample.dtype), len(sample)
        free = self._free.pop(key, None)  # so that no other thread gets the same place
        if free is None or len(free) < count:
            with torch.inference_mode(False):  # or no later call outside that mode could write
                free = sample.new_empty(max(count, _SHELF_ELEMENTS))
        self._free[key] = free[count:]
        return free[:count].copy_(sample)


def digest(
    tensor: torch.Tensor,
    sample: int | None = None,
    keep: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
) -> Digest | str:
    """Of all its elements, or of so many. It is complete after `finish`: until then a sample is
    only copied, and nothing waits for a GPU. A tensor that cannot be read gives its kind."""
    kind = f"{str(tensor.dtype)[len('torch.') :]} {'' if tensor.is_nested else [*tensor.shape]}"
    try:
        with torch._C.DisableTorchFunction():
            plain = _plain(tensor)
            values = _sketch(plain) if sample is None else keep(_sample(plain, sample))
    except (RuntimeError, TypeError, ValueError):  # It is freed, packed, or has no data.
        return kind
    count, is_weight = plain.numel(), isinstance(tensor, torch.nn.Parameter)
    covered = count if sample is None else len(values)
    epsilon = torch.finfo(plain.dtype).eps if plain.is_floating_point() else 0.0
    return Digest(kind, count, covered, epsilon, is_weight, plain.dim() > 1, values)


def finish(value: Any) -> None:
    if isinstance(value, Digest) and torch.is_tensor(value.values):
        held = value.values.cpu()
        with torch._C.DisableTorchFunction():
            value.values = (_sketch(held) if held.dim() == 1 else held).numpy()


def _plain(tensor: Any) -> torch.Tensor:
    tensor = tensor.detach()
    tensor = getattr(tensor, "_local_tensor", tensor)  # this rank's shard
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.is_quantized:
        raise TypeError("not a plain tensor")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("its storage is freed")
    return tensor


def _sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    step = max(1, -(-tensor.numel() // most)) | 1  # odd, or it might stay in one column
    count = -(-tensor.numel() // step)
    if tensor.is_contiguous():
        return tensor.as_strided([count], [step])
    return tensor.take(torch.arange(0, count * step, step, device=tensor.device))


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A count sketch: each element is added to one bucket, with a sign that depends on its row."""
    rows = _ROWS_AT_ONCE.get(tensor.device.type, _ROWS_AT_ONCE["other"])
    if tensor.numel() <= _BUCKETS:
        return _as_numbers(tensor.reshape(-1))
    total = torch.zeros(2, _BUCKETS, dtype=torch.float32, device=tensor.device)
    for number, part in enumerate(_parts(tensor, rows * _BUCKETS)):
        padded = functional.pad(_as_numbers(part), (0, -len(part) % _BUCKETS)).view(2, -1, _BUCKETS)
        signs = _signs(rows, tensor.device)[: padded.shape[1]]
        total += padded.mul_(signs).sum(1).roll(number, 1)
    return total


def _parts(tensor: torch.Tensor, most: int) -> Any:
    """Flat pieces that depend on the sizes alone, and are copied one at a time if at all."""
    if tensor.numel() <= most:
        yield tensor.reshape(-1)
    elif len(tensor) == 1:
        yield from _parts(tensor[0], most)
    else:
        for part in tensor.split(max(1, most // tensor[0].numel())):
            yield from _parts(part, most)


def _as_numbers(flat: torch.Tensor) -> torch.Tensor:
    if not flat.is_floating_point():  # These sums are exact.
        flat = (flat.long() % 1021).float()
        return torch.stack([flat, torch.zeros_like(flat)])
    bounded = flat.float().clamp(-_HUGE, _HUGE).nan_to_num_(2 * _HUGE)
    codes = bounded.div(_HUGE, rounding_mode="trunc")
    return torch.stack([bounded.masked_fill_(codes != 0, 0), codes])


@functools.cache
def _signs(rows: int, device: torch.device) -> torch.Tensor:
    bits = torch.randint(2, (rows, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, torch.float32)
