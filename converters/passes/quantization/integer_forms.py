"""Each quantized op in integer primitives, to within one step of its float result.

A form that can't promise that raises Declined, and the op goes through float instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.graph import PRIMITIVES
from converters.ir.ops import Quantization
from converters.ir.symbols import (
    product_of,
    static,
)
from converters.ir.types import F64, I8, I32, highest, lowest
from converters.passes import Declined
from converters.passes.quantization.fixed_point import multiplier_and_shift, requantized, widened


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def _bytes_only(*grids: Quantization) -> None:
    _require(all(grid.dtype == I8 for grid in grids), "it has 16-bit operands")


@dataclass(frozen=True)
class Accumulation:
    """The integer side of a convolution or matrix product. Arrays have an entry for each output channel."""

    weights: Value
    weight_zero: Array
    bias: Array
    ratio: Array  # From a sum to output steps.
    bound: Array  # Of a sum, bias included.

    def requantized(self, total: Value, output: Quantization) -> Value:
        return requantized(
            total, self.ratio[0] if (self.ratio == self.ratio[0]).all() else self.ratio, self.bound, output
        )


def accumulation(op: Value) -> Accumulation:
    (_, weight, bias), (x_grid, weight_grid), output = op.operands, op.attrs["inputs"], op.attrs["output"]
    _bytes_only(x_grid, weight_grid)
    channels, channel_axis = static(op.shape[-1]), weight.rank - 1 if op.attrs["kind"] == "matmul" else 0
    for part in (weight_grid.scale, weight_grid.zero):
        _require(
            part.size == 1 or part.size == part.shape[channel_axis], "its weights are not scaled by output channel"
        )
    scale, zero = (np.broadcast_to(part.reshape(-1), channels) for part in (weight_grid.scale, weight_grid.zero))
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
    _require(bound.max() < 2**31 and error.max() <= out_scale / 2, "its sums could overflow int32")
    slack = out_scale / 4 + np.abs(real_bias) * 2.0**-22  # A float32 bias is itself no more exact.
    _require((np.abs(real_bias - whole * unit) <= slack).all(), "its bias is finer than its sums")
    return Accumulation(weight, zero, whole.astype(I32), unit / out_scale, bound)


def _linear(op: Value) -> Value:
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


def sum_factors(op: Value) -> tuple[float, float]:
    """The weight of each operand of an add or subtract, in output steps.

    An operand so coarse that one step of it saturates the output, whatever the other holds, is capped there.
    """
    (a, b), output = op.attrs["inputs"], op.attrs["output"]
    first, second = (float(grid.scale) / float(output.scale) for grid in (a, b))
    return min(first, second * b.reach + output.reach + 1), min(second, first * a.reach + output.reach + 1)


def _sum(op: Value) -> Value:
    grids, factors = op.attrs["inputs"], sum_factors(op)
    # Both operands move to a common, much finer grid, as fine as int32 allows.
    unit = max(factor * 2.0 ** (8 * grid.dtype.itemsize - 28) for factor, grid in zip(factors, grids, strict=True))
    _require(unit <= 0.25, "its inputs are far coarser than its output")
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
    slope = factor.array.astype(F64) * float(grid.scale) / float(output.scale)
    intercept = offset.array.astype(F64) / float(output.scale)
    largest = float(np.abs(slope).max() * grid.reach + np.abs(intercept).max())
    unit = max(largest, 1) / 2**30
    _require(unit * grid.reach <= 0.5, "its factors are too large or not finite")
    total = widened(x, int(grid.zero)) * constant(np.rint(slope / unit), I32) + constant(np.rint(intercept / unit), I32)
    return requantized(total, unit, 2**30 + 2**17, output)


def table_of(op: Value) -> ops.Entries:
    """The op's own float formula, on every input that there is."""
    dtype = op.operands[0].dtype
    inputs = np.arange(lowest(dtype), highest(dtype) + 1).astype(dtype)
    return ops.Entries(op.prim.run_decomposition([inputs], op.attrs).reshape(-1))


def _lookup(op: Value) -> Value:
    return ops.table(op.operands[0], entries=table_of(op))


def _ratio(op: Value) -> float:
    return float(op.attrs["inputs"][0].scale) / float(op.attrs["output"].scale)


def _mean(op: Value) -> Value:
    (x,), (grid,) = op.operands, op.attrs["inputs"]
    count = static(x.size // op.size)
    total = ops.sum_(widened(x, int(grid.zero)), ops.core_attributes(op)["axes"])
    return requantized(total, _ratio(op) / count, count * grid.reach, op.attrs["output"])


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
        _require(counts.max() * op.attrs["output"].reach <= common / 2, "its windows are too large")
    total = total * constant(np.rint(common / counts), I32) if counts.min() < counts.max() else total
    return requantized(total, _ratio(op) / common, (common + int(counts.max()) // 2) * grid.reach, op.attrs["output"])


def _resize(op: Value) -> Value:
    """Values carry 7 bits of fraction between axes, and weights have 14."""
    (x,), (grid,), attrs = op.operands, op.attrs["inputs"], ops.core_attributes(op)
    _bytes_only(grid)
    total, gain, error = widened(x, int(grid.zero), 2**7), 1.0, 0.0
    for axis, taps in zip(attrs["axes"], attrs["taps"], strict=True):
        weights = np.rint(taps.weights * 2**14)
        spread = float(np.abs(weights).sum(0).max()) / 2**14
        error = error * spread + gain * grid.reach * float(np.abs(weights / 2**14 - taps.weights).sum(0).max()) + 2**-8
        gain *= spread
        blended = ops.apply_taps(total, axis, ops.Taps(taps.indices, weights))
        total = ops.rescale(blended, *map(constant, multiplier_and_shift(2**-14)), dtype=I32)
    _require(gain < 4 and error * _ratio(op) <= 0.5, "its output is far finer than its input")
    return requantized(total, _ratio(op) / 2**7, gain * grid.reach * 2**7 + 1, op.attrs["output"])


def _softmax(op: Value) -> Value:
    """A table gives exp(x − max) with 30 bits of fraction. Its sum is taken in two halves, to stay within int32."""
    (x,), (grid,), output, axes = op.operands, op.attrs["inputs"], op.attrs["output"], ops.core_attributes(op)["axes"]
    split = (static(product_of(x.shape[axis] for axis in axes)) - 1).bit_length()
    fraction = max(math.ceil(-math.log2(output.scale)) + 3, split)
    _require(split <= 15, "it is over more than 32,768 classes")
    _require(fraction <= 20 and 2.0 ** (fraction - 30) * output.reach <= 0.5, "its output steps are too fine")
    distances = np.arange(256**grid.dtype.itemsize)
    exponentials = constant(np.rint(np.exp(-distances * float(grid.scale)) * 2**30), I32)
    weights = ops.gather(exponentials, widened(ops.max_(x, axes), 0) - widened(x, 0), axis=0)
    high = weights >> split
    total = ops.sum_(high, axes) + (ops.sum_(weights - (high << split), axes) >> split)
    shares = weights / (total >> (fraction - split))
    return requantized(shares, 2.0**-fraction / float(output.scale), 2 ** (fraction + 1), output)


INTEGER_FORMS: dict[ops.QuantizedKind, Callable[[Value], Value]] = {
    "add": _sum,
    "affine": _affine,
    "average_pool": _average_pool,
    "conv": _linear,
    "conv_transpose": _linear,
    "matmul": _linear,
    "mean": _mean,
    "multiply": _product,
    "resize": _resize,
    "softmax": _softmax,
    "subtract": _sum,
    "unary": _lookup,
}
