"""Quantizes, dequantizes and rescales values, rounding as LiteRT's reference kernels do."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from converters.diagnostics import Code, NodeError
from converters.formats.tflite.tensors import Grid
from converters.ir import Array, DType, Value, constant, ops
from converters.ir.types import F32, F64, I8, I16, I32, I64, highest, lowest, require

_LARGEST_SHIFT = 62
_MOST_THRESHOLDS = 1 << 22


def round_half_away(x: ArrayLike) -> Array:
    """Rounds as C's `round` does. Float64 keeps the sum exact for a float32."""
    real = np.asarray(x, F64)
    return np.asarray(np.copysign(np.floor(np.abs(real) + 0.5), real))


def _operands_of(grid: Grid, x: Value) -> tuple[Value, Value]:
    if grid.scales.size == 1:
        return constant(grid.scale32), constant(grid.zero, grid.dtype)
    fits = 0 <= grid.axis < x.rank and x.shape[grid.axis] == grid.scales.size
    require(fits, f"{grid.scales.size} scales do not fit axis {grid.axis} of {x.type}")
    shape = ops.replaced([1] * x.rank, grid.axis, -1)
    return constant(grid.scales.reshape(shape)), constant(grid.zeros.reshape(shape), grid.dtype)


def dequantized(x: Value, grid: Grid) -> Value:
    scale, zero = _operands_of(grid, x)
    # An int64 is a 16-bit layer's bias.
    return x.astype(F32) * scale if x.dtype == I64 else ops.dequantize(x, scale, zero)


def quantized(x: Value, grid: Grid) -> Value:
    return ops.quantize(x, *_operands_of(grid, x), ties_away=True)


def fixed_point(ratio: ArrayLike) -> tuple[Array, Array]:
    """Returns a 31-bit multiplier and a shift with ratio ≈ multiplier / 2^shift.

    A ratio that needs a shift over 62 is 0.
    """
    real = np.asarray(ratio, F64)
    if not (np.isfinite(real) & (real >= 0) & (real < 2**29)).all():
        raise NodeError("its scales are too far apart", "Quantize the model again.", Code.INVALID_SCALE)
    fraction, exponent = np.frexp(real)
    multiplier = round_half_away(fraction * 2.0**31).astype(I64)
    carries = multiplier == 2**31
    multiplier, shift = np.where(carries, 2**30, multiplier), 31 - exponent - carries
    vanishes = (shift > _LARGEST_SHIFT) | (multiplier == 0)
    return np.where(vanishes, 0, multiplier), np.where(vanishes, _LARGEST_SHIFT, shift)


def rescaled(
    x: Value, multiplier: Array, shift: Array, dtype: DType, zeros: tuple[int, int], twice: bool, nearly: bool = False
) -> Value:
    if (multiplier == multiplier.flat[0]).all() and (shift == shift.flat[0]).all():
        multiplier, shift = np.asarray(multiplier.flat[0]), np.asarray(shift.flat[0])
    if x.dtype != I64 and dtype != I32 and shift.min() <= ops.width_of(x.dtype) - (x.dtype == I32):
        # TOSA wants |x| < 2^(shift − 1). Anything near that saturates the result, so clamping changes nothing.
        limit = np.minimum(np.ldexp(1.0, shift - 1) - 1, highest(I32))
        x, zeros = x.astype(I32) - zeros[0], (0, zeros[1])
        x = ops.minimum(ops.maximum(x, constant(-limit, I32)), constant(limit, I32))
    factors = constant(multiplier, I16 if x.dtype == I64 else I32), constant(shift, I8)
    return ops.rescale(x, *factors, dtype=dtype, zeros=zeros, twice=twice and bool(shift.max() > 31), nearly=nearly)


def scaled(x: Value, ratio: ArrayLike, zero: int = 0, onto: Grid | None = None) -> Value:
    """Returns (x − zero) × ratio, as int32 or quantized as `onto`.

    An int64 gets a 15-bit multiplier, and any other type is rounded twice.
    """
    multiplier, shift = fixed_point(ratio)
    if x.dtype == I64:
        multiplier, shift = _with_15_bits(multiplier, shift)
    dtype, added = (onto.dtype, onto.zero) if onto else (I32, 0)
    return rescaled(x, multiplier, shift, dtype, (zero, added), twice=x.dtype != I64)


def _with_15_bits(multiplier: Array, shift: Array) -> tuple[Array, Array]:
    require(shift.min() >= 18, "its output scale is too small for the scale of its accumulator")
    return np.minimum((multiplier + (1 << 15)) >> 16, 2**15 - 1), shift - 16


def nearly(x: Value) -> Value:
    """Changes no value, but tells the check that the source's result may be a step away."""
    return ops.rescale(x, constant(1 << 30, I32), constant(30, I8), dtype=x.dtype, nearly=True)


def centered(x: Value, grid: Grid) -> Value:
    return scaled(x, 1, grid.zero)


def scaled_as_by_float(sums: Value, ratio: Array, onto: Grid) -> Value:
    """Rescales as the kernels do that multiply by a float64 and round half away from zero.

    A multiplier that is a little too large settles ties the same way. For bytes, each sum at which the result changes
    is tried, and usually one of two multipliers gets them all right. Otherwise the result may be a step off.
    """
    multiplier, shift = fixed_point(ratio)
    if sums.dtype == I64:
        return rescaled(sums, *_with_15_bits(multiplier, shift), onto.dtype, (0, onto.zero), twice=False, nearly=True)
    is_exact = np.zeros(ratio.shape, bool)
    if onto.dtype == I8 and ratio.size * 256 <= _MOST_THRESHOLDS:
        below = np.floor(np.ldexp(ratio, shift)).astype(I64)
        for candidate in (below, np.minimum(below + 1, highest(I32))):
            agrees = _agrees_with_float(candidate, shift, ratio, onto.zero)
            multiplier, is_exact = np.where(agrees, candidate, multiplier), is_exact | agrees
    return rescaled(sums, multiplier, shift, onto.dtype, (0, onto.zero), twice=False, nearly=not is_exact.all())


def _agrees_with_float(multiplier: Array, shift: Array, ratio: Array, zero: int) -> Array:
    halves = np.arange(lowest(I8), highest(I8))[:, None] - zero + 0.5
    with np.errstate(divide="ignore"):
        nearest = np.clip(np.rint(halves / ratio), lowest(I32), highest(I32)).astype(I64)
    sums = np.concatenate([nearest - 1, nearest, nearest + 1])
    ours = (sums * multiplier + (np.int64(1) << (shift - 1))) >> shift
    return np.asarray((ours == round_half_away(sums * ratio)).all(0))


def saturated(x: Value, grid: Grid) -> Value:
    """Adds the zero point to an int32, and saturates to the quantized type."""
    return ops.clip(x + grid.zero, lowest(grid.dtype), highest(grid.dtype)).astype(grid.dtype)


def clamped(x: Value, grid: Grid, low: float, high: float) -> Value:
    """Clamps quantized values between two real bounds."""
    bounds = grid.zero + round_half_away(np.array([low, high], F32) / grid.scale32)
    return ops.clip(x, *np.clip(bounds, lowest(x.dtype), highest(x.dtype)).astype(int).tolist())


def every_value(dtype: DType) -> Value:
    return constant(np.arange(lowest(dtype), highest(dtype) + 1).astype(dtype))


def tabulated(x: Value, function: Callable[[Value], Value]) -> Value:
    """Builds a lookup table for an elementwise function of 8 or 16 bits, by evaluating it on every value."""
    return ops.table(x, entries=ops.Entries(function(every_value(x.dtype)).array))
