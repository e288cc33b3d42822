"""Computes gemmlowp's fixed-point functions, on which LiteRT's integer kernels are built, bit for bit.

A number is an int32 that holds `bits` bits, 16 or 32: a sign, some integer bits, and the fraction. The functions fold
on constants, which is how lookup tables are made from them.
"""

import math
from dataclasses import dataclass

from converters.ir import Value, constant, ops
from converters.ir.types import I32

_NEWTON_STEPS = 3


def rounding_shift(x: Value, amount: Value | int) -> Value:
    """Returns x / 2^amount, with ties rounded away from zero."""
    if isinstance(amount, int):
        if amount == 0:
            return x
        amount = constant(min(amount, 32), I32)
    halves = (x - (x < 0).astype(I32)) >> ops.clip(amount - 1, 0, 31)
    return ops.select(amount > 0, (halves >> 1) + (halves & 1), x)


@dataclass(frozen=True)
class FixedPoint:
    bits: int

    @property
    def one(self) -> int:
        """The largest number, which stands in for 1 where there is no integer bit."""
        return (1 << (self.bits - 1)) - 1

    def number(self, real: float, integer_bits: int = 0) -> int:
        """Encodes a constant. gemmlowp defines constants with 32 bits, and rounds them again to 16."""
        wide = round(abs(real) * 2 ** (31 - integer_bits))
        return int(math.copysign(wide if self.bits == 32 else (wide + (1 << 15)) >> 16, real))

    def multiply(self, a: Value, b: Value | int) -> Value:
        """Multiplies two numbers. The result has as many integer bits as both together."""
        return ops.multiply_shift(a, b, shift=self.bits - 1)

    def saturating_shift(self, x: Value, amount: int) -> Value:
        """Shifts left with saturation, or for a negative amount, right with rounding."""
        if amount <= 0:
            return rounding_shift(x, -amount)
        limit = self.one >> amount
        return ops.select(x > limit, self.one, ops.clip(x, -limit - 1, limit) * (1 << amount))

    def _exp_of_last_quarter(self, x: Value) -> Value:
        """Returns exp(x) for −1/4 ≤ x < 0, by four terms of the Taylor series around −1/8."""
        x = x + self.number(1 / 8)
        square = self.multiply(x, x)
        cube, fourth = self.multiply(square, x), self.multiply(square, square)
        higher = rounding_shift(self.multiply(rounding_shift(fourth, 2) + cube, self.number(1 / 3)) + square, 1)
        middle = self.number(math.exp(-1 / 8))
        return ops.minimum(self.multiply(x + higher, middle), self.one - middle) + middle

    def exp_of_negative(self, x: Value, integer_bits: int) -> Value:
        """Returns exp(x) for x ≤ 0. Each set bit of the whole quarters multiplies the result by a constant."""
        fraction_bits = self.bits - 1 - integer_bits
        quarter = 1 << (fraction_bits - 2)
        rest = (x & (quarter - 1)) - quarter
        result, quarters = self._exp_of_last_quarter(self.saturating_shift(rest, integer_bits)), rest - x
        for power in range(-2, min(integer_bits, 5)):
            is_set = (quarters & (1 << (fraction_bits + power))) > 0
            result = ops.select(is_set, self.multiply(result, self.number(math.exp(-(2.0**power)))), result)
        if integer_bits > 5:
            result = ops.select(x < self.number(-32, integer_bits), 0, result)
        return ops.select(ops.equal(x, 0), self.one, result)

    def _two_over_one_plus(self, x: Value) -> Value:
        """Returns 2 / (1 + x) for 0 ≤ x ≤ 1, with two integer bits, by Newton's method."""
        half = (x >> 1) + (1 << (self.bits - 2))
        guess = self.multiply(half, self.number(-32 / 17, 2)) + self.number(48 / 17, 2)
        for _ in range(_NEWTON_STEPS):
            guess += self.multiply(guess, self.number(1, 2) - self.multiply(half, guess)) << 2
        return guess

    def one_over_one_plus(self, x: Value) -> Value:
        guess = self._two_over_one_plus(x)
        return ops.minimum(guess, self.one // 2 + 1) + ops.minimum(guess, self.one // 2)  # Doubles, and saturates.

    def logistic(self, x: Value, integer_bits: int) -> Value:
        upper = self.one_over_one_plus(self.exp_of_negative(-abs(x), integer_bits))
        return ops.select(ops.equal(x, 0), self.number(1 / 2), ops.select(x > 0, upper, self.one - upper))

    def tanh(self, x: Value, integer_bits: int) -> Value:
        guess = self._two_over_one_plus(self.exp_of_negative(-abs(x), integer_bits + 1))
        size = self.saturating_shift(guess - self.number(1, 2), 2)
        return ops.select(ops.equal(x, 0), 0, ops.select(x < 0, -size, size))


Q15, Q31 = FixedPoint(16), FixedPoint(32)


def reciprocal(x: Value) -> tuple[Value, Value]:
    """Normalizes a positive int32 to [1, 2).

    Returns the reciprocal of that, and the int32's number of leading zeros.
    """
    zeros = ops.count_leading_zeros(x)
    return Q31.one_over_one_plus((x << zeros) & Q31.one), zeros


def _log_near_one(x: Value) -> Value:
    """Returns log(x × ⁴√2) for √½ ≤ x < 1, with 6 integer bits, as a quotient of polynomials."""
    root, multiply = 2**0.25, Q31.multiply
    center = Q31.number(1 / root)
    mean, offset = (x >> 1) + (center + 1) // 2, (x - center) * 2
    square = multiply(offset, offset)
    numerator = multiply(offset, x) + multiply(multiply(offset, square), Q31.number(11 / 240 * root))
    factor = offset + multiply(square, Q31.number(root / 20)) + Q31.number(2 / root - root)
    denominator = multiply(mean, factor) + multiply(offset, Q31.number(root / 4))  # This is the denominator minus 1.
    return multiply(rounding_shift(numerator, 6), Q31.one_over_one_plus(denominator))


def logarithm(x: Value, integer_bits: int) -> Value:
    """Returns log(x) for x ≥ 1, with 5 integer bits. Powers of √2 are taken out of x first."""
    zeros, root_of_half = ops.count_leading_zeros(x), Q31.number(math.sqrt(0.5))
    fraction = x << (zeros - 1)
    is_small = ops.count_leading_zeros(Q31.multiply(x, root_of_half)) > zeros
    rest = ops.select(is_small, Q31.saturating_shift(Q31.multiply(fraction, root_of_half), 1), fraction)
    quarters = (integer_bits - zeros) * 4 + 3 - is_small.astype(I32) * 2
    return (Q31.multiply(quarters * Q31.number(1 / 4, 6), Q31.number(math.log(2))) + _log_near_one(rest)) * 2


def inverse_root(x: Value) -> tuple[Value, Value]:
    """Returns 1 / √x of an int32, as a multiplier and a right shift. It is 1 for x ≤ 1."""
    # So many 2-bit shifts bring x into [2^27, 2^29).
    pairs = ((ops.count_leading_zeros(ops.maximum(x, 2)) - 1) >> 1) - 1
    normal = ops.select(pairs < 0, x >> 2, ops.maximum(x, 2) << (2 * ops.maximum(pairs, 0)))
    half, guess = rounding_shift(normal >> 1, 1), ops.full(x.shape, Q31.number(1, 3), I32)
    for _ in range(5):
        cube = Q31.saturating_shift(Q31.multiply(Q31.multiply(guess, guess), guess), 6)
        guess = Q31.saturating_shift(Q31.multiply(guess, Q31.number(1.5, 3)) - Q31.multiply(half, cube), 3)
    multiplier, shift = Q31.multiply(guess, Q31.number(math.sqrt(0.5))), 11 - pairs
    multiplier <<= ops.maximum(-shift, 0)
    return ops.select(x > 1, multiplier, Q31.one), ops.select(x > 1, ops.maximum(shift, 0), 0)


def multiply_by(x: Value, multiplier: Value, right_shift: Value) -> Value:
    """Rescales by a multiplier and a shift that are known only at run time. The shift may be negative."""
    return rounding_shift(Q31.multiply(x << ops.maximum(-right_shift, 0), multiplier), ops.maximum(right_shift, 0))
