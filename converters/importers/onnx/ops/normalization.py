"""Imports normalization layers."""

from converters.diagnostics import NodeError
from converters.formats.onnx.tensors import dtype_of
from converters.importers.onnx.registry import MICROSOFT, NodeInfo, onnx_op
from converters.importers.operands import axis_in, one_of
from converters.ir import Value, ops
from converters.ir.types import F16, F32, require


def _per_channel(vector: Value, x: Value) -> Value:
    return vector.reshape((-1,) + (1,) * (x.rank - 2))


@onnx_op("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: NodeInfo,
) -> list[Value]:
    if node.opset < 14 and any(node.outputs[1:]):
        raise NodeError("its training outputs are not supported", "Export the model in evaluation mode.")
    working = F32 if x.dtype == F16 else x.dtype
    wide, running = x.astype(working), []
    if training_mode:
        axes = [axis for axis in range(x.rank) if axis != 1]
        deviation = wide - ops.mean(wide, axes=axes)
        current = [ops.mean(term, axes=axes).reshape((-1,)) for term in (wide, deviation * deviation)]
        pairs = zip((mean, variance), current, strict=True)
        running = [old * momentum + new.astype(old.dtype) * (1 - momentum) for old, new in pairs]
        mean, variance = current
    factor = scale.astype(working) * ops.rsqrt(variance.astype(working) + epsilon)
    offset = bias.astype(working) - mean.astype(working) * factor
    if spatial:
        factor, offset = _per_channel(factor, x), _per_channel(offset, x)
    return [(wide * factor + offset).astype(x.dtype), *running]


@onnx_op("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return ops.layer_norm(x, axes=range(2, x.rank), epsilon=epsilon) * _per_channel(scale, x) + _per_channel(bias, x)


@onnx_op("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: NodeInfo,
) -> Value:
    groups = ops.layer_norm(x.reshape((x.shape[0], num_groups, -1)), axes=[2], epsilon=epsilon)
    affine = groups if node.opset < 21 else groups.reshape(x.shape)  # Opset 21 went from per group to per channel.
    return (affine * _per_channel(scale, affine) + _per_channel(bias, affine)).reshape(x.shape)


@onnx_op("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Value, gamma: Value, beta: Value, *, activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Value:
    require(x.rank == 4 and activation in (0, 1), "it takes a tensor of rank 4, and no activation but SiLU")
    first = x.transpose((0, 3, 1, 2)) if channels_last else x
    require(groups > 0 and first.shape[1] % groups == 0, f"{first.shape[1]} channels do not form {groups} groups")
    y = ops.layer_norm(first.reshape((x.shape[0], groups, -1)), axes=[2], epsilon=epsilon).reshape(first.shape)
    y = y * _per_channel(gamma.astype(x.dtype), y) + _per_channel(beta.astype(x.dtype), y)
    y = y * ops.sigmoid(y) if activation else y
    return y.transpose((0, 2, 3, 1)) if channels_last else y


@onnx_op("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = range(axis_in(axis, x.rank), x.rank)
    y = ops.layer_norm(x, axes=axes, epsilon=epsilon) * scale
    stashed = x.astype(dtype_of(stash_type))
    mean = ops.mean(stashed, axes=axes)
    inverse_deviation = ops.rsqrt(ops.mean((stashed - mean) * (stashed - mean), axes=axes) + epsilon)
    return [y if bias is None else y + bias, mean, inverse_deviation]


@onnx_op("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    one_of("p", p, 1, 2)
    axes = [axis_in(axis, x.rank)]

    def formula(x: Value) -> Value:
        norm = ops.sum_(abs(x), axes) if p == 1 else ops.sqrt(ops.sum_(x * x, axes))
        return ops.select(ops.equal(norm, 0), 0, x / norm)

    return ops.in_float32(formula, x)


@onnx_op("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    def formula(x: Value) -> Value:
        squares = ops.move_axis(x * x, 1, -1)
        window = ops.Window((size,), (1,), (1,), (((size - 1) // 2, size // 2),))
        sums = ops.pool(squares.reshape((-1, x.shape[1], 1)), kind="sum", window=window).reshape(squares.shape)
        return x * ops.power(bias + alpha / size * ops.move_axis(sums, -1, 1), -beta)

    return ops.in_float32(formula, x)
