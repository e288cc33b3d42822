"""Functions of a number's bits."""

import math

import numpy as np

from converters.ir.graph import Value
from converters.ir.ops.elementwise import (
    FLOATS,
    INTEGERS,
    bitcast,
    elementwise_op,
    equal,
    is_nan,
    reciprocal,
    round_even,
    select,
)
from converters.ir.ops.movement import full
from converters.ir.types import BF16, BOOL, F16, Array, DType

sign_bit = elementwise_op("sign_bit", np.signbit, FLOATS, result=BOOL)


@sign_bit.decomposition
def _sign_bit_by_bitcast(x: Value) -> Value:
    return bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}")) < 0


def sign_without_bits(x: Value) -> Value:
    """Computes the sign bit without a bitcast, for targets that have none. NaN counts as positive."""
    return (x < 0) | (reciprocal(x) < 0)


def width_of(dtype: DType) -> int:
    return dtype.itemsize * 8


def as_unsigned(x: Value) -> Value:
    return bitcast(x, dtype=np.dtype(f"u{x.dtype.itemsize}"))


def as_signed(x: Value) -> Value:
    return bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))


def shift_in_zeros(x: Value, amount: Value) -> Value:
    """Shifts right logically, even if the type is signed."""
    return bitcast(as_unsigned(x) >> as_unsigned(amount), dtype=x.dtype)


def count_ones(x: Value) -> Value:
    """Counts the set bits, by summing neighbouring fields of doubling width."""
    total, width = as_unsigned(x), width_of(x.dtype)
    for field in (1 << level for level in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**field + 1)
        total = (total & mask) + ((total >> field) & mask)
    return bitcast(total, dtype=x.dtype)


count_leading_zeros = elementwise_op("count_leading_zeros", None, INTEGERS)


@count_leading_zeros.decomposition
def _leading_zeros_by_smearing(x: Value) -> Value:
    smeared = as_unsigned(x)
    for level in range(width_of(x.dtype).bit_length() - 1):
        smeared = smeared | (smeared >> (1 << level))
    return bitcast(count_ones(~smeared), dtype=x.dtype)


def is_totally_below(a: Value, b: Value) -> Value:
    """Compares by IEEE's total order, with all NaNs of one sign equal: −NaN, −∞, …, −0, +0, …, +∞, +NaN."""
    a_negative, b_negative = sign_bit(a), sign_bit(b)
    nan_decides = select(a_negative, is_nan(a) & ~is_nan(b), is_nan(b) & ~is_nan(a))
    return select(a_negative ^ b_negative, a_negative, (a < b) | nan_decides)


def integer_power(base: Value, exponent: Value, wraps: bool = False) -> Value:
    """Raises to an integer power by squaring.

    Past six bits of exponent every base but −1, 0 and 1 overflows, so the higher bits are read only with `wraps`.
    """
    result, square = full((), 1, base.dtype), base
    bits = width_of(exponent.dtype) if wraps else 6
    for bit in range(bits):
        result = result * select(equal((exponent >> bit) & 1, 1), square, 1)
        if not wraps:  # A square that no later bit uses must not overflow.
            square = select(exponent >> (bit + 1) > 0, square, 1)
        square = square * square
    vanishes = exponent < 0 if wraps else (exponent < 0) | (exponent > 63)
    return select(vanishes & ~equal(abs(base), 1), 0, result)


def _round_to_bfloat16(x: Array) -> Array:
    return x.astype(BF16)


round_to_bfloat16 = elementwise_op("round_to_bfloat16", _round_to_bfloat16, FLOATS)


@round_to_bfloat16.decomposition
def _round_by_bits(x: Value) -> Value:
    """Drops the low half of a float32, with ties to even."""
    bits = as_unsigned(x)
    return select(is_nan(x), x, bitcast((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000, dtype=x.dtype))


round_to_float16 = elementwise_op("round_to_float16", lambda x: x.astype(F16), FLOATS)


@round_to_float16.decomposition
def _round_to_eleven_bits(x: Value) -> Value:
    bits = as_unsigned(x)
    normal = bitcast((bits + 0xFFF + ((bits >> 13) & 1)) & 0xFFFFE000, dtype=x.dtype)
    rounded = select(abs(x) < 2.0**-14, round_even(x * 2.0**24) * 2.0**-24, normal)
    return select(abs(x) < 65520, rounded, x * math.inf)
