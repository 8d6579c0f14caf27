"""Programs that each dwell on one theme, in surroundings that vary from seed to seed."""

import random
from dataclasses import replace

import torch

from sweeps.programs import templates
from sweeps.programs.generator import FAMILIES, WEIGHTS, draw_inputs, draw_sizes, written
from sweeps.programs.program import Input, Program
from sweeps.surroundings import GRADIENTS, Surroundings

_THEMES = ("mixed", "mixed", "sizes", "sizes", "statistics", "products", "convolutions", "effects")
_FORWARD_MODES = (
    *("none", "none", "none", "none", "none", "none", "autocast", "autocast", "function mode"),
    *("default device", "no_grad", "inference_mode", "deterministic", "offloading"),
    "no memory budget",
)
_BACKWARD_MODES = ("none", "none", "none", "autocast", "dispatch mode", "function mode")
_DATA = ("constant", "constant", "far from zero", "huge", "tiny")
_FLOATS = (*[torch.float32] * 6, torch.bfloat16)
_LAYOUTS = ("contiguous", "contiguous", "permuted", "offset")


def generate(seed: int) -> Program:
    draw = random.Random(seed)
    theme = draw.choice(_THEMES)
    if theme in ("products", "convolutions"):
        sizes, inputs = _large(draw, theme)
    else:
        inputs = draw_inputs(draw, len(sizes := draw_sizes(draw)))
    if theme == "statistics":
        inputs = tuple(replace(each, data=draw.choice(_DATA)) for each in inputs)
    if draw.random() < 0.3:
        inputs = tuple(replace(x, requires_grad=x.dtype.is_floating_point) for x in inputs)
    calls = [sizes]
    if theme == "sizes" or draw.random() < 0.1:
        fixed = 1 if theme == "products" else 3 if theme == "convolutions" else len(sizes)
        calls += [_changed(draw, sizes[:fixed]) + sizes[fixed:] for _ in range(2)]
    program = Program(seed, inputs, tuple(calls), surroundings=_surroundings(draw))
    own = getattr(templates, theme.upper(), templates.POINTWISE)
    count = draw.randint(2, 6 if len(calls) > 1 else 11)
    families = draw.choices((own, *FAMILIES), (sum(WEIGHTS) / 2, *WEIGHTS), k=count)
    return written(program, draw, [own, *families])


def _changed(draw: random.Random, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """They shrink or grow, and so cross the bounds that a `min` or `max` sets."""
    changes = (lambda n: n, lambda n: max(2, n // 2), lambda n: max(2, n // 5), lambda n: n + 7)
    return tuple(draw.choice(changes)(size) if size > 1 else size for size in sizes)


def _large(draw: random.Random, theme: str) -> tuple[tuple[int, ...], tuple[Input, ...]]:
    """An input, a weight and a bias, of sizes at which the CPU generates its own products."""
    if theme == "products":
        choices = [(97, 130, 200, 256), (96, 129, 192, 260), (160, 192, 257)]
        dims = [(0, 1), (2, 1), (2,)]
    else:
        choices = [(2, 3), (12, 17, 20), (12, 16, 23), (16, 33, 64), (32, 48, 65), (1, 3, 3)]
        dims = [(0, 3, 1, 2), (4, 3, 5, 5), (4,)]
    dtype = draw.choice(_FLOATS)
    inputs = [
        Input(name, places, dtype, draw.choice(_LAYOUTS), False, False, data)
        for name, places, data in zip("xwb", dims, ("halves", "weights", "halves"), strict=True)
    ]
    return tuple(map(draw.choice, choices)), tuple(inputs)


def _surroundings(draw: random.Random) -> Surroundings:
    forward, backward = draw.choice(_FORWARD_MODES), draw.choice(_BACKWARD_MODES)
    backward = forward if forward == "deterministic" else backward
    gradient = draw.choice(list(GRADIENTS))
    if (backward, gradient) == ("dispatch mode", "zeros without memory"):
        backward = "none"  # Eager mode crashes.
    return Surroundings(forward, backward, gradient, draw.random() < 0.2)
