"""The modes of a thread that decide what an op does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes


@dataclass(frozen=True)
class Modes:
    grad: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @staticmethod
    def current() -> "Modes":
        kinds = dict.fromkeys(["cpu", torch._C._get_accelerator().type])  # "cpu" if there is none
        autocast = tuple(
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in kinds
            if torch.amp.is_autocast_available(kind)
        )
        return Modes(torch.is_grad_enabled(), autocast)

    def restore(self) -> None:
        torch.set_grad_enabled(self.grad)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(Modes.current().restore)
            # Casts of weights are cached until the outermost `autocast` ends, and this is none.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            self.restore()
            yield


def attention_order() -> list[int]:
    """In which torch tries its attention kernels."""
    if torch.cuda.is_initialized():
        _choose_attention_once()
    return torch._C._get_sdp_priority_order()


@cache
def _choose_attention_once() -> None:
    """On some GPUs torch changes the order when it first chooses, which may be during a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), suppress(RuntimeError):
        nothing = torch.empty(0, 1, 8, 64, dtype=torch.float16, device="cuda")
        torch._fused_sdp_choice(nothing, nothing, nothing)
