"""Keeps a model within float16's range and precision, in which the HTP computes, with no infinity and no NaN."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from converters.ir import Graph, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, ceil_divide
from converters.passes.quantized_lowering.sink import keeps_values
from converters.targets.onnx.native_node import native_node

_TILE, _LEAST_RESHAPED = (8, 4, 32), 4096
LARGEST_HALF = float(np.finfo(F16).max)
SMALLEST_HALF, SMALLEST_NORMAL = float(np.finfo(F16).smallest_subnormal), float(np.finfo(F16).smallest_normal)


def behind_barrier(x: Value) -> Value:
    """Adds a Max that changes no float16, so that no optimizer fuses the ops before and after it."""
    return native_node("Max", x.type, x, constant(-LARGEST_HALF, F32))


def _scalar(x: Value) -> float | None:
    return None if (value := uniform_value(x)) is None else float(value)


def _total_of_squares(x: Value) -> tuple[Value, tuple[int, ...], float, float] | None:
    """Matches factor × mean(y²) + epsilon, and returns y, the axes, the factor and epsilon."""
    epsilon = 0.0
    if x.prim is ops.add and (added := _scalar(x.operands[1])) is not None and added >= 0:
        x, epsilon = x.operands[0], added
    x = x.operands[0] if x.prim is ops.reshape else x
    if x.prim is not ops.mean and (x.prim is not ops.reduce or x.attrs["kind"] != "sum"):
        return None
    (square,) = x.operands
    if square.prim is not ops.multiply or square.operands[0] is not square.operands[1]:
        return None
    factor = 1 if x.prim is ops.mean else square.static_size // x.static_size
    return square.operands[0], tuple(x.attrs["axes"]), factor, epsilon


def _root_of_squares(y: Value, axes: tuple[int, ...], factor: float, epsilon: float) -> Value:
    floor = math.sqrt(epsilon / factor)
    unit = ops.maximum(ops.max_(abs(y), axes), max(floor, SMALLEST_NORMAL))
    ratios, least = y / unit, floor / unit
    return ops.sqrt(ops.mean(ratios * ratios, axes=axes) + least * least) * unit * math.sqrt(factor)


def scale_statistics(graph: Graph) -> Graph:
    """Rescales norms and means, because a square overflows float16 from 256 on, and so may a long sum.

    sqrt(sum(%x × %x))    →    sqrt(mean((%x / %m)²)) × %m × √n, where %m = max(|%x|)
    sum(%x) / 4096        →    mean(%x)
    """

    def scale(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.dtype != F32 or not op.operands or not op.size:
            return None
        x = new[op.operands[0]]
        if op.prim is ops.rms_norm:
            return x / _root_of_squares(x, tuple(op.attrs["axes"]), 1, op.attrs["epsilon"])
        if op.prim in (ops.sqrt, ops.rsqrt) and (found := _total_of_squares(x)):
            root = _root_of_squares(*found).reshape(op.shape)
            return root if op.prim is ops.sqrt else ops.reciprocal(root)
        total = x.operands[0] if x.prim is ops.reshape else x
        if op.prim is ops.divide and total.prim is ops.reduce and total.attrs["kind"] == "sum" and x.shape == op.shape:
            count, divisor = total.operands[0].static_size // total.static_size, _scalar(op.operands[1])
            if divisor and abs(divisor) > 1:
                return ops.mean(total.operands[0], axes=total.attrs["axes"]).reshape(op.shape) * (count / divisor)
        return None

    return rewrite_graph(graph, scale)


def _in_full_tiles(x: Value) -> Value:
    """Reshapes a large tensor to fill the HTP's tiles of 8 rows, 4 columns and 32 channels, if it can."""
    size = x.static_size
    divisors = [n for n in range(1, 129) if size % n == 0]
    shapes = [
        (rows, size // rows // depth, depth) for depth in divisors for rows in divisors if size // depth % rows == 0
    ]

    def stored(shape: Sequence[int]) -> int:
        return math.prod(ceil_divide(length, tile) * tile for length, tile in zip(shape, _TILE, strict=True))

    best = min(shapes, key=stored)
    return x.reshape((1, *best)) if size >= _LEAST_RESHAPED and stored(best) < 2 * size else x


def sharpen_scores(graph: Graph) -> Graph:
    """Writes out a sigmoid that reaches an output. The HTP's own is off by up to 7e-4, which swamps a low score.

    sigmoid(%x)    →    %e / (%e + 1), where %e = exp(clamp(%x, -20, 9))
    """

    def is_passed_on(op: Value) -> bool:
        return keeps_values(op) or op.prim in (ops.select, ops.convert, ops.mean, ops.quantize, ops.dequantize)

    last = set(in_order(graph.outputs.values(), stop=lambda op: not is_passed_on(op)))
    delivered = {*graph.outputs.values(), *(x for op in last if is_passed_on(op) for x in op.operands)}

    def sharpen(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.sigmoid or op not in delivered or op.operands[0].prim is ops.dequantize:
            return None
        power = ops.exp(ops.clip(_in_full_tiles(new[op.operands[0]]), -20, 9))
        return (power / (power + 1)).reshape(op.shape)

    return rewrite_graph(graph, sharpen)
