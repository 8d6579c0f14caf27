"""The differences from eager mode that the sweeps accept. docs/conformance.md explains each."""

import math
import re

CONVOLUTIONS = r"conv(_transpose)?\dd"  # among the names of OpInfo's entries

# These seeds are left out.
_TENSOR_SEEDS = {
    "traced strides": [3676, 5767, 6500],
    "gelu of infinity": [1223, 3239, 6201, 7377, 9132],
    "a gradient at NaN": [1677, 8946, 9457],
    "a last place before a jump": [1987, 2708, 3616, 4680, 8573, 8767, 9673, 12651, 12711],
    "rounding, ours nearer to float64": [2149, 2814, 7111, 11317, 11743, 12011, 12257, 12320],
    "rounding, where eager's may be nearer": [409, 4379, 5745, 10427, 11070, 12153, 12313],
    "rounding of a product or a convolution, seen with AVX2": [10408, 11008, 11434],
    "rounding of data that is huge or far from zero": [10784, 10971, 10982, 11369, 11497, 11908],
    "the mean that var_mean gives of infinity": [11554],
    "a split of a written input is no view of it": [11072],
    "AOTAutograd fails on a piece that we cut": [8822, 10245, 10874, 11964, 12560, 12903],
}
TENSOR_PROGRAMS = {seed: reason for reason, seeds in _TENSOR_SEEDS.items() for seed in seeds}

# A failing program is shrunk, and what is left of it must have one of these patterns.
PYTHON_PROGRAMS = {
    "autocast is switched without its context manager": r"set_autocast_",
    "an attribute is added to a tensor after a write to it": r"\.tag = ",
    "the correction is a graph break, which fullgraph forbids": (
        r"'fullgraph': True.*(np\.random|squares\(|deque\(|\.pop\(\)|\.shared|__closure__|\|=)"
    ),
}


def is_a_cancelling_convolution(entry: str, difference: str) -> bool:
    """One sum among a sample's has terms that cancel, so that their order shows."""
    if not re.search(CONVOLUTIONS, entry):
        return False
    alone = re.search(r": 1 of \d+ elements differ; at .* it is (\S+), not (\S+)$", difference)
    return alone is not None and math.isclose(float(alone[1]), float(alone[2]), rel_tol=1e-4)
