"""Lowers each quantized op to integer primitives, to within one quantization step of its float result.

A form that can't promise that raises Declined, and the op goes through float instead.
"""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.symbols import static
from converters.ir.types import F64, I8, I16, I32, highest, lowest
from converters.passes import decline_unless
from converters.passes.quantized_lowering import ratios, sampling
from converters.passes.quantized_lowering.fixed_point import (
    multiplier_and_shift,
    on_other_grid,
    requantized,
    scaled_and_shifted,
    widened,
)
from converters.passes.quantized_lowering.products import accumulation, has_wide_operands
from converters.passes.quantized_lowering.wide_products import wide_product


def _linear(op: Value) -> Value:
    return wide_product(op) if has_wide_operands(op) else accumulation(op).lowered(op.operands[0], op.attrs["output"])


def sum_factors(op: Value) -> tuple[float, float]:
    """Returns the ratio of each operand's scale to the output's, for an add or a subtract.

    An operand so coarse that one step of it saturates the output, whatever the other holds, is capped there.
    """
    (a, b), output = op.attrs["inputs"], op.attrs["output"]
    first, second = (float(grid.scale) / float(output.scale) for grid in (a, b))
    return min(first, second * b.reach + output.reach + 1), min(second, first * a.reach + output.reach + 1)


def _sum(op: Value) -> Value:
    grids, factors = op.attrs["inputs"], sum_factors(op)
    # Both operands move to a common, much finer grid, as fine as int32 allows.
    unit = max(factor * 2.0 ** (8 * grid.dtype.itemsize - 28) for factor, grid in zip(factors, grids, strict=True))
    decline_unless(unit <= 0.25, "its inputs are far coarser than its output")
    a, b = (
        widened(x, int(grid.zero), factor / unit) for x, grid, factor in zip(op.operands, grids, factors, strict=True)
    )
    return requantized(a + b if op.attrs["kind"] == "add" else a - b, unit, 2**29, op.attrs["output"])


def _product(op: Value) -> Value:
    (a, b), output = op.attrs["inputs"], op.attrs["output"]
    product = widened(op.operands[0], int(a.zero)) * widened(op.operands[1], int(b.zero))
    return requantized(product, float(a.scale) * float(b.scale) / float(output.scale), a.reach * b.reach, output)


def _affine(op: Value) -> Value:
    (x, factor, offset), (grid,), output = op.operands, op.attrs["inputs"], op.attrs["output"]
    if I16 in (grid.dtype, output.dtype):
        finer = 2**30 >> grid.reach.bit_length()
        slopes = factor.array.astype(F64) * float(grid.scale) / finer
        return scaled_and_shifted(widened(x, int(grid.zero)) * finer, slopes, offset.array, output)
    slope = factor.array.astype(F64) * float(grid.scale) / float(output.scale)
    intercept = offset.array.astype(F64) / float(output.scale)
    largest = float(np.abs(slope).max() * grid.reach + np.abs(intercept).max())
    unit = max(largest, 1) / 2**30
    decline_unless(unit * grid.reach <= 0.5, "its factors are too large or not finite")
    total = widened(x, int(grid.zero)) * constant(np.rint(slope / unit), I32) + constant(np.rint(intercept / unit), I32)
    return requantized(total, unit, 2**30 + 2**17, output)


def table_of(op: Value) -> ops.Entries:
    """Builds the op's lookup table, by running its float formula on every possible input."""
    dtype = op.operands[0].dtype
    inputs = np.arange(lowest(dtype), highest(dtype) + 1).astype(dtype)
    return ops.Entries(op.prim.run_decomposition([inputs], op.attrs).reshape(-1))


def _lookup(op: Value) -> Value:
    (x,), (grid,), output = op.operands, op.attrs["inputs"], op.attrs["output"]
    if I16 in (grid.dtype, output.dtype) and not op.attrs["body"].ops:
        return on_other_grid(x, grid, output)
    return ops.table(x, entries=table_of(op))


def _embedding(op: Value) -> Value:
    """Gathers the rows as bytes, and then applies each row's own scale."""
    (table, indices), (grid,), output = op.operands, op.attrs["inputs"], op.attrs["output"]
    axis = ops.core_attributes(op)["axis"]
    decline_unless(grid.dtype == I8 and grid.zero.size == 1, "its rows have zero points of their own")
    steps = grid.scale.astype(F64) / float(output.scale)
    unit = float(steps.max()) / 2**22
    decline_unless(unit * grid.reach <= 1, "its output is far finer than its table")
    factors = constant(np.rint(steps / unit), I32)
    factors = ops.gather(factors, indices, axis=axis)
    total = widened(ops.gather(table, indices, axis=axis), int(grid.zero.item())) * factors
    return requantized(total, unit, 2**22 * grid.reach, output)


def _ratio(op: Value) -> float:
    return float(op.attrs["inputs"][0].scale) / float(op.attrs["output"].scale)


def _total(op: Value) -> Value:
    """Lowers a sum or a mean."""
    (x,), (grid,) = op.operands, op.attrs["inputs"]
    count = static(x.size // op.size)
    total = ops.sum_(widened(x, int(grid.zero)), ops.core_attributes(op)["axes"])
    ratio = _ratio(op) / count if op.attrs["kind"] == "mean" else _ratio(op)
    return requantized(total, ratio, count * grid.reach, op.attrs["output"])


def _average_pool(op: Value) -> Value:
    (x,), (grid,), window = op.operands, op.attrs["inputs"], ops.core_attributes(op)["window"]
    channels, counts = static(x.shape[-1]), np.maximum(window.counts(x.shape[1:-1]), 1)
    if grid.dtype == I8:  # NPUs sum windows as a depthwise convolution.
        ones, bias = ops.full((channels, *window.sizes, 1), 1, I8), ops.full((channels,), 0, I32)
        total = ops.conv(x, ones, bias, window=window, groups=channels, zeros=(int(grid.zero), 0))
    else:
        total = ops.pool(widened(x, int(grid.zero)), kind="sum", window=window)
    # Windows at the border hold fewer elements. Each sum is brought to a common count.
    common = math.lcm(*np.unique(counts).tolist())
    if common * grid.reach >= 2**31:
        common = 2**30 // grid.reach
        decline_unless(counts.max() * op.attrs["output"].reach <= common / 2, "its windows are too large")
    total = total * constant(np.rint(common / counts), I32) if counts.min() < counts.max() else total
    return requantized(total, _ratio(op) / common, (common + int(counts.max()) // 2) * grid.reach, op.attrs["output"])


def _wide_resize(op: Value) -> Value:
    """Lowers a 16-bit resize. Values fill 28 bits, and weights have 29 fractional bits."""
    (x,), (grid,), attrs = op.operands, op.attrs["inputs"], ops.core_attributes(op)
    finer = 2**28 >> grid.reach.bit_length()
    total, gain, roundings = widened(x, int(grid.zero)) * finer, 1.0, 0
    for axis, taps in zip(attrs["axes"], attrs["taps"], strict=True):
        shape = ops.replaced([1] * x.rank, axis, -1)
        terms = []
        for indices, weights in zip(taps.indices, taps.weights, strict=True):
            tap = ops.gather(total, constant(indices), axis=axis)
            terms.append(ops.multiply_shift(tap, constant(np.rint(weights * 2**29).reshape(shape), I32), shift=29))
        total = reduce(ops.add, terms)
        gain, roundings = gain * float(np.abs(taps.weights).sum(0).max()), roundings + len(terms)
    decline_unless(gain < 4 and gain * roundings * _ratio(op) <= finer / 2, "its output is far finer than its input")
    return requantized(total, _ratio(op) / finer, gain * grid.reach * finer + roundings, op.attrs["output"])


def _resize(op: Value) -> Value:
    """Lowers a resize. Values carry 7 fractional bits between axes, and weights have 14."""
    (x,), (grid,), attrs = op.operands, op.attrs["inputs"], ops.core_attributes(op)
    if grid.dtype == I16 or op.dtype == I16:
        return _wide_resize(op)
    total, gain, error = widened(x, int(grid.zero), 2**7), 1.0, 0.0
    for axis, taps in zip(attrs["axes"], attrs["taps"], strict=True):
        weights = np.rint(taps.weights * 2**14)
        spread = float(np.abs(weights).sum(0).max()) / 2**14
        error = error * spread + gain * grid.reach * float(np.abs(weights / 2**14 - taps.weights).sum(0).max()) + 2**-8
        gain *= spread
        blended = ops.apply_taps(total, axis, ops.Taps(taps.indices, weights))
        total = ops.rescale(blended, *map(constant, multiplier_and_shift(2**-14)), dtype=I32)
    decline_unless(gain < 4 and error * _ratio(op) <= 0.5, "its output is far finer than its input")
    return requantized(total, _ratio(op) / 2**7, gain * grid.reach * 2**7 + 1, op.attrs["output"])


INTEGER_FORMS: dict[ops.QuantizedKind, Callable[[Value], Value]] = {
    "add": _sum,
    "affine": _affine,
    "average_pool": _average_pool,
    "conv": _linear,
    "conv_transpose": _linear,
    "matmul": _linear,
    "divide": ratios.quotient,
    "gather": _embedding,
    "grid_sample": sampling.grid_sample,
    "layer_norm": ratios.normalized,
    "mean": _total,
    "multiply": _product,
    "resize": _resize,
    "reduce": _total,
    "rms_norm": ratios.normalized,
    "softmax": ratios.softmax,
    "subtract": _sum,
    "unary": _lookup,
}
