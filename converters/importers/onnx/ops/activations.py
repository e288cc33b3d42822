"""Imports activations. Any other activation comes from its function body in the ONNX standard."""

import numpy as np

from converters.diagnostics import NodeError
from converters.importers.onnx.registry import NodeInfo, onnx_op
from converters.importers.operands import axis_in, known, one_of
from converters.ir import Value, ops
from converters.ir.builder import uniform_value
from converters.ir.symbols import product_of
from converters.ir.types import BOOL

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@onnx_op("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@onnx_op("Clip")
def clip_by_attributes(x: Value, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Value:
    return ops.clip(x, min, max)


@onnx_op("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if all(bound is None or (bound.is_constant and uniform_value(bound) is not None) for bound in (low, high)):
        return ops.clip(x, *(None if bound is None else uniform_value(bound) for bound in (low, high)))
    x = x if low is None else ops.maximum(x, low.reshape(()))
    return x if high is None else ops.minimum(x, high.reshape(()))


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.select(x < 0, alpha * x, x)


@onnx_op("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.select(x < 0, slope * x, x)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.select(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.select(x < 0, alpha * ops.expm1(x), x)


@onnx_op("Selu")
def selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return gamma * elu(x, alpha=alpha)


@onnx_op("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.relu(x) + ops.minimum(alpha * ops.expm1(x / alpha), 0)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(alpha * x + beta, 0, 1)


@onnx_op("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Softplus")
def softplus(x: Value) -> Value:
    return ops.relu(x) + ops.log1p(ops.exp(-abs(x)))


@onnx_op("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@onnx_op("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    one_of("approximate", approximate, "none", "tanh")
    return ops.gelu(x, approximate=approximate == "tanh")


def _class_axes(x: Value, axis: int | None, opset: int) -> list[int]:
    """Returns the axes that a softmax normalizes. Before opset 13 those are all the axes from `axis` on."""
    if opset < 13:
        return list(range(axis_in(1 if axis is None else axis, x.rank), x.rank))
    return [axis_in(-1 if axis is None else axis, x.rank)]


@onnx_op("Softmax")
def softmax(x: Value, *, axis: int | None = None, node: NodeInfo) -> Value:
    return ops.softmax(x, axes=_class_axes(x, axis, node.opset))


@onnx_op("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, node: NodeInfo) -> Value:
    axes = _class_axes(x, axis, node.opset)

    def formula(x: Value) -> Value:
        shifted = x - ops.max_(x, axes)
        return shifted - ops.log(ops.sum_(ops.exp(shifted), axes))

    return ops.in_float32(formula, x)


@onnx_op("Hardmax")
def hardmax(x: Value, *, axis: int | None = None, node: NodeInfo) -> Value:
    axes = _class_axes(x, axis, node.opset)
    rows = x.reshape((product_of(x.shape[: axes[0]]), -1, product_of(x.shape[axes[-1] + 1 :])))
    return ops.equal(ops.argmax(rows, axis=1), ops.iota(rows.shape, 1)).astype(x.dtype).reshape(x.shape)


@onnx_op("Dropout")
def dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    node: NodeInfo,
) -> tuple[Value, Value]:
    is_training = training is not None and known(training, "training_mode").any()
    if is_training and (rate is None or known(rate, "ratio").any()):
        raise NodeError("in training mode its result is random", "Export the model in evaluation mode.")
    return x, ops.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)
