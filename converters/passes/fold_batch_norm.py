"""Folds a constant scale or offset per channel into the convolution or matrix product before it.

A batch normalization has that form after import. It is not folded in float16: the weights would be rounded a second
time, which shows wherever a sum cancels.
"""

from collections.abc import Mapping

import numpy as np

from converters.ir import Graph, Value, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import Dim, Size
from converters.ir.types import F32, F64

_SMALLEST_PEAK = 2.0**-10  # With a smaller largest weight, most of a layer's weights are subnormal in float16.


def _as_channel_vector(factor: Value, channels: Dim) -> Value | None:
    if (
        isinstance(channels, Size)
        or not factor.is_constant
        or factor.size != factor.shape[-1]
        or factor.static_size > channels
    ):
        return None
    return ops.broadcast_to(factor.reshape((-1,)), (channels,)) if np.isfinite(factor.array).all() else None


def _folded(layer: Value, op: Value, vector: Value) -> Value | None:
    x, weight, *bias = layer.operands
    if op.prim is ops.add:
        return layer.with_operands(x, weight, bias[0] + vector) if bias and bias[0].is_constant else None
    if not weight.is_constant:
        return None
    if not bias:
        return layer.with_operands(x, weight * vector)
    return layer.with_operands(x, weight * vector.reshape((-1,) + (1,) * (weight.rank - 1)), bias[0] * vector)


def _loses_weights_in_half(layer: Value, folded: Value) -> bool:
    before, after = layer.operands[1], folded.operands[1]
    return after is not before and bool(np.abs(after.array).max(initial=0) < _SMALLEST_PEAK)


def fold_batch_norm(graph: Graph, holds_halves: bool = False) -> Graph:
    """Folds multiplies and adds into the layer before them. Here w, b, s and o are constants:

    %1 = conv(%0, w, b)
    %2 = multiply(%1, s)    →    %3 = conv(%0, w × s, b × s + o)
    %3 = add(%2, o)

    `holds_halves` says that the target will round the weights to float16.
    """

    def is_private(x: Value) -> bool:
        """True if the product behind `x` has no other reader."""
        while x.prim in (ops.reshape, ops.multiply, ops.add) and graph.has_one_use(x):
            x = x.operands[x.operands[0].is_constant]
        return graph.has_one_use(x)

    def fold(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.add, ops.multiply) or op.dtype not in (F32, F64):
            return None
        for data, factor in (op.operands, op.operands[::-1]):
            layer = view = new[data]
            if view.prim is ops.reshape and view.shape[-1:] == view.operands[0].shape[-1:] and is_private(data):
                layer = view.operands[0]  # Tokens are flattened for a batch norm, and keep their channels.
            if layer.prim in (ops.conv, ops.conv_transpose, ops.matmul) and graph.has_one_use(data):
                vector = _as_channel_vector(new[factor], layer.shape[-1])
                if vector is not None and op.prim is ops.add and layer.prim is ops.matmul:
                    return None if layer is view else (layer + vector).reshape(op.shape)
                if vector is not None:
                    absorb(layer)
                    folded = _folded(layer, op, vector)
                    if folded is None or (holds_halves and _loses_weights_in_half(layer, folded)):
                        return None
                    return folded.reshape(op.shape)
        return None

    return rewrite_graph(graph, fold)
