"""Real factors as integer multipliers and shifts, and the arithmetic that integer forms are made of."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from converters.ir import Array, DType, Value, constant, ops
from converters.ir.types import F32, F64, I8, I16, I32, I64, ceil_log2
from converters.passes import decline_unless

_LARGEST_RATIO = 2.0**17  # From here on, any value but zero saturates 16 bits.
_LARGEST_SHIFT = 62
PLAIN_INT16 = ops.Quantization(np.asarray(1, F32), np.asarray(0, I16), -(2**15), 2**15 - 1)


def multiplier_and_shift(ratio: ArrayLike) -> tuple[Array, Array]:
    """Approximates ratio as multiplier / 2^shift: 0.75 is 1610612736 / 2^31.

    A tiny ratio gives up bits of the multiplier to keep the shift legal.
    """
    real = np.asarray(ratio, F64)
    shift = np.minimum(31 - np.frexp(real)[1], _LARGEST_SHIFT)
    return np.asarray(np.minimum(np.rint(np.ldexp(real, shift)), 2**31 - 1), I32), np.asarray(shift, I8)


def widened(x: Value, zero: int, ratio: float = 1.0) -> Value:
    """Computes (x − zero) × ratio in int32."""
    if x.dtype != I8 and (zero or ratio == 1):  # Only int8 may have a zero point in a rescale.
        x, zero = x.astype(I32) - zero, 0
        if ratio == 1:
            return x
    return ops.rescale(x, *map(constant, multiplier_and_shift(ratio)), dtype=I32, zeros=(zero, 0))


def saturated(x: Value, dtype: DType, zero: int = 0) -> Value:
    """Returns x + zero in another type, saturated. With a 16-bit multiplier, a rescale takes any int32."""
    return ops.rescale(x, constant(2**14, I16), constant(14, I8), dtype=dtype, zeros=(0, zero))


def shifted_right(x: Value, bits: int, dtype: DType) -> Value:
    """Returns x / 2^bits in `dtype`, rounded and saturated. It is a rescale, which an NPU folds into the op before."""
    fraction_bits = 14 if x.dtype == I64 else 30
    multiplier = constant(2**fraction_bits, I16 if x.dtype == I64 else I32)
    return ops.rescale(x, multiplier, constant(fraction_bits + bits, I8), dtype=dtype)


def in_int16(x: Value, grid: ops.Quantization) -> tuple[Value, ops.Quantization]:
    """Returns the same numbers in int16 with a zero point of 0, which is the only one that TOSA has there."""
    decline_unless(x.dtype == I8 or not grid.zero, "its 16-bit input has a zero point")
    if x.dtype == I16:
        return x, grid
    finer = ops.rescale(x, *map(constant, multiplier_and_shift(128)), dtype=I16, zeros=(int(grid.zero), 0))
    return finer, replace(PLAIN_INT16, scale=grid.scale / 128)


def requantized(total: Value, ratio: ArrayLike, bound: ArrayLike, output: ops.Quantization) -> Value:
    """Computes total × ratio as the output's integers, for an int32 total within ±bound."""
    decline_unless(np.max(bound) < 2**31, "its sums could overflow int32")
    multiplier, shift = multiplier_and_shift(np.minimum(ratio, _LARGEST_RATIO))
    # TOSA wants |total| < 2^(shift − 1). Anything near that saturates the output, so clamping changes nothing.
    limit = np.minimum(np.ldexp(1.0, shift.astype(I32) - 1) - 1, 2**31 - 1)
    if (bound > limit).any():
        total = ops.minimum(ops.maximum(total, constant(-limit, I32)), constant(limit, I32))
    return rescaled_to(output, total, constant(multiplier), constant(shift))


def rescaled_to(output: ops.Quantization, total: Value, multiplier: Value, shift: Value, own_zero: int = 0) -> Value:
    zero = int(output.zero)
    if output.dtype == I8 or zero == 0:
        return output.clamp(ops.rescale(total, multiplier, shift, dtype=output.dtype, zeros=(own_zero, zero)))
    scaled = ops.rescale(total, multiplier, shift, dtype=I32, zeros=(own_zero, 0))
    return output.clamp(scaled + zero).astype(output.dtype)


def on_other_grid(x: Value, grid: ops.Quantization, output: ops.Quantization) -> Value:
    ratio, zero = float(grid.scale) / float(output.scale), int(grid.zero)
    if (x.dtype == I8 or zero == 0) and ratio * grid.reach < 2**28:
        multiplier, shift = map(constant, multiplier_and_shift(ratio))
        return rescaled_to(output, x, multiplier, shift, zero)
    return requantized(widened(x, zero), ratio, grid.reach, output)


def scaled_and_shifted(x: Value, slopes: Array, offsets: Array, output: ops.Quantization) -> Value:
    """Computes x × slopes + offsets as the output's integers, for an int32 x within ±2^30."""
    slopes, offsets = (np.asarray(part, F64) / float(output.scale) for part in (slopes, offsets))
    unit = max(float(np.abs(slopes).max() * 2**30 + np.abs(offsets).max()), 1) / 2**30
    decline_unless(unit <= 0.25, "its factors are too large or not finite")
    total = ops.multiply_shift(x, constant(np.rint(slopes / unit * 2**30), I32), shift=30)
    return requantized(total + constant(np.rint(offsets / unit), I32), unit, 2**30 + 2, output)


def headroom(x: Value) -> Value:
    """Returns the left shift that brings a positive number below 2^30 into [2^29, 2^30)."""
    return ops.count_leading_zeros(ops.maximum(x, 1)) - 2


def mantissa_and_exponent(real: float) -> tuple[int, int]:
    """Approximates real as mantissa / 2^exponent, with a mantissa in [2^29, 2^30)."""
    fraction, exponent = math.frexp(real)
    return int(fraction * 2**30), 30 - exponent


def long_sum(terms: Value, axes: Sequence[int], count: int) -> tuple[Value, Value]:
    """Sums `count` terms in [0, 2^30] as total × 2^shift. A rough first sum finds the smallest safe shift."""
    shift = constant(ceil_log2(count) + 1, I32)
    total = ops.sum_(ops.rounding_shift(terms, shift), axes)
    for _ in range(1 + ceil_log2(count) // 15):
        shift = ops.maximum(shift - ops.maximum(headroom(total + count) - 1, 0), 0)
        total = ops.sum_(ops.rounding_shift(terms, shift), axes)
    return total, shift


def reciprocal(mantissa: Value) -> Value:
    """Computes 2^59 / mantissa, for one in [2^29, 2^30). A line is within 6%, and three Newton steps do the rest."""
    inverse = round(48 / 17 * 2**29) - ops.multiply_shift(mantissa, round(32 / 17 * 2**29), shift=30)
    for _ in range(3):
        inverse = ops.multiply_shift(inverse, 2**30 - ops.multiply_shift(mantissa, inverse, shift=30), shift=29)
    return inverse


def reciprocal_root(mantissa: Value) -> Value:
    """Computes 2^44 / √mantissa, for one in [2^28, 2^30). A line is within 11%, and three Newton steps leave 2^-21."""
    root = round(2.2 * 2**29) - ops.multiply_shift(mantissa, round(1.3 * 2**29), shift=30)
    for _ in range(3):
        one = ops.multiply_shift(ops.multiply_shift(mantissa, root, shift=30), root, shift=29)
        root = ops.multiply_shift(root, 3 * 2**29 - one, shift=30)
    return root
