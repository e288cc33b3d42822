"""Imports convolutions and matrix products: in float, with quantized weights, and in integers."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType as TensorTypes

from converters.diagnostics import NodeError
from converters.formats.tflite.tensors import Grid
from converters.importers.builders.windows import PaddedWindow
from converters.importers.operands import dims
from converters.importers.tflite.grids import rescaled, scaled, scaled_as_by_float
from converters.importers.tflite.node import Node, quantized_op, real_op
from converters.importers.tflite.ops.common import activated, window_over
from converters.importers.tflite.ops.hybrid import hybrid_conv, hybrid_matmul, hybrid_projection
from converters.ir import AnyPrimitive, Array, DType, Shape, Value, ops
from converters.ir.symbols import is_symbolic, static
from converters.ir.types import F64, I8, I16, I32, I64, U8, is_float, require

_POINT = ops.Window.plain((1, 1))


def _bias_for(weights: Value, bias: Value | None, dtype: DType) -> Value:
    channels = weights.shape[:1]
    return ops.full(channels, 0, dtype) if bias is None else bias.reshape(channels).astype(dtype)


def integer_sums(
    prim: AnyPrimitive,
    x: Value,
    weights: Value,
    bias: Value | None,
    zeros: Sequence[int],
    window: ops.Window,
    groups: int,
) -> Value:
    require(weights.dtype == I8, f"its weights are {weights.dtype}, not bytes")
    require(x.dtype == I8 or not any(zeros), "16-bit activations take no zero points")
    added = _bias_for(weights, bias, I64 if x.dtype == I16 else I32)
    return prim(x, weights, added, window=window, groups=groups, zeros=zeros)


def dense_sums(rows: Value, weights: Value, bias: Value | None, zeros: Sequence[int]) -> Value:
    """Returns a dense layer's accumulators, as [1, 1, rows, outputs].

    It becomes a convolution, since NPUs keep weights compressed only for those.
    """
    require(weights.rank == 2, f"its weights have rank {weights.rank}, not 2")
    depth = weights.shape[1]
    image, filters = rows.reshape((1, 1, -1, depth)), weights.reshape((-1, 1, 1, depth))
    return integer_sums(ops.conv, image, filters, bias, zeros, _POINT, 1)


def _ratios(x: Grid, weights: Grid, output: Grid, channels: int) -> Array:
    fits = weights.scales.size in (1, channels)
    require(fits, f"its weights have {weights.scales.size} scales for {channels} channels")
    return np.asarray(x.scale * weights.scales.astype(F64) / output.scale)


def _convolved(
    prim: AnyPrimitive,
    x: Value,
    weights: Value,
    bias: Value | None,
    sliding: PaddedWindow,
    node: Node,
    activation: int,
    bias_type: int = 0,
) -> Value:
    """Builds a convolution of any type. `weights` is [outputs, *kernel, inputs of one group]."""
    require(weights.shape[-1] != 0, "its weights are empty")
    window, groups = sliding.window, static(x.shape[-1]) // weights.static_shape[-1]
    if is_float(weights.dtype):
        result = prim(sliding.padded(x, 0), weights, _bias_for(weights, bias, x.dtype), window=window, groups=groups)
        return activated(result, activation)
    filters = node.grid(1)
    if is_float(x.dtype):
        asymmetric = node.name != "CONV_2D" or groups > 1 or len(set(filters.scales)) > 1
        result = hybrid_conv(prim, x, weights, filters, sliding, groups, asymmetric)
        return activated(result + _bias_for(weights, bias, x.dtype), activation)

    data, output = node.grid(2 if prim is ops.conv_transpose else 0), node.output
    is_old = node.stated.dtype == U8  # Only the uint8 kernels subtract the weights' zero point.
    zeros = data.zero, filters.zero if is_old else 0
    sums = integer_sums(prim, sliding.padded(x, data.zero), weights, bias, zeros, window, groups)
    if sums.dtype == I64 and bias_type == TensorTypes.INT32:
        sums = rescaled(sums, np.asarray(1 << 14), np.asarray(14), I32, (0, 0), twice=False)
    ratio = _ratios(data, filters, output, weights.static_shape[0])
    return activated(scaled(sums, ratio, onto=output), activation, output)


@real_op("CONV_2D", "DEPTHWISE_CONV_2D")
@quantized_op("CONV_2D", "DEPTHWISE_CONV_2D")
def conv_2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    depth_multiplier: int = 0,
    fused_activation_function: int = 0,
    quantized_bias_type: int = 0,
    node: Node,
) -> Value:
    require(x.rank == weights.rank == 4, "its input and its weights must have rank 4")
    if node.name == "DEPTHWISE_CONV_2D":  # Depthwise weights are [1, height, width, outputs].
        weights = weights.transpose((3, 1, 2, 0))
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    window = window_over(x.shape[1:-1], weights.static_shape[1:-1], strides, padding, dilations)
    return _convolved(ops.conv, x, weights, bias, window, node, fused_activation_function, quantized_bias_type)


def _transposed(
    x: Value,
    weights: Value,
    bias: Value | None,
    forward: PaddedWindow,
    space: Shape,
    node: Node,
    activation: int,
    bias_type: int = 0,
) -> Value:
    """Builds the transpose of the convolution `forward` over `space`, which crops where that convolution pads."""
    window, starts = forward.window, [before for before, _ in forward.pads]
    axes = zip(x.shape[1:-1], window.strides, window.extents, starts, space, strict=True)
    crops = tuple((before, (n - 1) * stride + extent - before - size) for n, stride, extent, before, size in axes)
    is_open = is_symbolic(crops)  # Then the result is computed one stride longer than any can be, and sliced.
    sliding = PaddedWindow.of(window, [(0, -stride) for stride in window.strides] if is_open else crops)
    result = _convolved(ops.conv_transpose, x, weights, bias, sliding, node, activation, bias_type)
    if not is_open:
        return result
    sizes = result.shape[0], *space, result.shape[-1]
    return ops.slice_(result, starts=(0, *starts, 0), sizes=sizes, strides=[1] * x.rank)


@real_op("TRANSPOSE_CONV")
@quantized_op("TRANSPOSE_CONV")
def transpose_conv(
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    fused_activation_function: int = 0,
    quantized_bias_type: int = 0,
    node: Node,
) -> Value:
    require(x.rank == weights.rank == 4, "its input and its weights must have rank 4")
    space = tuple(dims(shape, "output shape")[1:-1])
    forward = window_over(space, weights.static_shape[1:-1], (stride_h, stride_w), padding)
    return _transposed(x, weights, bias, forward, space, node, fused_activation_function, quantized_bias_type)


@real_op("CONV_3D", "CONV_3D_TRANSPOSE")
def conv_3d(
    first: Value,
    weights: Value,
    *others: Value | None,
    padding: int = 0,
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: int = 0,
    node: Node,
) -> Value:
    """Takes weights [*kernel, inputs, outputs], or for the transposed form [*kernel, outputs, inputs]."""
    require(weights.rank == 5, "its weights must have rank 5")
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    kernel, (third, fourth, *_) = weights.static_shape[:3], (*others, None, None)
    if node.name == "CONV_3D":
        window = window_over(first.shape[1:-1], kernel, strides, padding, dilations)
        return _convolved(ops.conv, first, ops.move_axis(weights, 4, 0), third, window, node, fused_activation_function)
    require(third is not None and third.rank == 5, "its input must have rank 5")
    assert third is not None
    space = tuple(dims(first, "output shape")[1:-1])
    forward = window_over(space, kernel, strides, padding, dilations)
    return _transposed(third, ops.move_axis(weights, 3, 0), fourth, forward, space, node, fused_activation_function)


def dense(rows: Value, weights: Value, grid: Grid | None, asymmetric: bool) -> Value:
    """Multiplies float rows by weights [outputs, inputs], which may be quantized."""
    require(weights.rank == 2, f"its weights have rank {weights.rank}, not 2")
    columns = weights.transpose((1, 0))
    return hybrid_matmul(rows, columns, grid, asymmetric) if grid else ops.matmul(rows, columns.astype(rows.dtype))


@real_op("FULLY_CONNECTED")
@quantized_op("FULLY_CONNECTED")
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: int = 0,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
    quantized_bias_type: int = 0,
    node: Node,
) -> Value:
    require(weights.rank == 2, f"its weights have rank {weights.rank}, not 2")
    outputs, depth = weights.static_shape
    rows, shape = x.reshape((-1, depth)), (*x.shape[:-1], outputs) if keep_num_dims else (-1, outputs)
    if is_float(x.dtype):
        if node.block_scales is None:
            result = dense(rows, weights, node.input_grids[1], asymmetric_quantize_inputs)
        else:
            result = hybrid_projection(rows, weights, node.block_scales)
        return activated(result + _bias_for(weights, bias, x.dtype), fused_activation_function).reshape(shape)
    data, filters, output = node.grid(0), node.grid(1), node.output
    sums = dense_sums(rows, weights, bias, (data.zero, filters.zero))
    result = scaled_as_by_float(sums, _ratios(data, filters, output, outputs), output)
    return activated(result, fused_activation_function, output).reshape(shape)


@real_op("BATCH_MATMUL")
@quantized_op("BATCH_MATMUL")
def batch_matmul(
    a: Value,
    b: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> Value:
    require(min(a.rank, b.rank) >= 2, "its operands must be matrices")
    a, b = ops.move_axis(a, -1, -2) if adj_x else a, ops.move_axis(b, -1, -2) if adj_y else b
    if is_float(b.dtype):
        return ops.batched_matmul(a, b)
    if is_float(a.dtype):
        return hybrid_matmul(a, b, node.grid(1), asymmetric_quantize_inputs)
    if node.grid(1).scales.size > 1:
        hint = "Quantize these weights with one scale, or export the layer as FULLY_CONNECTED."
        raise NodeError("its weights have a scale for each channel, which LiteRT's kernel does not read", hint)
    if a.dtype == I16:
        batch = ops.common_shape(a.shape[:-2], b.shape[:-2])
        sums = ops.matmul(*(ops.broadcast_to(x, (*batch, *x.shape[-2:])).astype(I64) for x in (a, b)))
    else:
        sums = ops.batched_matmul(a, b, (node.grid(0).zero, node.grid(1).zero))
    if node.stated.dtype == I32:
        return sums
    return scaled(sums, node.grid(0).scale * node.grid(1).scale / node.output.scale, onto=node.output)
