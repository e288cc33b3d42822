"""Imports ONNX Runtime's quantized operators as dequantize → float operator → quantize, which is fused later."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from converters.importers.onnx.ops import activations, linear, pooling, shapes
from converters.importers.onnx.ops.quantization import dequantized, quantized, real_bias
from converters.importers.onnx.ops.windows import channels_first
from converters.importers.onnx.registry import MICROSOFT, NodeInfo, onnx_op
from converters.ir import Value, constant, ops

Zero = Value | None


def _requantized(y: Value, scale: Value, zero: Zero, like: Value) -> Value:
    return quantized(y, scale, constant(0, like.dtype) if zero is None else zero)


def _register_binary(name: str, op: Callable[[Value, Value], Value]) -> None:
    @onnx_op(name, domain=MICROSOFT)
    def binary(
        a: Value, a_scale: Value, a_zero: Zero, b: Value, b_scale: Value, b_zero: Zero, scale: Value, zero: Zero = None
    ) -> Value:
        return _requantized(op(dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero)), scale, zero, a)


def _register_unary(name: str, op: Callable[..., Value]) -> None:
    @onnx_op(name, domain=MICROSOFT, like=op)
    def unary(
        x: Value,
        x_scale: Value,
        x_zero: Zero,
        scale: Value,
        zero: Zero = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        real = dequantized(x, x_scale, x_zero)
        y = ops.move_axis(op(channels_first(real), **attributes), 1, -1) if channels_last else op(real, **attributes)
        return _requantized(y, scale, zero, x)


def _softmax(x: Value, *, axis: int = -1, opset: int, node: NodeInfo) -> Value:
    return activations.softmax(x, axis=axis, node=replace(node, opset=opset))


_register_binary("QLinearAdd", ops.add)
_register_binary("QLinearMul", ops.multiply)
_register_unary("QLinearAveragePool", pooling.average_pool)
_register_unary("QLinearGlobalAveragePool", pooling.global_average_pool)
_register_unary("QLinearLeakyRelu", activations.leaky_relu)
_register_unary("QLinearSigmoid", lambda x: ops.sigmoid(x))
_register_unary("QLinearSoftmax", _softmax)


@onnx_op("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    parts = [dequantized(*part) for part in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
    return quantized(shapes.concat(*parts, axis=axis), scale, zero)


@onnx_op("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    reals = dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero)
    return ops.select(condition, *(quantized(real, scale, zero) for real in reals))


@onnx_op("QGemm", domain=MICROSOFT)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Zero,
    b: Value,
    b_scale: Value,
    b_zero: Zero,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Returns a float result if there is no output scale."""
    a_scale = a_scale * (abs(alpha) or 1)  # This leaves no op between the product and its quantize.
    reals = dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero, axis=0 if transB else 1)
    y = linear.gemm(*reals, None if bias is None else real_bias(bias, a_scale, b_scale), transA=transA, transB=transB)
    y = y * ((alpha > 0) - (alpha < 0))
    return y if scale is None else _requantized(y, scale, zero, a)
