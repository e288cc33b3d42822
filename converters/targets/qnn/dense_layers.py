"""Removes the passes over memory that would follow a float matrix product on the HTP."""

from collections.abc import Mapping

import numpy as np

from converters.ir import Graph, Value, constant, ops
from converters.ir.builder import credited_to
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32
from converters.passes.attention import as_scaling
from converters.passes.fuse_normalizations import guarded_softmax
from converters.targets.onnx.native_node import native_node
from converters.targets.qnn.halves import LARGEST_HALF

_MOST_GAIN = 16  # A factor beyond this, or below its inverse, could make weights subnormal or sums overflow.


def with_channel_constant(op: Value) -> tuple[Value, Value] | None:
    """Returns a binary op's tensor and its constant, if that varies along the last axis at most."""
    for x, numbers in (op.operands, op.operands[::-1]):
        if op.rank and numbers.is_constant and x.type == op.type and numbers.size in (1, *numbers.shape[-1:]):
            return x, numbers.reshape((-1,))
    return None


def _scaled(x: Value, factor: Value, graph: Graph, new: Mapping[Value, Value]) -> Value | None:
    """Rebuilds `x` with the factor in its weights, or returns None if no product of its own makes it."""

    def fits(numbers: Value) -> bool:
        return numbers.is_constant and bool(np.abs(numbers.array).max() * _MOST_GAIN < LARGEST_HALF)

    if not graph.has_one_use(x):
        return None
    with credited_to(x):
        if x.prim is ops.matmul and fits(x.operands[1]):
            return x.with_operands(new[x.operands[0]], new[x.operands[1]] * factor)
        if x.prim is ops.matmul and factor.size == 1:
            queries = _scaled(x.operands[0], factor, graph, new)
            return None if queries is None else x.with_operands(queries, new[x.operands[1]])
        if x.prim in (ops.reshape, ops.transpose) and factor.size == 1:
            inner = _scaled(x.operands[0], factor, graph, new)
            return None if inner is None else x.with_operands(inner)
        if x.prim is ops.add and (found := with_channel_constant(x)) and fits(found[1]):
            inner = _scaled(found[0], factor, graph, new)
            return None if inner is None else inner + found[1] * factor
    return None


def fold_scales(graph: Graph) -> Graph:
    """Folds attention's scales and layer scales into the weights, and drops tests for a NaN, which the HTP lacks.

    transpose(%x @ w + b) × s                      →    transpose(%x @ (w × s) + b × s)
    (%x @ w) @ %keys / s                           →    (%x @ (w / s)) @ %keys
    select(is_nan(softmax(%x)), 0, softmax(%x))    →    softmax(%x)
    """

    def fold(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if (weights := guarded_softmax(op)) is not None:
            return new[weights]
        if op.prim not in (ops.multiply, ops.divide) or op.dtype != F32 or not op.size:
            return None
        scaling = as_scaling(op)
        found = with_channel_constant(op) if op.prim is ops.multiply else None
        if not (found := found or (scaling and (scaling[0], constant([scaling[1]], F32)))) or found[0].type != op.type:
            return None
        sizes = np.abs(found[1].array)
        return _scaled(*found, graph, new) if sizes.min() >= 1 / _MOST_GAIN and sizes.max() <= _MOST_GAIN else None

    return rewrite_graph(graph, fold)


def with_vector_biases(graph: Graph) -> Graph:
    """Gives a float product's bias rank 1. Only then does the HTP add it, and run the activation, in the product."""

    def restate(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.add or not (found := with_channel_constant(op)) or found[0].prim is not ops.matmul:
            return None
        return native_node("Add", op.type, new[found[0]], found[1])

    return rewrite_graph(graph, restate)
