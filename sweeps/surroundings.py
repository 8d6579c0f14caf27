"""What a program does around a call: the modes of forward and backward, and odd gradients."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class Halving(TorchFunctionMode):
    """It changes library calls, as a user's call and as the op behind it."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return result / 2 if function in _HALVED else result


_HALVED = (torch.mm, torch.conv2d, torch.cat, Tensor.cumsum, torch.ops.aten.cumsum.default)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


@contextmanager
def _deterministic(_device: str) -> Iterator[None]:
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _moved(saved: Tensor) -> Tensor:
    """As a hook that offloads gives a tensor back: elsewhere, and in another order."""
    order = list(reversed(range(saved.dim())))
    return saved.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def _zeros_without_memory(plain: Tensor) -> Tensor:
    if torch._C._len_torch_dispatch_stack():  # the judge's, under which eager mode would read them
        return torch.zeros_like(plain)
    return torch._efficientzerotensor(plain.shape, dtype=plain.dtype, device=plain.device)


MODES: dict[str, Callable[[str], AbstractContextManager[Any]]] = {
    "none": nullcontext,
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "function mode": lambda _: Halving(),
    "dispatch mode": lambda _: Watching(),
    "default device": torch.device,
    "no_grad": lambda _: torch.no_grad(),
    "inference_mode": lambda _: torch.inference_mode(),
    "deterministic": _deterministic,
    "offloading": lambda _: torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _moved),
    "no memory budget": lambda _: torch._functorch.config.patch(activation_memory_budget=0.0),
}

# What eager code downstream may send back in place of a plain gradient.
GRADIENTS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda plain: plain,
    "zeros without memory": _zeros_without_memory,
    "negated view": torch._neg_view,
    "expanded": lambda plain: plain.new_ones(()).expand(plain.shape),
    "transposed": _moved,
    "offset": lambda plain: torch.cat([plain.new_ones(1), plain.flatten()])[1:].view(plain.shape),
}


@dataclass(frozen=True)
class Surroundings:
    forward: str = "none"  # one of `MODES`
    backward: str = "none"
    gradient: str = "plain"  # one of `GRADIENTS`, for every other result
    skips_a_result: bool = False  # the last one gets no gradient

    def gradients(self, ends: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The results from which backward starts, and what it starts with."""
        ends = ends[:-1] if self.skips_a_result and len(ends) > 1 else ends
        upstream = [_halves_like(end) for end in ends]
        upstream[::2] = map(GRADIENTS[self.gradient], upstream[::2])
        return ends, upstream


def _halves_like(end: Tensor) -> Tensor:
    halves = torch.arange(end.numel(), device=end.device) * 5 % 7 - 2.5
    return halves.reshape(end.shape).to(end.dtype)
