"""Imports quantize and dequantize, and the standard's integer operators."""

from typing import Any

import numpy as np
from onnx import TensorProto

from converters.diagnostics import Code, NodeError
from converters.formats.onnx.tensors import PACKED, dtype_of
from converters.importers.onnx.ops.linear import conv, conv_attributes
from converters.importers.onnx.ops.windows import channels_first, channels_last
from converters.importers.onnx.registry import MICROSOFT, NodeInfo, onnx_op
from converters.importers.operands import axis_in
from converters.ir import Role, Value, constant, ops
from converters.ir.symbols import (
    guard_greater,
)
from converters.ir.types import F32, I32, U8, require

_PACKED_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
}


def checked(scale: Value) -> Value:
    if scale.is_constant and (invalid := scale.array[~(np.isfinite(scale.array) & (scale.array > 0))]).size:
        hint = "Scales must be positive and finite. Calibrate again, on samples without NaN that exercise this tensor."
        raise NodeError(f"it has a scale of {invalid[0]}", hint, Code.INVALID_SCALE)
    return scale


def _apply(op: ops.Elementwise, x: Value, scale: Value, zero: Value, axis: int = 1, block_size: int = 0) -> Value:
    """Shapes the scale and the zero point so that they broadcast."""
    # Weight quantizers give a block's scale the sign of its largest element, and a block of zeros the scale 0.
    if not (block_size and op is ops.dequantize and scale.size > 1):
        checked(scale)
    if scale.size == 1 and zero.size == 1:
        return op(x, scale.reshape(()), zero.reshape(()))
    axis = axis_in(axis, x.rank)
    length = x.shape[axis]
    if not block_size:
        require({scale.size, zero.size} <= {1, length}, f"{scale.size} scales for an axis of length {length}")
        return op(x, *(part.reshape(ops.replaced([1] * x.rank, axis, -1)) for part in (scale, zero)))
    blocks = -(-length // block_size)
    require(scale.shape == ops.replaced(x.shape, axis, blocks), f"the scales do not fit blocks of {block_size}")
    whole = ops.pad_axis(x, axis, 0, blocks * block_size - length, 0)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    parts = (
        part.reshape((*before, blocks, 1, *after) if guard_greater(part.size, 1) else ()) for part in (scale, zero)
    )
    result = op(whole.reshape((*before, blocks, block_size, *after)), *parts)
    return ops.along(result.reshape(whole.shape), axis, slice(length))


def dequantized(x: Value, scale: Value, zero: Value | None, axis: int = 1, block_size: int = 0) -> Value:
    return _apply(ops.dequantize, x, scale, constant(0, x.dtype) if zero is None else zero, axis, block_size)


def quantized(x: Value, scale: Value, zero: Value) -> Value:
    return _apply(ops.quantize, x, scale.astype(x.dtype), zero)


@onnx_op("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear", role=Role.QUANTIZE)
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    node: NodeInfo,
) -> Value:
    stored_as = output_dtype or (TensorProto.UINT8 if zero is None else node.stored_types[2])
    zero = constant(0, PACKED.get(stored_as) or dtype_of(stored_as)) if zero is None else zero
    working = dtype_of(precision) if precision else scale.dtype if x.dtype == scale.dtype else F32
    result = _apply(ops.quantize, x.astype(working), scale.astype(working), zero, axis, block_size)
    return ops.clip(result, *_PACKED_RANGES.get(stored_as, ()))


@onnx_op("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear", role=Role.DEQUANTIZE)
def dequantize_linear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    return dequantized(x, scale.astype(dtype_of(output_dtype)) if output_dtype else scale, zero, axis, block_size)


@onnx_op("DynamicQuantizeLinear", role=Role.QUANTIZE)
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    axes = range(x.rank)
    low = ops.minimum(ops.reduce(x, kind="min", axes=axes), 0).reshape(())
    high = ops.maximum(ops.max_(x, axes), 0).reshape(())
    scale = ops.select(ops.equal(low, high), 1, (high - low) / 255)
    zero = ops.quantize(-low, scale, constant(0, U8))
    return ops.quantize(x, scale, zero), scale, zero


def _zero_of(x: Value, zero: Value | None) -> Value:
    require(ops.is_byte(x.dtype), f"it takes int8 or uint8, got {x.dtype}")
    return constant(0, x.dtype) if zero is None else zero.reshape(()) if zero.size == 1 else zero


def _by_row(part: Value) -> Value:
    return part.reshape((-1, 1)) if part.rank == 1 and guard_greater(part.size, 1) else part


@onnx_op("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    rows, columns = a.reshape((1, -1)) if a.rank == 1 else a, b.reshape((-1, 1)) if b.rank == 1 else b
    product = ops.integer_matmul(rows, columns, _by_row(_zero_of(a, a_zero)), _zero_of(b, b_zero))
    return product.reshape((*product.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


@onnx_op("ConvInteger", like=conv_attributes)
def conv_integer(
    x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None, **attributes: Any
) -> Value:
    sliding, groups = conv_attributes(x, weight, **attributes)
    zeros = _zero_of(x, x_zero).reshape(()), _zero_of(weight, weight_zero)
    operands = sliding.padded(channels_last(x), zeros[0]), channels_last(weight), ops.full(weight.shape[:1], 0, I32)
    return channels_first(ops.integer_conv(ops.conv, *operands, *zeros, window=sliding.window, groups=groups))


def real_bias(bias: Value, x_scale: Value, weight_scale: Value) -> Value:
    """Dequantizes an int32 bias, whose scale is the product of the input's and the weights' scales."""
    return bias.astype(F32) * (x_scale.reshape(()) * weight_scale.reshape((-1,)))


@onnx_op("QLinearConv", like=conv_attributes)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    reals = dequantized(x, x_scale, x_zero), dequantized(weight, weight_scale, weight_zero, axis=0)
    return quantized(
        conv(*reals, None if bias is None else real_bias(bias, x_scale, weight_scale), **attributes), scale, zero
    )


@onnx_op("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    def real(x: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (part.reshape(()) if part.size == 1 else part for part in (checked(scale).astype(F32), zero))
        return ops.dequantize(x, scale, zero)

    return quantized(
        ops.batched_matmul(real(a, _by_row(a_scale), _by_row(a_zero)), real(b, b_scale, b_zero)), scale, zero
    )
