"""Finds the accumulator of a fused quantized convolution or matmul, and lowers the 8-bit ones to integer primitives."""

from dataclasses import dataclass, replace

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.types import F64, I8, I32
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import requantized
from converters.passes.quantized_lowering.layers import LayerForm


def has_wide_operands(op: Value) -> bool:
    return any(grid.dtype != I8 for grid in op.attrs["inputs"])


def one_if_all_equal(by_channel: Array) -> Array:
    return np.asarray(by_channel[0] if (by_channel == by_channel[0]).all() else by_channel)


def accumulator_range(op: Value, form: LayerForm, reads_weights: bool = True) -> tuple[Array, Array]:
    """Returns the accumulator's scale, and a bound on its magnitude before the bias, for each output channel."""
    weights, (x_grid, weight_grid), shape = op.operands[1], op.attrs["inputs"], form.weight_zero.shape
    unit = np.broadcast_to(float(x_grid.scale) * weight_grid.scale.reshape(-1).astype(F64), shape)
    if not (reads_weights and weights.is_constant):
        return unit, np.full(shape, float(form.depth(weights) * weight_grid.reach * x_grid.reach))
    mass = np.abs(form.centered_rows(weights)).sum(1, F64) * x_grid.reach
    return np.where(mass == 0, float(op.attrs["output"].scale) / 256, unit), mass  # Any scale fits all-zero weights.


def _clipped_bias(op: Value, unit: Array, mass: Array) -> Array:
    """Returns the float bias. A bias that saturates the output for any input is cut to a small one that still does."""
    saturating = mass * unit + (op.attrs["output"].reach + 1) * float(op.attrs["output"].scale)
    return np.asarray(np.clip(op.operands[2].array.astype(F64), -saturating, saturating))


def whole_bias(op: Value, unit: Array, mass: Array, coarser: Array | int = 1) -> Array:
    """Returns the bias in whole steps of the scale `unit × coarser`. Raises Declined if rounding it would show."""
    real, step = _clipped_bias(op, unit, mass), unit * coarser
    whole = np.rint(real / step)
    slack = float(op.attrs["output"].scale) / 4 + np.abs(real) * 2.0**-22  # A float32 bias is itself no more exact.
    decline_unless((np.abs(real - whole * step) <= slack).all(), "its accumulator's scale is too coarse for its bias")
    return np.asarray(whole)


@dataclass(frozen=True)
class Accumulation:
    """The integer side of a fused 8-bit layer. The arrays have an entry for each output channel."""

    form: LayerForm
    weights: Value
    bias: Array
    ratio: Array  # The accumulator's scale, divided by the output's.
    bound: Array  # The accumulator's largest magnitude, bias included.

    def lowered(self, x: Value, output: ops.Quantization) -> Value:
        total = self.form.accumulator(x, self.weights, constant(self.bias))
        return requantized(total, one_if_all_equal(self.ratio), self.bound, output)


def accumulation(op: Value) -> Accumulation:
    decline_unless(not has_wide_operands(op), "it has 16-bit operands")
    weights, form, out_scale = op.operands[1], LayerForm.of(op), float(op.attrs["output"].scale)
    (unit, mass), reach = accumulator_range(op, form), op.attrs["inputs"][0].reach

    # A nearly dead channel has so fine a scale that its bias fills int32. Its weights then give up their low bits,
    # which moves the output by a small part of a step.
    excess = np.frexp((np.abs(_clipped_bias(op, unit, mass)) / unit + mass + 1) / 2**31)[1]
    coarser, kept_mass, error = np.exp2(np.maximum(excess, 0) * weights.is_constant, dtype=F64), mass, 0.0
    if coarser.max() > 1:
        rounded = np.rint((rows := form.centered_rows(weights)) / coarser[:, None])
        error = (np.abs(rounded * coarser[:, None] - rows).sum(1) * reach * unit).max()
        by_channel = np.moveaxis(weights.array, form.channel_axis, 0).shape
        stored = (rounded + form.weight_zero[:, None]).astype(I8).reshape(by_channel)
        weights, kept_mass = constant(np.moveaxis(stored, 0, form.channel_axis)), np.abs(rounded).sum(1) * reach
    bias = whole_bias(op, unit, mass, coarser)
    bound = kept_mass + np.abs(bias)
    decline_unless(bound.max() < 2**31 and error <= out_scale / 2, "its accumulator could overflow int32")
    return Accumulation(form, weights, bias.astype(I32), unit * coarser / out_scale, bound)


def matmul_as_conv(op: Value) -> Value:
    """Lowers a quantized matmul with constant weights to a 1×1 convolution, which takes the bias as an operand."""
    x, sums = op.operands[0], accumulation(op)
    image, filters = x.reshape((1, 1, -1, x.shape[-1])), sums.weights.transpose((1, 0)).reshape((-1, 1, 1, x.shape[-1]))
    form = replace(sums.form, kind="conv", window=ops.Window.plain((1, 1)))
    return replace(sums, form=form, weights=filters).lowered(image, op.attrs["output"]).reshape(op.shape)
