"""The error function and its complement."""

from firesteel.targets.cpu.builder import Value
from firesteel.targets.cpu.math import floats
from firesteel.targets.cpu.math.coefficients import ERF, ERFC
from firesteel.targets.cpu.math.exponential import exp_of_sum, moderate_expm1

_ERF_IS_ONE = {"float": 4, "double": 6}
_ERFC_IS_ZERO = {"float": 10.2, "double": 27.5}


def erf(x: Value) -> Value:
    # erf = 1 - e^(log erfc): one formula that is precise near 0 and, as GELU needs, near 1.
    size = floats.at_most(floats.magnitude(x), _ERF_IS_ONE[x.element])
    log_erfc = floats.mul_add(size, floats.horner(size, ERF[x.element]), -size)
    return floats.copy_sign(moderate_expm1(log_erfc), x)


def erfc(x: Value) -> Value:
    size = floats.at_most(floats.magnitude(x), _ERFC_IS_ZERO[x.element])
    divisor, divisor_error = floats.exact_sum(floats.like(x, 1), size * 2)
    exponent, exponent_error = floats.exact_product(size, -size)
    # Both rounding errors are made good in the exponent, where a small sum is a relative change.
    bell = exp_of_sum(exponent, exponent_error - divisor_error / divisor)
    correction = floats.horner(floats.mul_add(size / (size + 4), 2, -1), ERFC[x.element])
    tail = floats.mul_add(bell, correction, bell) / divisor
    return floats.select(x < 0, 2 - tail, floats.select(x.eq(0), 1, tail))
