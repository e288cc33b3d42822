"""Functions that no target has, written in ones that all have. The formulas stay accurate near zero."""

import math

import numpy as np

from converters.ir.graph import Value
from converters.ir.ops.bits import sign_bit
from converters.ir.ops.composites import expm1, log1p, polynomial
from converters.ir.ops.elementwise import cos, equal, exp, floor, is_nan, log, rsqrt, select, sin, sqrt, tanh


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return select(x < 0, -magnitude, magnitude)


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def atan(x: Value) -> Value:
    """Reduces the argument to within tan(π/8), where the Taylor series converges quickly."""
    size = abs(x)
    unit = select(size > 1, 1 / size, size)
    is_far = unit > math.tan(math.pi / 8)
    small = select(is_far, (unit - 1) / (unit + 1), unit)
    terms = 20 if x.dtype == np.float64 else 9
    angle = small * polynomial(small * small, [(-1) ** n / (2 * n + 1) for n in range(terms)])
    angle = select(is_far, angle + math.pi / 4, angle)
    return _with_sign_of(x, select(size > 1, math.pi / 2 - angle, angle))


def asin(x: Value) -> Value:
    return atan(x * rsqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def sinh(x: Value) -> Value:
    return select(abs(x) < 1, (expm1(x) - expm1(-x)) * 0.5, cosh(x) * tanh(x))


def cosh(x: Value) -> Value:
    return exp(x - math.log(2)) + exp(-x - math.log(2))


def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    large = log(size) + log(1 + sqrt(1 + (1 / size) * (1 / size)))  # It squares nothing large, so it can't overflow.
    return _with_sign_of(x, select(size > 8, large, moderate))


def acosh(x: Value) -> Value:
    moderate = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return select(x > 8, log(x) + log(1 + sqrt(1 - (1 / x) * (1 / x))), moderate)


def atanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5


def sign(x: Value) -> Value:
    return select(x > 0, 1, x if x.dtype.kind == "u" else select(x < 0, -1, x))


def round_half_away(x: Value) -> Value:
    below = floor(abs(x))
    return select(abs(x) < 0.5, x * 0, _with_sign_of(x, select(abs(x) - below >= 0.5, below + 1, below)))


def cube_root(x: Value) -> Value:
    """Computes exp(log(x) / 3), and restores the lost precision with one Newton step."""
    size = abs(x)
    rough = exp(log(size) / 3)
    return select((size > 0) & (size < math.inf), _with_sign_of(x, (2 * rough + size / (rough * rough)) / 3), x)


def atan2(y: Value, x: Value) -> Value:
    # Zero over zero and infinity over infinity have an angle too.
    ratio = select(equal(y, 0) & ~is_nan(x), 0, select(equal(abs(y), abs(x)), 1, abs(y) / abs(x)))
    angle = select(sign_bit(x), math.pi - atan(ratio), atan(ratio))
    return select(sign_bit(y), -angle, angle)
