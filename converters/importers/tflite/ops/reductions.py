"""Reductions, running sums and the largest elements."""

import math

import numpy as np

from converters.importers.operands import axes_in, axis_in, ints, known_number
from converters.importers.tflite.grids import centered, fixed_point, rescaled
from converters.importers.tflite.node import Node, any_op, quantized_op, real_op
from converters.ir import Value, ops
from converters.ir.types import I32, is_float, require

_KINDS: dict[str, ops.ReduceKind] = {
    "SUM": "sum",
    "REDUCE_PROD": "product",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


def _axes(x: Value, given: Value) -> list[int]:
    """They may repeat, and a scalar takes any."""
    return sorted(set(axes_in(ints(given, "axes"), x.rank))) if x.rank else []


def _shaped(result: Value, axes: list[int], keep_dims: bool) -> Value:
    return result if keep_dims else result.reshape([n for axis, n in enumerate(result.shape) if axis not in axes])


@real_op("SUM", "REDUCE_PROD")
@any_op("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
def reduce(x: Value, given: Value, *, keep_dims: bool = False, node: Node) -> Value:
    axes = _axes(x, given)
    return _shaped(ops.reduce(x, kind=_KINDS[node.name], axes=axes), axes, keep_dims)


@real_op("MEAN")
def mean(x: Value, given: Value, *, keep_dims: bool = False) -> Value:
    axes = _axes(x, given)
    return _shaped(ops.mean(x, axes=axes), axes, keep_dims)


@quantized_op("SUM", "MEAN")
def integer_sum_or_mean(x: Value, given: Value, *, keep_dims: bool = False, node: Node) -> Value:
    axes, output = _axes(x, given), node.output
    multiplier, shift = map(int, fixed_point(node.grid().scale / output.scale))
    if node.name == "MEAN":  # The multiplier is divided in integers, with as many more bits as the count takes away.
        count = math.prod(x.static_shape[axis] for axis in axes)
        require(count, "it is the mean of nothing")
        extra = min(count.bit_length() - 1, 62 - shift)
        multiplier, shift = (multiplier << extra) // count, shift + extra
    total = ops.sum_(centered(x, node.grid()), axes)
    result = rescaled(total, np.asarray(multiplier), np.asarray(shift), output.dtype, (0, output.zero), twice=True)
    return _shaped(result, axes, keep_dims)


@any_op("ARG_MAX", "ARG_MIN")
def arg_extreme(x: Value, given: Value, *, output_type: int = 0, node: Node) -> Value:
    axis = axis_in(int(known_number(given, "axis")), x.rank)
    if node.name == "ARG_MIN":
        x = -x if is_float(x.dtype) else ~x
    return _shaped(ops.argmax(x, axis=axis), [axis], keep_dims=False).astype(node.stated.dtype)


@any_op("TOPK_V2")
def top_k(x: Value, count: Value) -> tuple[Value, Value]:
    positions = ops.argsort(x, axis=axis_in(-1, x.rank), descending=True, count=int(known_number(count, "k")))
    return ops.take_along(x, positions, x.rank - 1), positions.astype(I32)


@real_op("CUMSUM")
def cumsum(x: Value, given: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    axis = axis_in(int(known_number(given, "axis")), x.rank)
    backward = [axis] if reverse else []
    x = ops.reverse(x, axes=backward)
    if exclusive:
        x = ops.along(ops.pad_axis(x, axis, 1, 0, 0), axis, slice(-1))
    return ops.reverse(ops.cumulative(x, kind="sum", axis=axis), axes=backward)
