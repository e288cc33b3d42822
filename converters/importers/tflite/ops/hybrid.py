"""Builds hybrid products, of float activations with int8 weights.

LiteRT first quantizes each sample's activations by their range.
"""

from collections.abc import Sequence

import numpy as np

from converters.formats.tflite.tensors import Grid
from converters.importers.builders.windows import PaddedWindow
from converters.ir import AnyPrimitive, Array, Value, constant, ops
from converters.ir.symbols import static
from converters.ir.types import F32, I8, I32, U8, require
from converters.passes.blocks import as_blocks
from converters.passes.zero_points import sum_of_bytes


def _quantized_by_range(x: Value, axes: Sequence[int], asymmetric: bool) -> tuple[Value, Value, Value]:
    """Quantizes `x` dynamically. Returns the bytes, their scale and their zero point."""
    one, zero = constant(1, F32), constant(0, I8)
    if not asymmetric:
        reach = ops.max_(abs(x), axes)
        reach = ops.select(reach > 0, reach, 127)
        return ops.quantize(x * (127 / reach), one, zero, ties_away=True), reach / 127, zero
    low, high = ops.minimum(ops.reduce(x, kind="min", axes=axes), 0), ops.maximum(ops.max_(x, axes), 0)
    scale = ops.select(high > low, (high - low) / 255, 1)
    offset = ops.clip(ops.round_half_away(-128 - low / scale), -128, 127)
    return ops.quantize(offset + x * (1 / scale), one, zero, ties_away=True), scale, offset.astype(I8)


def _signed(weights: Value) -> Value:
    """Reinterprets the weights as int8. Old converters declared them uint8."""
    return ops.as_signed(weights) if weights.dtype == U8 else weights


def _scales(grid: Grid, channels: int) -> Value:
    require(grid.scales.size in (1, channels), f"its weights have {grid.scales.size} scales for {channels} channels")
    return constant(grid.scales)


def hybrid_matmul(x: Value, weights: Value, grid: Grid, asymmetric: bool) -> Value:
    stored, scale, zero = _quantized_by_range(x, [x.rank - 1], asymmetric)
    weights = _signed(weights)
    sums = ops.batched_matmul(stored, weights)
    if asymmetric:
        sums -= zero.astype(I32) * sum_of_bytes(weights, [weights.rank - 2])
    return sums.astype(F32) * (scale * _scales(grid, static(weights.shape[-1])))


def packed_matrix(weights: Value, scales: Array) -> tuple[list[Value], int]:
    """Packs block-quantized weights as the core IR does. Also returns their number of bits."""
    require(weights.is_constant, "its block-quantized weights are not constant")
    return as_blocks(weights.array.reshape(*scales.shape, -1), scales[..., None], np.zeros((1, 1, 1), I8))


def hybrid_projection(rows: Value, weights: Value, scales: Array) -> Value:
    stored, scale, zero = _quantized_by_range(rows, [1], asymmetric=True)
    return ops.projection(stored.astype(F32) - zero.astype(F32), *packed_matrix(weights, scales)) * scale


def hybrid_conv(
    prim: AnyPrimitive, x: Value, weights: Value, grid: Grid, sliding: PaddedWindow, groups: int, asymmetric: bool
) -> Value:
    # The range includes 0 anyway, so padding changes neither the scale nor the zero point.
    stored, scale, zero = _quantized_by_range(sliding.padded(x, 0), range(1, x.rank), asymmetric)
    channels = weights.static_shape[0]
    bias, no_zero = ops.full((channels,), 0, I32), constant(0, I8)
    sums = ops.integer_conv(prim, stored, _signed(weights), bias, zero, no_zero, window=sliding.window, groups=groups)
    return sums.astype(F32) * _scales(grid, channels) * scale
