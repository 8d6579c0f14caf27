"""Draws a program from a seed, running each statement in eager mode as it goes."""

import math
import random
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from sweeps.programs import templates
from sweeps.programs.program import NAMESPACE, Input, Program

_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 65, 130)
_LONG_SIZES = (1031, 2048, 4100, 140_001)  # at which reductions are split
_FLOATS = (*[torch.float32] * 5, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_LAYOUTS = ("contiguous", "contiguous", "contiguous", "permuted", "permuted", "gapped", "offset")
_SLICES = ("1:", ":-1", "::2", "1::2", "1::3", "2:5", "-3:", ":1", "1:-1", ":8", "8:", "::5", ":")
FAMILIES = (
    *(templates.VIEWS, templates.POINTWISE, templates.CASTS),
    *(templates.REDUCTIONS, templates.MOVES, templates.UPDATES),
)
WEIGHTS = (5, 5, 2, 3, 4, 4)
_LARGE_DATA = ("far from zero", "huge")
_FROM_A_SIZE = (
    *("max(1, {n} // {m})", "max(1, {n} - {m})", "max(0, {n} - {m})", "min({n}, {m})"),
    *("min({m}, {n} // 2)", "({n} + {m} - 1) // {m}", "{n} % {m}", "-({n} // -{m})"),
    *("max(2, min({n} - 3, {m}))", "abs({n} - {m})", "{n} * {n} // ({n} + {m})", "int({n} * 0.3)"),
)
_MOST_ELEMENTS = 300_000
_LARGEST_VALUE = 2000  # far from where float16 overflows, which it need not do inside a kernel


def generate(seed: int, symbolic: bool = False) -> Program:
    """A symbolic program is called twice, with different sizes."""
    draw = random.Random(seed)
    sizes = draw_sizes(draw)
    grown = tuple(size + draw.choice((0, 2, 6, 12)) * (size > 1) for size in sizes)
    program = Program(seed, draw_inputs(draw, len(sizes)), (sizes, grown) if symbolic else (sizes,))
    weights = [weight * draw.choice((0.2, 1, 2)) for weight in WEIGHTS]
    count = draw.randint(3, 8 if symbolic else 16)
    return written(program, draw, (draw.choices(FAMILIES, weights)[0] for _ in range(count)))


def written(program: Program, draw: random.Random, families: Iterable[tuple[str, ...]]) -> Program:
    """With a statement from each family, where eager mode takes one."""
    writer = _Writer(draw, program)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for family in families:
            writer.add(family)
    return replace(program, statements=tuple(writer.statements), results=writer.results())


def draw_sizes(draw: random.Random) -> tuple[int, ...]:
    while True:
        sizes = [draw.choice(_SIZES) for _ in range(draw.choice((1, 2, 2, 2, 3, 3, 4)))]
        limit, oddity, place = 10_000, draw.random(), draw.randrange(len(sizes))
        if oddity < 0.04:
            sizes[place] = 0
        elif oddity < 0.14:
            sizes[place], limit = draw.choice(_LONG_SIZES), _MOST_ELEMENTS
        elif oddity < 0.35:
            sizes[place] = sizes[0]
        if math.prod(sizes) <= limit:
            return tuple(sizes)


def draw_inputs(draw: random.Random, rank: int) -> tuple[Input, ...]:
    trains, is_special = draw.random() < 0.3, draw.random() < 0.15
    usual = draw.choice(_FLOATS)
    inputs = []
    for number in range(draw.randint(1, 3)):
        dims = tuple(range(0 if not number or draw.random() < 0.6 else draw.randint(0, rank), rank))
        dtype = usual if draw.random() < 0.7 else draw.choice((*_FLOATS, *_INTEGERS, torch.bool))
        needs_grad = trains and dtype.is_floating_point
        inputs.append(
            Input(f"x{number}", dims, dtype, draw.choice(_LAYOUTS), is_special, needs_grad)
        )
    return tuple(inputs)


class _Writer:
    def __init__(self, draw: random.Random, program: Program) -> None:
        self.draw, self.names = draw, [each.name for each in program.inputs]
        calls = program.calls("cpu")
        self.scopes = [{**NAMESPACE, **dict(zip(self.names, c, strict=True))} for c in calls]
        self.statements: list[str] = []
        self.unread: list[str] = []
        self.is_tame = (
            _is_finite if any(x.data in _LARGE_DATA for x in program.inputs) else _is_tame
        )

    def add(self, family: tuple[str, ...]) -> None:
        name, updates = f"v{len(self.statements)}", family is templates.UPDATES
        for _ in range(12):
            blanks = _Blanks(self.draw, {n: self.scopes[0][n] for n in self.names}, updates)
            if (updates or family is templates.EFFECTS) and _repeats_elements(blanks.x):
                continue  # eager mode does not say what such a write does
            try:
                text = self.draw.choice(family).format_map(blanks)
                statement = text if updates else f"{name} = {text}"
                for scope in self.scopes:
                    exec(statement, scope)
            except (
                RuntimeError,
                LookupError,
                ValueError,
                TypeError,
                AssertionError,
                ArithmeticError,
            ):
                continue
            if updates or all(self.is_tame(scope[name]) for scope in self.scopes):
                self.statements.append(statement)
                if not updates:
                    self.unread = [*(n for n in self.unread if n not in blanks.values()), name]
                    self.names.append(name)
                return

    def results(self) -> tuple[str, ...]:
        others = [name for name in self.names if self.draw.random() < 0.1]
        return tuple(dict.fromkeys([*self.unread, *others, self.names[-1]]))


def _is_tame(tensor: torch.Tensor) -> bool:
    if tensor.numel() > 2 * _MOST_ELEMENTS or tensor.dim() > 5:
        return False
    limit = _LARGEST_VALUE if tensor.element_size() == 2 else _LARGEST_VALUE**2
    return not (tensor.detach().double().nan_to_num(0, 0, 0).abs() > limit).any()


def _is_finite(tensor: torch.Tensor) -> bool:
    is_small = tensor.numel() <= 2 * _MOST_ELEMENTS and tensor.dim() <= 5
    return is_small and bool(tensor.isfinite().all())


def _repeats_elements(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


class _Blanks(dict[str, object]):
    """Fills in a template, drawing each blank when it first comes up."""

    def __init__(
        self, draw: random.Random, tensors: dict[str, torch.Tensor], updates: bool
    ) -> None:
        self.draw, self.tensors, self.updates = draw, tensors, updates
        self["x"] = name = self._recent(list(tensors))
        self.x = tensors[name]

    def _recent(self, names: list[str]) -> str:
        return self.draw.choices(names, [1.4**age for age in range(len(names))])[0]

    def __missing__(self, blank: str) -> object:
        draw, rank = self.draw, self.x.dim()
        makers: dict[str, Callable[[], object]] = {
            "y": self._partner,
            "z": self._partner,
            "f": lambda: self["x"] if self.x.is_floating_point() else f"{self['x']}.float()",
            "d": lambda: draw.randrange(rank),
            "e": lambda: draw.randrange(rank),
            "dims": lambda: draw.sample(range(rank), draw.randint(1, rank)),
            "order": lambda: draw.sample(range(rank), rank),
            "repeats": lambda: [draw.choice((1, 1, 2, 3)) for _ in range(rank)],
            "at": lambda: ":, " * self["d"],
            "slice": lambda: draw.choice(_SLICES),
            "k": lambda: draw.choice((1, 2, 2, 3, 4)),
            # Torch takes many minutes to trace thousands of pieces of a symbolic size.
            "piece": lambda: max(self["k"], self.x.shape[self["d"]] // 100),
            "j": lambda: draw.randint(1, 3),
            "m": lambda: draw.choice((3, 4, 8, 10, 20, 100)),
            "n": lambda: (
                draw.choice(_FROM_A_SIZE)
                .join("()")
                .format(n="{x}.shape[{d}]".format_map(self), m=self["m"])
            ),
            "eps": lambda: draw.choice((1e-5, 1e-12, 1e-30)),
            "signed": lambda: draw.randint(-2, 2),
            "c": lambda: draw.choice((2, 1, -1, 3, 0.5, -1.5)),
            "flag": lambda: draw.random() < 0.5,
            "padding": lambda: repr(draw.choice(("reflect", "replicate", "circular"))),
            "float_type": lambda: draw.choice(_FLOATS[3:]),
            "integer_type": lambda: draw.choice(_INTEGERS),
            "i": lambda: self._positions(f"{self._partner()}.flatten()[:{draw.choice(_SIZES)}]"),
            "like": lambda: self._positions(f"{self._partner()}.expand_as({self['x']})"),
            "u": lambda: "torch.arange({x}.shape[{d}] - 1, -1, -{j}, device={x}.device)".format_map(
                self
            ),
        }
        self[blank] = makers[blank]()
        return self[blank]

    def _positions(self, values: str) -> str:
        return f"(({values}.nan_to_num(0, 1, 2).long() * 3) % {self['x']}.shape[{self['d']}])"

    def _partner(self) -> str:
        """Mostly a tensor that broadcasts with x."""

        def fits(other: torch.Tensor) -> bool:
            pairs = zip(reversed(other.shape), reversed(self.x.shape), strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs) or self.draw.random() < 0.1

        fitting = [name for name, tensor in self.tensors.items() if fits(tensor)]
        name = self._recent([name for name in fitting if name != self["x"]] or fitting)
        is_shared = self.tensors[name].untyped_storage()._cdata == self.x.untyped_storage()._cdata
        return f"{name}.clone()" if self.updates and is_shared else name
