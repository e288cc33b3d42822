"""The integer forms that divide by a tensor: softmax, layer and RMS norm, and plain division.

A divisor has no known size, so it is split into a mantissa and a shift as it is computed.
"""

import math

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.symbols import product_of, static
from converters.ir.types import F64, I8, I32, ceil_log2
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import (
    headroom,
    long_sum,
    mantissa_and_exponent,
    reciprocal,
    reciprocal_root,
    requantized,
    scaled_and_shifted,
    widened,
)

_MASKED = -(2**20)  # Further from any stored value than a table reaches.


def row_of(op: Value) -> tuple[ops.Ints, int]:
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
    (x, *mask), (grid,), output, (axes, count) = op.operands, op.attrs["inputs"], op.attrs["output"], row_of(op)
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
    inverse = ops.rounding_shift(reciprocal(total << spare), ops.maximum(shift - spare - 1, 0))
    shares = ops.multiply_shift(weights, inverse, shift=30)
    return requantized(shares, 2.0**-30 / float(output.scale), 2**30 + 16, output)


def _half(count: Value) -> Value:
    """Halves a small number that is not negative, rounding down."""
    return ops.rounding_shift(count + 1, 1) - 1


def normalized(op: Value) -> Value:
    """Lowers a layer norm or an RMS norm, with its factors and offsets.

    Rows differ in size by far more than int32 has to spare, so each is scaled until its length nearly fills 30 bits:
    first by the sum of its magnitudes, and then, as often as the output's precision needs, by the sum of its squares.
    """
    (x, factors, offsets), (grid,), (axes, count) = op.operands, op.attrs["inputs"], row_of(op)
    output = op.attrs["output"]
    decline_unless(count <= 2**30 // 256**grid.dtype.itemsize, f"its rows have {count:,} elements")
    row, unit, largest = widened(x, int(grid.zero)), float(grid.scale), grid.reach
    if op.attrs["kind"] == "layer_norm":
        row, unit, largest = row * count - ops.sum_(row, axes), unit / count, count * 256**grid.dtype.itemsize
    floor = math.sqrt(ops.core_attributes(op)["epsilon"] * count) / unit  # Epsilon acts as one more element.
    dropped = max(ceil_log2(count * largest + math.ceil(floor)) - 29, 0)
    decline_unless(dropped <= 30, "its epsilon is far larger than its inputs")

    magnitudes = ops.multiply_shift(abs(row), 1, shift=dropped) if dropped else abs(row)
    spare = headroom(ops.sum_(magnitudes, axes) + (math.ceil(floor / 2**dropped) + count * bool(dropped)))
    gain = constant(1, I32) << spare
    row = ops.multiply_shift(row, gain, shift=dropped) if dropped else row * gain

    def sum_of_squares() -> Value:
        total = ops.sum_(ops.multiply_shift(row, row, shift=30), axes)
        if not floor:
            return total
        mantissa, exponent = mantissa_and_exponent(floor)
        extra = ops.rounding_shift(constant(mantissa, I32), ops.clip(exponent + dropped - spare, 0, 31))
        return total + ops.multiply_shift(extra, extra, shift=30)

    # The sum of a row that is not all zeros is at least `least`, and rounding its terms moves it by half their count.
    total, least = sum_of_squares(), 2**28 / (math.sqrt(count + 1) + (4 << dropped if dropped else 1)) ** 2
    reach = output.reach + float(np.abs(offsets.array).max() / output.scale)
    while least < min(count * reach, 2**26):
        more = _half(ops.maximum(headroom(total + count), 0))
        row, spare, least = row * (constant(1, I32) << more), spare + more, 2**28 * least / (least + 2 * count)
        total = sum_of_squares()

    half, most = _half(headroom(total)), math.ceil((30 - math.log2(least)) / 2)
    root = reciprocal_root(ops.maximum(total, 1) << (half + half))
    ratios = ops.multiply_shift(row, ops.rounding_shift(root, ops.maximum(most - half, 0)), shift=30 - most)
    return scaled_and_shifted(ratios, factors.array.astype(F64) * math.sqrt(count) / 2**29, offsets.array, output)


def quotient(op: Value) -> Value:
    grids = op.attrs["inputs"]
    output: Quantization = op.attrs["output"]
    a, b = (widened(x, int(grid.zero)) for x, grid in zip(op.operands, grids, strict=True))
    mantissa, exponent = mantissa_and_exponent(float(grids[0].scale) / float(grids[1].scale) / float(output.scale))
    a_spare, b_spare = headroom(abs(a)), headroom(abs(b))
    inverse = ops.multiply_shift(reciprocal(ops.maximum(abs(b), 1) << b_spare), mantissa, shift=30)
    product = ops.multiply_shift(a * (constant(1, I32) << a_spare), ops.select(b < 0, -inverse, inverse), shift=30)
    # Unshifted, any product but zero saturates the output.
    steps = ops.rounding_shift(product, ops.clip(a_spare - b_spare + (exponent - 1), 0, 31)) + int(output.zero)
    by_zero = ops.select(a > 0, constant(output.high, I32), output.low)
    return output.clamp(ops.select(ops.equal(b, 0), by_zero, steps)).astype(output.dtype)
