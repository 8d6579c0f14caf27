"""Elementary functions on floats and doubles, as inline code for any number of lanes.

Every lane does the same arithmetic, so a result never depends on the width or on its neighbours.
docs/numerics.md gives the errors.
"""

from collections.abc import Callable

from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.math import arcs, error_function, exponential, logarithm, trigonometric
from firesteel.targets.cpu.math.power import power
from firesteel.targets.cpu.math.remainder import fmod

_NAMED_AS_OPS = (
    *(exponential.exp, exponential.exp2, exponential.expm1),
    *(exponential.sinh, exponential.cosh, exponential.tanh),
    *(logarithm.log, logarithm.log2, logarithm.log10, logarithm.log1p),
    *(trigonometric.sin, trigonometric.cos, trigonometric.tan),
    *(arcs.asin, arcs.acos, arcs.atan, arcs.atan2, error_function.erf, error_function.erfc, fmod),
)
FUNCTIONS: dict[str, Callable[..., Value]] = {f.__name__: f for f in _NAMED_AS_OPS} | {"pow": power}
