"""The values that a call can reach, as digests and plain values."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np
import torch

from firesteel.compare.digests import Shelf, digest
from firesteel.compare.observations import RANDOM_STATE, Values
from firesteel.compare.reach import reach

_LARGEST_ARRAY = 1 << 22
_SMALL_STATE = 120  # values
_FEW_WEIGHTS, _FEW_ELEMENTS = 3, 4096
_OF_A_WEIGHT = 61  # elements, since all of them change together

Tensors = dict[str, torch.Tensor]


class Depth(Enum):
    """The most values and tensors that a walk takes. Even a millisecond between two calls slows
    the second down, so those that are timed get less."""

    THOROUGH = 30_000, 10_000
    LIGHT = _SMALL_STATE, 6
    BARE = 8, 2  # for a short call of a large model


@dataclass
class Snapshots:
    """Of one compiled module or function."""

    shelf: Shelf
    depth: Depth = Depth.THOROUGH
    _is_large: bool = False
    _weights: dict[str, Any] = field(default_factory=dict)  # weakly, as a thorough walk found them

    def for_a_call(self, is_thorough: bool, is_short: bool) -> "Snapshots":
        timed = Depth.BARE if is_short and self._is_large else Depth.LIGHT
        return replace(self, depth=Depth.THOROUGH if is_thorough else timed)

    def of_state(self, roots: Mapping[str, Any]) -> tuple[Values, Tensors]:
        """With the tensors among them."""
        values, tensors = self.walk(roots)
        if self.depth is Depth.THOROUGH:
            trained = (p for p, t in tensors.items() if t.requires_grad and t.is_leaf)
            self._weights = {path: weakref.ref(tensors[path]) for path in trained}
            self._is_large = len(values) + len(tensors) > _SMALL_STATE
            values |= self.of_gradients()
        elif torch.is_grad_enabled():
            tensors |= self.weights()
        values |= {RANDOM_STATE: _random_state(), "torch's modes": _modes()}
        return values | self.of_tensors(tensors.items()), tensors

    def of_gradients(self) -> Values:
        held = ((f"{path}.grad", weight.grad) for path, weight in self.weights().items())
        return self.of_tensors((path, each) for path, each in held if each is not None)

    def of_tensors(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Values:
        few = None if self.depth is Depth.THOROUGH else _FEW_ELEMENTS
        keep, weight = self.shelf.keep, torch.nn.Parameter
        return {
            path: digest(each, _OF_A_WEIGHT if isinstance(each, weight) else few, keep)
            for path, each in tensors
        }

    def weights(self) -> Tensors:
        """Those that are trained: all of them, or a few from all over the model."""
        is_thorough = self.depth is Depth.THOROUGH
        step = 1 if is_thorough else max(1, len(self._weights) // _FEW_WEIGHTS)
        chosen = islice(self._weights.items(), 0, None, step)
        return {path: weight for path, held in chosen if (weight := held()) is not None}

    def walk(self, roots: Mapping[str, Any]) -> tuple[Values, Tensors]:
        """The tensors are not read yet."""
        most_values, most_tensors = self.depth.value
        values: Values = {}
        tensors: Tensors = {}
        for path, value in islice(reach(roots), most_values):
            if not isinstance(value, torch.Tensor | np.ndarray):
                values[path] = value
            elif len(tensors) < most_tensors and (tensor := _as_tensor(value)) is not None:
                tensors[path] = tensor
        return values, tensors


def _as_tensor(value: Any) -> torch.Tensor | None:
    """A large array is a data set, which may not even be in memory."""
    if isinstance(value, torch.Tensor):
        return None if torch.nn.parameter.is_lazy(value) else value
    if value.size > _LARGEST_ARRAY or value.dtype.kind not in "biuf":
        return None
    return torch.from_numpy(value.astype(np.float32 if value.dtype.kind == "f" else np.int64))


def _random_state() -> str:
    state = f"state {hash(torch.default_generator.get_state().numpy().tobytes()):x}"
    # Compiling may start CUDA, in a program that draws nothing from it.
    if torch.cuda.is_initialized():
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state += f", {generator.initial_seed()}+{generator.get_offset()}" * bool(
            generator.get_offset()
        )
    return state


def _modes() -> str:
    switches = {"gradients": torch.is_grad_enabled()}
    switches |= {f"autocast({kind})": torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
    return ", ".join([str(torch.get_default_dtype()), *filter(switches.get, switches)])
