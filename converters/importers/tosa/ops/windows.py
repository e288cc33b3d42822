"""Imports matrix products, convolutions, pools and resizing."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from converters.importers.builders.resize import take_nearest
from converters.importers.mlir.walker import MlirNode
from converters.importers.tosa.ops.elementwise import extreme_of
from converters.importers.tosa.ops.table import known_ints, tosa_op, zero_points
from converters.ir import Value, ops
from converters.ir.symbols import static
from converters.ir.types import I16, is_float, require

Ints = Sequence[int]


def _window(sizes: Ints, stride: Ints, pad: Ints, dilation: Ints | None = None) -> ops.Window:
    require(sizes and len(pad) == 2 * len(sizes), f"{len(pad)} pads for a {len(sizes)}-D window")
    pads = tuple(zip(pad[::2], pad[1::2], strict=True))
    return ops.Window(tuple(sizes), tuple(stride), tuple(dilation or [1] * len(sizes)), pads)


def _factors(a: Value, b: Value, node: MlirNode) -> tuple[Value, Value]:
    """Converts the factors to the accumulator's type: float16 may accumulate in float32, and int16 in int48."""
    return (a, b) if ops.is_byte(b.dtype) else (a.astype(node.dtype), b.astype(node.dtype))


@tosa_op("matmul")
def matmul(a: Value, b: Value, a_zero: Value, b_zero: Value, *, node: MlirNode) -> Value:
    return ops.batched_matmul(*_factors(a, b, node), zero_points(a_zero, b_zero))


@tosa_op("conv2d", "conv3d", "depthwise_conv2d")
def convolution(
    x: Value,
    weight: Value,
    bias: Value,
    x_zero: Value,
    weight_zero: Value,
    *,
    pad: Ints,
    stride: Ints,
    dilation: Ints,
    acc_type: str,
    local_bound: bool = False,
    node: MlirNode,
) -> Value:
    (x, weight), groups = _factors(x, weight, node), 1
    if node.operation.name == "tosa.depthwise_conv2d":  # The weights are [height, width, channels, multiplier].
        weight, groups = ops.move_axis(weight.reshape((*weight.static_shape[:2], -1, 1)), 2, 0), static(x.shape[-1])
    window, bias = (
        _window(weight.static_shape[1:-1], stride, pad, dilation),
        ops.broadcast(bias, shape=weight.static_shape[:1]),
    )
    return ops.conv(x, weight, bias, window=window, groups=groups, zeros=zero_points(x_zero, weight_zero))


@tosa_op("transpose_conv2d")
def transpose_conv2d(
    x: Value,
    weight: Value,
    bias: Value,
    x_zero: Value,
    weight_zero: Value,
    *,
    out_pad: Ints,
    stride: Ints,
    acc_type: str,
    local_bound: bool = False,
    node: MlirNode,
) -> Value:
    window = _window(weight.static_shape[1:-1], stride, [-amount for amount in out_pad])
    bias = ops.broadcast(bias, shape=weight.shape[:1])
    return ops.conv_transpose(
        *_factors(x, weight, node), bias, window=window, groups=1, zeros=zero_points(x_zero, weight_zero)
    )


@tosa_op("max_pool2d")
def max_pool2d(x: Value, *, kernel: Ints, stride: Ints, pad: Ints, nan_mode: str = "PROPAGATE") -> Value:
    return extreme_of(x, partial(ops.pool, kind="max", window=_window(kernel, stride, pad)), "max", nan_mode)


@tosa_op("avg_pool2d")
def avg_pool2d(
    x: Value, x_zero: Value, y_zero: Value, *, kernel: Ints, stride: Ints, pad: Ints, acc_type: str
) -> Value:
    window = _window(kernel, stride, pad)
    if is_float(x.dtype):
        return ops.average_pool(x, window=window)
    return ops.integer_average_pool(x, window=window, zeros=zero_points(x_zero, y_zero))


@tosa_op("resize")
def resize(x: Value, scale: Value, offset: Value, border: Value, *, mode: str, node: MlirNode) -> Value:
    """Resizes an image. Interpolated integers are not divided, so they come out times both scale numerators."""
    require(mode in ("BILINEAR", "NEAREST_NEIGHBOR", "NEAREST"), f"mode is {mode}")
    require(x.rank == 4, "its input does not have rank 4")
    factors, taps = known_ints(scale, "scale", 4), []
    for axis, up, down, start, extra in zip(
        (1, 2),
        factors[::2],
        factors[1::2],
        known_ints(offset, "offset", 2),
        known_ints(border, "border", 2),
        strict=True,
    ):
        last = static(x.shape[axis]) - 1
        require(0 < up <= 2048 and down > 0, f"it can't scale by {up}/{down}")
        linear = ops.Taps.linear(ops.Sampling(up, down, start), (last * up - start + extra) // down + 1, last + 1)
        if mode != "BILINEAR":
            x = take_nearest(x, axis, np.choose(2 * linear.weights[1] >= up, linear.indices))
        taps.append(ops.Taps(linear.indices, linear.weights / up) if is_float(x.dtype) else linear)
    if mode == "BILINEAR" and x.dtype == I16:
        return ops.apply_taps(ops.apply_taps(x.astype(node.dtype), 1, taps[0]), 2, taps[1])
    return ops.resize(x, axes=[1, 2], taps=taps) if mode == "BILINEAR" else x
