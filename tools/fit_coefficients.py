"""Fits the polynomials of the CPU's vector math and writes `coefficients.py`.

Run `python tools/fit_coefficients.py`, which takes some seconds, and then the tests.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import mpmath as mp

mp.mp.prec = 256
OUTPUT = Path(__file__).parents[1] / "src/firesteel/targets/cpu/math/coefficients.py"
PRECISION = {"float": 24, "double": 53}
POINTS = 600


@dataclass
class Fit:
    """P approximates `target`. An error of 1 in P is a relative error of `weight` in the result."""

    name: str
    formula: str
    target: Callable
    weight: Callable
    shapes: dict[str, tuple[float, float, int]]  # the interval and the number of terms


def both(low, high, float_terms, double_terms):
    return {"float": (low, high, float_terms), "double": (low, high, double_terms)}


def odd(name, function, high, float_terms, double_terms):
    def ratio(z):
        return function(mp.sqrt(z)) / mp.sqrt(z)

    formula = f"{name.lower()}(x) = x + x^3 P(x^2)"
    shapes = both(0, high**2, float_terms, double_terms)
    return Fit(name, formula, lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), shapes)


def exp_tail(x):
    return (mp.expm1(x) - x) / x**2


def log_tail(z):
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def scaled_erfc(t):
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


FITS = [
    Fit(
        "EXP",
        "exp(x) = 1 + x + x^2 P(x)",
        exp_tail,
        lambda x: x**2 / mp.exp(x),
        both(-0.3467, 0.3467, 5, 10),
    ),
    Fit(
        "EXPM1",
        "expm1(x) = x + x^2 P(x)",
        exp_tail,
        lambda x: x**2 / abs(mp.expm1(x)),
        both(-0.3467, 0.3467, 5, 11),
    ),
    Fit(
        "EXP2",
        "2^x = 1 + x P(x)",
        lambda x: (2**x - 1) / x,
        lambda x: abs(x) / 2**x,
        both(-0.5, 0.5, 6, 11),
    ),
    Fit(
        "LOG",
        "log(1 + x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / abs(mp.log1p(x)),
        {"float": (-0.2929, 0.4143, 9)},
    ),
    Fit(
        "ATANH",
        "2 atanh(x) = 2x + x^3 P(x^2)",
        log_tail,
        lambda z: z / 2,
        {"double": (0, 0.02944, 7)},
    ),
    Fit(
        "PRECISE_ATANH",
        "2 atanh(x) = 2x + 2/3 x^3 + x^5 P(x^2)",
        lambda z: (log_tail(z) - mp.mpf(2) / 3) / z,
        lambda z: z * z / 2,
        {"double": (0, 0.02944, 8)},
    ),
    odd("SIN", mp.sin, 0.83, 3, 6),
    Fit(
        "COS",
        "cos(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        both(0, 0.83**2, 4, 7),
    ),
    odd("ASIN", mp.asin, 0.5, 5, 12),
    odd("ATAN", mp.atan, 1, 9, 20),
    Fit(
        "ERF",
        "log(erfc(x)) = -x + x P(x)",
        lambda x: mp.log(mp.erfc(x)) / x + 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        {"float": (0, 4, 9), "double": (0, 6, 25)},
    ),
    Fit(
        "ERFC",
        "(1 + 2x) exp(x^2) erfc(x) = 1 + P((x - 4) / (x + 4))",
        lambda t: scaled_erfc(t) - 1,
        lambda t: 1 / scaled_erfc(t),
        {"float": (-1, 0.44, 11), "double": (-1, 0.75, 23)},
    ),
]


def remez(points, values, weights, terms):
    """The polynomial with the least greatest weighted error on the points, and that error."""
    chosen = [round((i + 0.5) * POINTS / (terms + 1)) for i in range(terms + 1)]
    for _ in range(40):
        rows = [
            [points[at] ** power for power in range(terms)] + [(-1) ** i / weights[at]]
            for i, at in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[at] for at in chosen])
        errors = [
            (mp.polyval(coefficients[::-1], point) - value) * weight
            for point, value, weight in zip(points, values, weights, strict=True)
        ]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.01 * abs(level):
            return coefficients, max(sizes)
        runs = groupby(range(POINTS), key=lambda at: errors[at] > 0)
        chosen = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if sizes[chosen[0]] < sizes[chosen[-1]] else -1)
    raise ArithmeticError("the exchange did not settle")


def rounded_fit(fit, element):
    """Rounds one coefficient at a time, and lets the higher ones make up for it."""
    low, high, terms = fit.shapes[element]
    angles = [mp.pi * (i + 0.5) / POINTS for i in range(POINTS)]
    points = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    values, weights = [fit.target(x) for x in points], [fit.weight(x) for x in points]
    result = []
    while len(result) < terms:
        coefficients, error = remez(points, values, weights, terms - len(result))
        with mp.workprec(PRECISION[element]):
            rounded = [+coefficient for coefficient in coefficients]
        # Around zero, polynomials without their lowest terms are no ground for an exchange.
        if low < 0 or len(result) == 3:
            result += rounded
            break
        result.append(rounded[0])
        values = [(value - rounded[0]) / x for value, x in zip(values, points, strict=True)]
        weights = [weight * x for weight, x in zip(weights, points, strict=True)]
    print(f"{fit.name} {element}: {float(error * 2 ** PRECISION[element]):.3f} ULP")
    return result


def main():
    lines = [
        '"""Written by tools/fit_coefficients.py. The lowest power comes first."""',
        "# fmt: off",
    ]
    for fit in FITS:
        lines += ["", f"# {fit.formula}", f"{fit.name} = {{"]
        for element in fit.shapes:
            digits = 9 if element == "float" else 17
            numbers = [float(mp.nstr(number, digits)) for number in rounded_fit(fit, element)]
            row = f'"{element}": {tuple(numbers)},'
            lines += textwrap.wrap(row, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
