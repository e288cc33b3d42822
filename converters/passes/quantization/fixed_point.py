"""Real factors as integer multipliers and shifts."""

import numpy as np
from numpy.typing import ArrayLike

from converters.ir import Array, Value, constant, ops
from converters.ir.types import F64, I8, I32
from converters.passes import Declined

_LARGEST_RATIO = 2.0**17  # From here on, any value but zero saturates 16 bits.
_LARGEST_SHIFT = 62


def multiplier_and_shift(ratio: ArrayLike) -> tuple[Array, Array]:
    """ratio ≈ multiplier / 2^shift: 0.75 is 1610612736 / 2^31. A tiny ratio gives up bits to keep the shift legal."""
    real = np.asarray(ratio, F64)
    shift = np.minimum(31 - np.frexp(real)[1], _LARGEST_SHIFT)
    return np.asarray(np.minimum(np.rint(np.ldexp(real, shift)), 2**31 - 1), I32), np.asarray(shift, I8)


def widened(x: Value, zero: int, ratio: float = 1.0) -> Value:
    """(x − zero) × ratio in int32."""
    if x.dtype != I8:  # Only int8 may have a zero point in a rescale.
        x, zero = x.astype(I32) - zero, 0
    return ops.rescale(x, *map(constant, multiplier_and_shift(ratio)), dtype=I32, zeros=(zero, 0))


def requantized(total: Value, ratio: ArrayLike, bound: ArrayLike, output: ops.Quantization) -> Value:
    """total × ratio on the output's grid, for an int32 total within ±bound."""
    if np.max(bound) >= 2**31:
        raise Declined("its sums could overflow int32")
    multiplier, shift = multiplier_and_shift(np.minimum(ratio, _LARGEST_RATIO))
    # TOSA wants |total| < 2^(shift − 1). Anything near that saturates the output, so clamping changes nothing.
    limit = np.minimum(np.ldexp(1.0, shift.astype(I32) - 1) - 1, 2**31 - 1)
    if (bound > limit).any():
        total = ops.minimum(ops.maximum(total, constant(-limit, I32)), constant(limit, I32))
    zero, factors = int(output.zero), (constant(multiplier), constant(shift))
    if output.dtype == I8:
        return output.clamp(ops.rescale(total, *factors, dtype=I8, zeros=(0, zero)))
    return output.clamp(ops.rescale(total, *factors, dtype=I32) + zero).astype(output.dtype)
