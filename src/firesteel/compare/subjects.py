"""The functions that a program has compiled, and which of them is its main one."""

import inspect
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from firesteel.capture.decorators import function_behind
from firesteel.capture.nodes import is_in_torch
from firesteel.compare.backward import Backward
from firesteel.compare.digests import Shelf
from firesteel.compare.observations import Function
from firesteel.compare.snapshots import Snapshots

_PATIENCE = 10  # times the calls asked for, for which a greater function is awaited


@dataclass(eq=False)
class Subject:
    """One compiled module or function."""

    function: Function
    instance: int
    weights: int  # its elements
    snapshots: Snapshots
    backward: Backward | None = None  # of its last call
    count: int = 0  # of its calls
    in_a_row: int = 0
    last_start: float = 0.0
    seconds: list[float] = field(default_factory=list)

    @property
    def total_seconds(self) -> float:
        return self.count * statistics.median(self.seconds[1:] or self.seconds or [0])


class Subjects:
    def __init__(self) -> None:
        self._known: dict[tuple[Function, int | None], Subject] = {}
        self._last: Subject | None = None
        self._shelf = Shelf()  # for all, since a model may have hundreds of compiled blocks

    def of(self, called: Callable[..., Any], caller: tuple[str, int]) -> Subject:
        """`caller` is the line that compiles it, which stands in for a layer of torch's own."""
        module, inner = module_behind(called), function_behind(called)
        name = getattr(inner, "__qualname__", type(called).__name__).rpartition("<locals>.")[2]
        if module is not None and name.endswith(".forward"):
            name = type(module).__name__
        function = Function(name, *caller)
        if (code := getattr(inner, "__code__", None)) and not is_in_torch(code.co_filename):
            function = Function(name, code.co_filename, code.co_firstlineno)
        key = function, None if module is None else id(module)
        if key not in self._known:
            instance = sum(each.function == function for each in self._known.values())
            weights = [] if module is None else list(module.parameters())
            count = sum(w.numel() for w in weights if not torch.nn.parameter.is_lazy(w))
            self._known[key] = Subject(function, instance, count, Snapshots(self._shelf))
        return self._known[key]

    def count_call(self, subject: Subject) -> None:
        subject.count += 1
        subject.in_a_row = subject.in_a_row + 1 if subject is self._last else 1
        self._last = subject

    def main(self) -> Function | None:
        """The one that has taken the most time."""
        totals: dict[Function, float] = {}
        for each in filter(lambda each: each.count, self._known.values()):
            totals[each.function] = totals.get(each.function, 0) + each.total_seconds
        return max(totals, key=totals.__getitem__, default=None)

    def is_main(self, subject: Subject, calls: int) -> bool:
        """A larger model that has been compiled may have its first call still to come."""
        if subject.in_a_row > _PATIENCE * calls:
            return True
        others = (each for each in self._known.values() if each.function != subject.function)
        is_awaited = any(not each.count and each.weights > subject.weights for each in others)
        if is_awaited and subject.count <= _PATIENCE * calls:
            return False
        return subject.function == self.main()

    def calls_of(self, function: Function | None) -> int:
        return max((e.count for e in self._known.values() if e.function == function), default=0)


def module_behind(called: Any) -> torch.nn.Module | None:
    for each in (called, inspect.unwrap(called, stop=lambda each: hasattr(each, "__self__"))):
        if isinstance(found := getattr(each, "__self__", each), torch.nn.Module):
            return found
    return None


def arguments_of(called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, by the names that its function has for them."""
    code = getattr(function_behind(called), "__code__", None)
    names = list(code.co_varnames[: code.co_argcount]) if code else []
    is_bound = hasattr(called, "__self__") or module_behind(called) is not None
    names = names[1:] if is_bound else names
    named = {names[n] if n < len(names) else f"args[{n}]": each for n, each in enumerate(args)}
    return named | kwargs


def holders_of(called: Any) -> dict[str, Any]:
    """What it brings to each call by itself."""
    module = module_behind(called)
    owner = getattr(called, "__self__", None) if module is None else module
    function = function_behind(called)
    held = {getattr(function, "__name__", "the function"): function}
    return held if owner is None else {"self": owner, **held}
