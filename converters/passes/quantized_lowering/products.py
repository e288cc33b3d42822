"""Convolutions and matrix products of 8-bit operands, with sums in int32."""

from dataclasses import dataclass

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.graph import PRIMITIVES
from converters.ir.ops import Quantization
from converters.ir.types import F64, I8, I32
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import requantized


def has_wide_operands(op: Value) -> bool:
    return any(grid.dtype != I8 for grid in op.attrs["inputs"])


def channel_axis_of(op: Value) -> int:
    return op.operands[1].rank - 1 if op.attrs["kind"] == "matmul" else 0


def weight_grids(op: Value) -> tuple[Array, Array]:
    """The scale and the zero point for each output channel."""
    grid, axis = op.attrs["inputs"][1], channel_axis_of(op)
    for part in (grid.scale, grid.zero):
        decline_unless(part.size == 1 or part.size == part.shape[axis], "its weights are not scaled by output channel")
    channels = op.operands[2].static_size
    return np.broadcast_to(grid.scale.reshape(-1), channels), np.broadcast_to(grid.zero.reshape(-1), channels)


def one_if_all_equal(by_channel: Array) -> Array:
    return np.asarray(by_channel[0] if (by_channel == by_channel[0]).all() else by_channel)


@dataclass(frozen=True)
class Accumulation:
    """The integer side of a convolution or matrix product. Arrays have an entry for each output channel."""

    weights: Value
    weight_zero: Array
    bias: Array
    ratio: Array  # From a sum to output steps.
    bound: Array  # Of a sum, bias included.

    def requantized(self, total: Value, output: Quantization) -> Value:
        return requantized(total, one_if_all_equal(self.ratio), self.bound, output)


def accumulation(op: Value) -> Accumulation:
    (_, weight, bias), (x_grid, weight_grid), output = op.operands, op.attrs["inputs"], op.attrs["output"]
    decline_unless(not has_wide_operands(op), "it has 16-bit operands")
    (scale, zero), channels, channel_axis = weight_grids(op), bias.static_size, channel_axis_of(op)
    out_scale, unit = float(output.scale), float(x_grid.scale) * scale.astype(F64)
    if weight.is_constant:
        by_channel = np.moveaxis(weight.array, channel_axis, 0)
        rows = by_channel.reshape(channels, -1) - zero.astype(np.int16)[:, None]
        mass = np.abs(rows).sum(1, F64) * x_grid.reach
        unit = np.where(mass == 0, out_scale / 256, unit)  # The scale of a channel of zeros is arbitrary.
    else:
        terms = weight.shape[-2] if op.attrs["kind"] == "matmul" else weight.size // channels
        mass = np.full(channels, float(terms * weight_grid.reach * x_grid.reach))
    # A bias that saturates the output whatever the input is cut down to one that still does.
    saturating = mass * unit + (output.reach + 1) * out_scale
    real_bias = np.clip(bias.array.astype(F64), -saturating, saturating)

    # A nearly dead channel has so fine a scale that its bias fills int32. It gives up low bits of its weights,
    # which move the output by a small part of a step.
    coarser = np.exp2(np.maximum(np.frexp((np.abs(real_bias) / unit + mass + 1) / 2**31)[1], 0))
    error = np.zeros(channels)
    if weight.is_constant and coarser.max() > 1:
        rounded = np.rint(rows / coarser[:, None])
        error = np.abs(rounded * coarser[:, None] - rows).sum(1) * x_grid.reach * unit
        stored = (rounded + zero[:, None]).astype(I8).reshape(by_channel.shape)
        weight, unit = constant(np.moveaxis(stored, 0, channel_axis)), unit * coarser
        mass = np.abs(rounded).sum(1) * x_grid.reach
    whole = np.rint(real_bias / unit)
    bound = mass + np.abs(whole)
    decline_unless(bound.max() < 2**31 and error.max() <= out_scale / 2, "its sums could overflow int32")
    slack = out_scale / 4 + np.abs(real_bias) * 2.0**-22  # A float32 bias is itself no more exact.
    decline_unless((np.abs(real_bias - whole * unit) <= slack).all(), "its bias is finer than its sums")
    return Accumulation(weight, zero, whole.astype(I32), unit / out_scale, bound)


def product_of_bytes(op: Value) -> Value:
    x, kind, sums = op.operands[0], op.attrs["kind"], accumulation(op)
    zeros = constant(op.attrs["inputs"][0].zero), constant(sums.weight_zero)
    if kind == "matmul":
        total = ops.integer_matmul(x, sums.weights, *zeros) + constant(sums.bias)
    else:
        total = ops.integer_conv(
            PRIMITIVES[kind], x, sums.weights, constant(sums.bias), *zeros, **ops.core_attributes(op)
        )
    return sums.requantized(total, op.attrs["output"])


def matmul_as_conv(op: Value) -> Value:
    """A quantized product with constant weights as a 1×1 convolution, which takes the bias as an operand."""
    x, sums, window = op.operands[0], accumulation(op), ops.Window.plain((1, 1))
    image, filters = x.reshape((1, 1, -1, x.shape[-1])), sums.weights.transpose((1, 0)).reshape((-1, 1, 1, x.shape[-1]))
    zeros = constant(op.attrs["inputs"][0].zero), constant(sums.weight_zero)
    total = ops.integer_conv(ops.conv, image, filters, constant(sums.bias), *zeros, window=window, groups=1)
    return sums.requantized(total, op.attrs["output"]).reshape(op.shape)
