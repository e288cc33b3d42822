"""The integer forms that divide by a tensor: softmax, layer and RMS norm, and plain division.

A divisor has no known size, so it is split into a mantissa and a shift as it is computed.
"""

import math

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.symbols import product_of, static
from converters.ir.types import F64, I8, I32
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import (
    headroom,
    long_sum,
    mantissa_and_exponent,
    reciprocal,
    reciprocal_root,
    requantized,
    rounded_shift,
    scaled_and_shifted,
    widened,
)

_MASKED = -(2**20)  # Further from any stored value than a table reaches.


def _row_of(op: Value) -> tuple[ops.Ints, int]:
    axes = ops.core_attributes(op)["axes"]
    return axes, static(product_of(op.shape[axis] for axis in axes))


def _exponentials(distances: Value, grid: Quantization) -> Value:
    """Computes exp(−distance × scale) with 30 fractional bits. 16-bit distances use one lookup table per byte."""

    def looked_up(index: Value, step: float) -> Value:
        entries = np.rint(np.exp(-np.arange(256) * step) * 2**30)
        return ops.gather(constant(np.append(entries, 0), I32), index, axis=0)  # Masked ones are clamped to the 0.

    if grid.dtype == I8:
        return looked_up(distances, float(grid.scale))
    coarse, fine = looked_up(distances >> 8, 256 * float(grid.scale)), looked_up(distances & 255, float(grid.scale))
    return ops.multiply_shift(coarse, fine, shift=30)


def softmax(op: Value) -> Value:
    (x, *mask), (grid,), output, (axes, count) = op.operands, op.attrs["inputs"], op.attrs["output"], _row_of(op)
    decline_unless(count * output.reach <= 2**28, f"it is over {count:,} classes")
    decline_unless(output.scale >= 2.0**-26, "its output steps are too fine")
    if mask:
        scores = ops.select(mask[0], widened(x, 0), _MASKED)
        weights = _exponentials(ops.max_(scores, axes) - scores, grid)
    else:
        weights = _exponentials(widened(ops.max_(x, axes), 0) - widened(x, 0), grid)
    total, shift = long_sum(weights, axes, count)
    spare = headroom(total)
    # The largest weight is 2^30, so the sum's exponent, shift − spare, is at least 1.
    shares = ops.multiply_shift(weights, reciprocal(total << spare), shift=30) >> (shift - spare - 1)
    return requantized(shares, 2.0**-30 / float(output.scale), 2**30 + 16, output)


def normalized(op: Value) -> Value:
    """Lowers a layer or RMS norm, with its factors and offsets. Each row is first shifted to fill 30 bits."""
    (x, factors, offsets), (grid,), (axes, count) = op.operands, op.attrs["inputs"], _row_of(op)
    decline_unless(count <= 2**30 // 256**grid.dtype.itemsize, f"its rows have {count:,} elements")
    deviations, unit = widened(x, int(grid.zero)), float(grid.scale)
    if op.attrs["kind"] == "layer_norm":
        deviations, unit = deviations * count - ops.sum_(deviations, axes), unit / count
    floor = math.sqrt(ops.core_attributes(op)["epsilon"]) / unit
    decline_unless(floor < 2**30, "its epsilon is far above its inputs")

    spare = headroom(ops.maximum(ops.max_(abs(deviations), axes), int(floor)))
    deviations *= constant(1, I32) << spare
    squares = ops.multiply_shift(deviations, deviations, shift=31)
    if floor:
        mantissa, exponent = mantissa_and_exponent(floor)
        shifted_floor = constant(mantissa, I32) >> ops.minimum(exponent - spare, 31)
        squares += ops.multiply_shift(shifted_floor, shifted_floor, shift=31)

    total, shift = long_sum(squares, axes, count)
    total_spare = headroom(total)
    exponent_of_sum = shift - total_spare + 1  # The sum of the squares is mantissa × 2^(30 + this).
    is_odd = exponent_of_sum & 1
    root = reciprocal_root((ops.maximum(total, 1) << total_spare) >> is_odd)
    ratios = ops.multiply_shift(deviations, root, shift=30) >> ops.maximum((exponent_of_sum + is_odd) >> 1, 0)
    slopes = factors.array.astype(F64) * math.sqrt(count) / 2**29
    return scaled_and_shifted(ratios, slopes, offsets.array, op.attrs["output"])


def quotient(op: Value) -> Value:
    grids = op.attrs["inputs"]
    output: Quantization = op.attrs["output"]
    a, b = (widened(x, int(grid.zero)) for x, grid in zip(op.operands, grids, strict=True))
    mantissa, exponent = mantissa_and_exponent(float(grids[0].scale) / float(grids[1].scale) / float(output.scale))
    a_spare, b_spare = headroom(abs(a)), headroom(abs(b))
    inverse = ops.multiply_shift(reciprocal(ops.maximum(abs(b), 1) << b_spare), mantissa, shift=30)
    product = ops.multiply_shift(a * (constant(1, I32) << a_spare), ops.select(b < 0, -inverse, inverse), shift=30)
    # Unshifted, any product but zero saturates the output.
    steps = rounded_shift(product, ops.clip(a_spare - b_spare + (exponent - 1), 0, 31)) + int(output.zero)
    by_zero = ops.select(a > 0, constant(output.high, I32), output.low)
    return output.clamp(ops.select(ops.equal(b, 0), by_zero, steps)).astype(output.dtype)
