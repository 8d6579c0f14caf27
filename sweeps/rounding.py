"""Eager mode with other rounding errors, which shows how far a right answer may be from its own."""

import re
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These only move or choose elements, so they have no rounding error.
_EXACT = re.compile(
    r"copy|clone|cat$|stack|where|fill|^a?(max|min)|clamp|^neg|^abs|^relu|threshold|sign|sgn|pad"
    r"|flip|roll|^repeat|^tri[lu]|^index(_select)?$|gather|(slice|select)_(scatter|backward)|sort"
    r"|^embedding$|zeros|ones|full|empty|scalar_tensor|view|^set|nan_to_num|floor$|ceil|trunc|round"
)

_ARITHMETIC = re.compile(r"add|sub|mul|div|remainder|sum|prod|pow|mm$|put|conv")
# The error of these follows the size of their terms, and not that of what is left of them.
_PRODUCTS = re.compile(r"mm$|conv")


class OtherRounding(TorchDispatchMode):
    """Moves each computed float by a unit or two in its last place."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not op.is_view and not _EXACT.search(name):
            for result in tree_leaves(results):
                if torch.is_tensor(result) and (result.is_floating_point() or result.is_complex()):
                    self._disturb(result, name)
        return results

    def _disturb(self, tensor: torch.Tensor, name: str) -> None:
        if tensor._is_zerotensor():
            return
        unit = torch.finfo(tensor.dtype).eps
        noise = torch.randint(-2, 3, tensor.shape, generator=self.generator).to(tensor.device)
        # Small sums and products of quarters are exact, in whatever order they are computed.
        quarters = tensor.real * 4
        is_exact = (quarters == quarters.round()) & (quarters.abs() < 1 / (4 * unit))
        error = unit * noise.double().masked_fill(is_exact & bool(_ARITHMETIC.search(name)), 0)
        if _PRODUCTS.search(name):
            tensor.add_(error * tensor.abs().nan_to_num(0, 0, 0).double().mean())
        tensor.mul_(1 + error)
