"""Float results that are exact, or rounded once, on a target whose own operation is not.

They rely on Veltkamp's split: the product of two numbers with half the bits each is exact.
"""

import math

from converters.ir.graph import Value
from converters.ir.ops.elementwise import equal, floor, in_float32, power, reciprocal, remainder, select, sqrt
from converters.ir.ops.movement import full
from converters.ir.types import F16, F64, is_integer

_BITS_A_ROUND = 10  # Quotient bits per round of long division. With more, a partial remainder may not fit a float.
_LARGEST_SPLIT = 2.0**111  # Above this, splitting a float32 could overflow.


def split(x: Value) -> tuple[Value, Value]:
    spread = x * (2 ** (27 if x.dtype == F64 else 12) + 1)
    high = spread - (spread - x)
    return high, x - high


def _less_product(total: Value, a: Value, b: Value) -> Value:
    """Computes total − a × b accurately where the two nearly cancel."""
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    return total - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low


def _corrected(rough: Value, correction: Value) -> Value:
    """Adds the correction if it is small, which it is not at zero, at infinity or near the ends of the range."""
    return select(abs(correction) < abs(rough) * 2.0**-16, rough + correction, rough)


def exact_quotient(a: Value, b: Value) -> Value:
    rough = a / b
    return _corrected(rough, _less_product(a, rough, b) / b)


def exact_root(x: Value) -> Value:
    rough = sqrt(x)
    return _corrected(rough, _less_product(x, rough, rough) / (2 * rough))


def exact_power(x: Value, y: Value) -> Value:
    """Computes a power that is exact where the result is a whole number.

    Small whole exponents go by squaring. Other results snap to a whole number that is within a few ULPs.
    """
    rough = power(x, y)
    nearest = floor(rough + 0.5)
    snapped = select(abs(rough - nearest) <= abs(rough) * 2.0 ** (-48 if x.dtype == F64 else -19), nearest, rough)
    result, square, left = x * 0 + 1, x, y
    for _ in range(6):
        half = floor(left * 0.5)
        result, square, left = select(left > half * 2, result * square, result), square * square, half
    return select(equal(floor(y), y) & (y >= 0) & (y < 64) & (abs(x) < math.inf), result, snapped)


@remainder.decomposition
def _remainder_by_division(a: Value, b: Value) -> Value:
    if is_integer(a.dtype):
        return a - a / b * b
    quotient_bits = 40 if a.dtype == F16 else 240

    def formula(a: Value, b: Value) -> Value:
        dividend, divisor = abs(a), abs(b)
        # Numbers near either end of the range are moved inward by a power of two, which changes no bit.
        is_large, is_tiny = dividend > _LARGEST_SPLIT, (divisor < 2.0**-100) & (dividend < 2.0**60)
        inward, back = (
            select(is_large, 2.0**-n, select(is_tiny, full((), 2.0 ** (2 * n), a.dtype), 1)) for n in (17, -17)
        )
        rest = _long_division(dividend * inward, divisor * inward, quotient_bits) * back
        is_defined = (dividend < math.inf) & (divisor > 0)
        return select(dividend < divisor, a, select(is_defined, select(a < 0, -rest, rest), math.nan))

    return in_float32(formula, a, b)


def _long_division(dividend: Value, divisor: Value, quotient_bits: int) -> Value:
    """Returns the remainder of positive numbers. Each round subtracts a multiple of divisor × 1024ⁿ, exactly."""
    rest = dividend
    multiples = [(divisor, *split(divisor))]
    while len(multiples) * _BITS_A_ROUND < quotient_bits:
        whole, high, low = (part * 2.0**_BITS_A_ROUND for part in multiples[-1])
        multiples.append((whole, high, low))
    for whole, high, low in reversed(multiples):
        # Adding a quarter keeps an inexact reciprocal from leaving a whole divisor behind.
        times = floor(rest * reciprocal(whole) + 0.25)
        rest = select(whole <= 2 * _LARGEST_SPLIT, rest - times * high - times * low, rest)
    return select(rest < 0, rest + divisor, rest)
