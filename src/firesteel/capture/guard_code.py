"""Prints the tests on a model's modules and weights as straight Python, and links that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any, NamedTuple

from torch.nn import Module

from firesteel.capture.weight_checks import Weights


@dataclass
class Reached:
    """An object at the end of a path."""

    name: str
    value: Any
    root: str
    tests: dict[tuple[str, str], None] = field(default_factory=dict)  # text before and after it
    steps: dict[str, "Reached"] = field(default_factory=dict)
    is_weight: bool = False
    is_loose: bool = False  # a weight whose `requires_grad` does not matter
    shares_with: str | None = None  # the first of some places that hold one object

    def step(self, text: str, name: str, value: Any) -> "Reached":
        return self.steps.get(text) or self.steps.setdefault(text, Reached(name, value, self.root))

    @property
    def attributes(self) -> "Reached":
        """To read them from here saves a call of `Module.__getattr__`'s hook for each."""
        return self.step(".__dict__", f"{self.name}.__dict__", vars(self.value))

    def require(self, before: str, after: str = "") -> None:
        self.tests[before, after] = None


def is_plain_module(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, Module) and kind.__getattribute__ is object.__getattribute__


class _Line(NamedTuple):
    code: str
    path: str  # from its function's module
    before: str = ""
    after: str = " exists"


class _Walk:
    """A function for each module. Equal ones are shared, which leaves little to compile."""

    def __init__(self, root: Reached) -> None:
        self.weights: list[Reached] = []
        self.functions: dict[tuple[_Line, ...], str] = {}
        self.first = self._function(root)

    def _function(self, module: Reached) -> str:
        lines = tuple(self._lines(module, module.name, "module", 0))
        return self.functions.setdefault(lines, f"walk{len(self.functions)}")

    def _lines(self, place: Reached, module: str, code: str, depth: int) -> Iterator[_Line]:
        path = place.name.removeprefix(module)
        if depth and place.steps and is_plain_module(place.value):
            yield _Line(f"{self._function(place)}({code}, found, met)", path)
            return
        uses = len(place.tests) + len(place.steps) + place.is_weight
        if depth and (place.shares_with or uses > 1):
            yield _Line(f"v{depth} = {code}", path)
            code = f"v{depth}"
        for before, after in place.tests:
            yield _Line(f"if not ({before}{code}{after}): raise Exception", path, before, after)
        if first := place.shares_with:
            test = f"met.setdefault({first!r}, {code}) is not {code}"
            yield _Line(f"if {test}: raise Exception", path, "", " is still shared")
        if place.is_weight:
            self.weights.append(place)
            yield _Line(f"found.append({code})", path)
        for step, further in place.steps.items():
            yield from self._lines(further, module, code + step, depth + 1)


def checker_of(root: Reached) -> Callable[[Any], bool]:
    """It holds nothing of the model. At a failure it raises the reason, which Dynamo reports."""
    walk, scope, start = _Walk(root), dict[str, Any](), root.name
    functions = {name: lines for lines, name in walk.functions.items()}
    for name, lines in functions.items():
        text = "\n ".join(
            [f"def {name}(module, found, met):", *(line.code for line in lines), "pass"]
        )
        exec(compile(text, "<firesteel guards>", "exec"), scope)
    first, names = scope[walk.first], [place.name for place in walk.weights]
    tensors, are_loose = [e.value for e in walk.weights], [e.is_loose for e in walk.weights]
    weights = Weights(tensors, are_loose, names)

    def check(module: Any) -> bool:
        found: list[Any] = []
        try:
            first(module, found, {})
        except Exception as error:
            frames = (
                (at.f_code.co_name, at.f_globals, n) for at, n in walk_tb(error.__traceback__)
            )
            lines = [functions[name][n - 2] for name, home, n in frames if home is scope]
            path = start + "".join(line.path for line in lines)
            raise ValueError(lines[-1].before + path + lines[-1].after) from None
        return weights.check(*found)

    return check
