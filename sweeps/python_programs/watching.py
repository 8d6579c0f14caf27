"""Runs a program, and notes all that each call returns, raises and leaves behind."""

import contextlib
import itertools
import math
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from sweeps.python_programs.program import Program

Fact = tuple[str, Any]  # a place, and what is there


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The settings of the backends contradict each other.
        return "mixed"


_MODULE = "generated_program"
_SETTINGS = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "precision": (_matmul_precision, torch.set_float32_matmul_precision),
    "mkldnn": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    "autocast": (
        lambda: torch.is_autocast_enabled("cpu"),
        lambda enabled: torch.set_autocast_enabled("cpu", enabled),
    ),
    "autocast dtype": (
        lambda: torch.get_autocast_dtype("cpu"),
        lambda dtype: torch.set_autocast_dtype("cpu", dtype),
    ),
}


class Seen(NamedTuple):
    error: Exception | None
    facts: list[Fact]


class Rounded(float):
    """An element of a tensor. Python's own floats must be equal to the last bit."""

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Rounded) and math.isclose(self, other, rel_tol=1e-5, abs_tol=1e-6)


def watch(program: Program, compile: Callable[[Any], Any]) -> list[Seen]:
    """One entry for each call, and a last one for what the iterators have left."""
    module, seen, describe = types.ModuleType(_MODULE), [], _Describer()
    with _fresh_process_state(module):
        exec(program.source, vars(module))
        calls, state = module.build(compile)
        classes = [each for name, each in vars(module).items() if name in ("Base", "Derived")]
        for call in calls:
            x, result, error = torch.tensor([1.0, -2.0, 4.0]), None, None
            try:
                result = call(x)
            except Exception as raised:
                error = raised
            world = {
                "error": error and (type(error).__name__, str(error)),
                "result": result,
                "state": state(),
                "x": x,
                "class attributes": [vars(each).get("shared") for each in classes],
                "generators": [random._inst, np.random.mtrand._rand, torch.default_generator],
                **{name: get() for name, (get, _) in _SETTINGS.items()},
            }
            seen.append(Seen(error, [f for item in world.items() for f in describe(*item, set())]))
        rests = [list(itertools.islice(each, 3)) for each in describe.iterators]
        return [*seen, Seen(None, list(describe("what iterators have left", rests, set())))]


@contextlib.contextmanager
def _fresh_process_state(module: types.ModuleType) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for get, put in _SETTINGS.values():
            stack.callback(put, get())
        sys.modules[_MODULE] = module  # Dynamo and dataclasses look it up by name.
        stack.callback(sys.modules.pop, _MODULE)
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        yield


class _Describer:
    """Numbers the mutable objects as it meets them, so that aliasing is among the facts."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, object]] = {}
        self.iterators: list[Iterator[Any]] = []

    def __call__(self, place: str, value: Any, visited: set[int]) -> Iterator[Fact]:
        # An iterator counts by what it has left, and not by its type.
        yield (
            f"type of {place}",
            "iterator" if isinstance(value, Iterator) else type(value).__name__,
        )
        if isinstance(value, int | float | str | torch.dtype | np.generic | type | None):
            yield place, repr(value)
            return
        if not isinstance(value, tuple | frozenset | types.FunctionType):
            if id(value) not in self._known and isinstance(value, Iterator):
                self.iterators.append(value)
            number, _ = self._known.setdefault(id(value), (len(self._known), value))
            yield f"identity of {place}", number
        if id(value) not in visited:
            yield place, _summary(value)
            for name, part in _parts(value):
                yield from self(place + name, part, visited | {id(value)})


def _summary(value: Any) -> Any:
    match value:
        case torch.Tensor():
            elements = [Rounded(each) for each in value.flatten().tolist()]
            return value.dtype, value.shape, value.requires_grad, elements
        case np.ndarray():
            return value.dtype, value.tolist()
        case random.Random():
            return hash(value.getstate())
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            _, key, *rest = value.get_state()
            return hash(key.tobytes()), rest
        case torch.Generator():
            return hash(value.get_state().numpy().tobytes())
        case set() | frozenset():
            return sorted(map(repr, value))
        case dict():
            return list(value), repr(getattr(value, "default_factory", None)).split(" at ")[0][:14]
        case list() | tuple() | deque():
            return len(value), getattr(value, "maxlen", None)
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f".{name}", cell.cell_contents) for name, cell in cells)
    attributes = dict(getattr(value, "__dict__", {}))
    for name in getattr(type(value), "__slots__", ()):
        attributes[name] = getattr(value, name, "unset")
    names = [n for n in attributes if not n.startswith("_") or n in ("_buffers", "_modules")]
    yield from ((f".{name}", attributes[name]) for name in sorted(names))
