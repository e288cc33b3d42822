"""Imports pools and local normalizations."""

from typing import Any

from converters.importers.builders.windows import PaddedWindow
from converters.importers.tflite.fixed_point import inverse_root, multiply_by
from converters.importers.tflite.grids import centered, saturated
from converters.importers.tflite.node import Node, quantized_op, real_op
from converters.importers.tflite.ops.common import activated, window_over
from converters.ir import Value, ops
from converters.ir.symbols import is_symbolic, static
from converters.ir.types import I32, U8, require


def _window(
    x: Value, *, padding: int = 0, stride_h: int = 0, stride_w: int = 0, filter_height: int = 0, filter_width: int = 0
) -> PaddedWindow:
    return window_over(x.shape[1:-1], (filter_height, filter_width), (stride_h, stride_w), padding)


@real_op("MAX_POOL_2D", like=_window)
@quantized_op("MAX_POOL_2D", like=_window)
def max_pool(x: Value, *, fused_activation_function: int = 0, node: Node, **window: Any) -> Value:
    grid = node.output_grid if node.input_grids[0] else None  # A quantized pool may be given dequantized values.
    return activated(_window(x, **window).pool(x, "max"), fused_activation_function, grid)


@real_op("AVERAGE_POOL_2D", like=_window)
def average_pool(x: Value, *, fused_activation_function: int = 0, **window: Any) -> Value:
    return activated(_window(x, **window).average(x), fused_activation_function)


@quantized_op("AVERAGE_POOL_2D", like=_window)
def integer_average_pool(x: Value, *, fused_activation_function: int = 0, node: Node, **window: Any) -> Value:
    """Averages the stored integers, and rounds ties away from a stored 0."""
    origin, sliding = -128 if node.stated.dtype == U8 else 0, _window(x, **window)
    if is_symbolic(space := x.shape[1:-1]):
        total, count = sliding.pool(x.astype(I32) - origin, "sum"), sliding.counts(space)
        result = ((total + ops.select(total > 0, count >> 1, -(count >> 1))) / count + origin).astype(x.dtype)
    else:
        result = ops.integer_average_pool(x, window=sliding.window, zeros=(origin, origin))
    return activated(result, fused_activation_function, node.output)


@real_op("L2_POOL_2D", like=_window)
def l2_pool(x: Value, *, fused_activation_function: int = 0, **window: Any) -> Value:
    return activated(ops.sqrt(_window(x, **window).average(x * x)), fused_activation_function)


@real_op("L2_NORMALIZATION")
def l2_normalization(x: Value) -> Value:
    return x / ops.maximum(ops.sqrt(ops.sum_(x * x, [x.rank - 1])), 1e-6)


@quantized_op("L2_NORMALIZATION")
def integer_l2_normalization(x: Value, *, node: Node) -> Value:
    """Returns a result with 7 fraction bits."""
    steps = centered(x, node.grid())
    multiplier, shift = inverse_root(ops.sum_(steps * steps, [x.rank - 1]))
    if node.stated.dtype == U8:
        return saturated(multiply_by(steps << 7, multiplier, shift), node.output)
    return saturated(multiply_by(steps, multiplier, shift - 7), node.output)


@real_op("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    x: Value, *, radius: int = 0, bias: float = 0, alpha: float = 0, beta: float = 0
) -> Value:
    require(radius >= 0 and x.rank, "its radius is negative, or its input a scalar")
    reach = min(radius, static(x.shape[-1]))
    window = ops.Window((2 * reach + 1,), (1,), (1,), ((reach, reach),))
    squares = ops.pool((x * x).reshape((-1, x.shape[-1], 1)), kind="sum", window=window).reshape(x.shape)
    return x * ops.power(bias + alpha * squares, -beta)
