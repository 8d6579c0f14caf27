"""Measures the vector math against a more precise reference.

`python -m tests.targets.cpu.accuracy` prints the table of docs/numerics.md.
"""

import functools
import itertools
import math

import mpmath
import numpy as np

from firesteel.targets.cpu.math import FUNCTIONS
from tests.targets.cpu.elementwise import HOST, PLAIN, apply

BINARY = ("atan2", "pow", "fmod")
NUMPY_NAMES = {name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2")}
NUMPY_NAMES["pow"] = "power"
HAS_WIDER_DOUBLE = np.finfo(np.longdouble).nmant > 52


def special_values(dtype):
    info = np.finfo(dtype)
    small = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1 - info.epsneg, 1, 1 + info.eps]
    whole = [2, 3, 2.5, 10, 1 / info.eps - 0.5, 1 / info.eps + 1, 2 / info.eps]
    sizes = np.array([*small, *whole, 1e30, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def spread(random, dtype, count):
    """Numbers of every size, and many where the functions change their ways."""
    overflow = math.log(np.finfo(dtype).max)
    bits = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    signs = random.choice([-1, 1], count)
    groups = [
        *(random.uniform(-limit, limit, count) for limit in (1, 2, 6, 30, 1.6 * overflow)),
        signs * 2 ** random.uniform(-30, 30, count),
        signs * (1 + random.uniform(-1, 1, count) * 2 ** random.uniform(-25, 0, count)),
        signs * (overflow + random.uniform(-1, 1, count)),
        np.floor(2 ** random.uniform(0, 24, count)) * (np.pi / 2),
    ]
    return np.concatenate([bits[np.isfinite(bits)], *(group.astype(dtype) for group in groups)])


def arguments(name, dtype, count):
    random, special = np.random.default_rng(0), special_values(dtype)
    x = spread(random, dtype, count)
    if name not in BINARY:
        return [np.concatenate([special, x])]
    y = random.permutation(x)
    if name == "pow":  # add exponents that bring each base to anywhere in the range
        with np.errstate(all="ignore"):
            reach = random.uniform(-1.2, 1.05, len(x)) * math.log(np.finfo(dtype).max)
            fitting = (reach / np.log(np.abs(x))).astype(dtype)
        x, y = np.concatenate([x, np.abs(x), x]), np.concatenate([y, fitting, np.round(fitting)])
    pairs = np.array(list(itertools.product(special, special)))
    return [np.concatenate([pairs[:, 0], x]), np.concatenate([pairs[:, 1], y])]


@functools.cache
def cases(name, dtype, count):
    """Arguments, the expected results, and what rounding those to float64 took from them."""
    has_numpy = name not in ("erf", "erfc")
    needs_mpmath = dtype is np.float64 and name != "fmod" and not (has_numpy and HAS_WIDER_DOUBLE)
    inputs = arguments(name, dtype, count // 20 if needs_mpmath else count)
    wide = np.longdouble if dtype is np.float64 else np.float64
    with np.errstate(all="ignore"):
        if has_numpy:
            precise = getattr(np, NUMPY_NAMES.get(name, name))(*(x.astype(wide) for x in inputs))
        else:
            precise = np.array([getattr(math, name)(x) for x in inputs[0].tolist()])
        expected = precise.astype(np.float64)
        residue = (precise - expected).astype(np.float64)
    if needs_mpmath:
        spelt = {"pow": mpmath.power, "exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2)}
        function = spelt.get(name) or getattr(mpmath, name)
        ordinary = np.isfinite(expected) & (expected != 0) & (np.abs(expected) != 2)
        with mpmath.workprec(100):
            for at in np.flatnonzero(
                ordinary & np.all(np.isfinite(inputs) & np.not_equal(inputs, 0), axis=0)
            ):
                residue[at] = mpmath.re(function(*(x[at] for x in inputs))) - expected[at]
    return inputs, expected, residue


def errors_in_ulps(ours, expected, residue):
    """A wrong NaN, infinity or sign of zero is an infinite error."""
    info = np.finfo(ours.dtype)
    with np.errstate(all="ignore"):
        rounded = expected.astype(ours.dtype)
        ulp = np.spacing(np.minimum(np.abs(rounded), np.nextafter(info.max, 0, dtype=ours.dtype)))
        errors = np.abs((ours - expected) - residue) / ulp
    errors[~np.isfinite(rounded) | ~np.isfinite(ours)] = np.inf
    errors[np.isinf(ours) & (ours == rounded)] = 0
    errors[np.signbit(ours) != np.signbit(rounded)] = np.inf
    errors[np.isnan(ours) & np.isnan(rounded)] = 0
    return errors


def worst_error(name, dtype, chip, count):
    inputs, expected, residue = cases(name, dtype, count)
    errors = errors_in_ulps(apply(FUNCTIONS[name], inputs, dtype, chip=chip), expected, residue)
    return errors.max(), [x[errors.argmax()] for x in inputs]


if __name__ == "__main__":
    for name in FUNCTIONS:
        columns = itertools.product((HOST, PLAIN), (np.float32, np.float64))
        worst = [worst_error(name, dtype, chip, 200_000)[0] for chip, dtype in columns]
        print(f"| `{name}` |", " | ".join(f"{math.ceil(10 * w) / 10}" for w in worst), "|")
        cases.cache_clear()
