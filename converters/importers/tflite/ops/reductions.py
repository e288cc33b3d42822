"""Imports reductions, cumulative sums, argmax and top-k."""

import numpy as np

from converters.diagnostics import NodeError
from converters.importers.operands import axes_in, axis_in, ints, known_number
from converters.importers.tflite.fixed_point import multiply_by
from converters.importers.tflite.grids import centered, fixed_point, rescaled, saturated
from converters.importers.tflite.node import Node, any_op, quantized_op, real_op
from converters.ir import Value, constant, ops
from converters.ir.symbols import Size, guard_greater, most_of, product_of
from converters.ir.types import I32, is_float, require

_MOST_TERMS = 1 << 23  # A longer sum of bytes can overflow int32.
_MOST_SEGMENTS = 256  # Each segment becomes ops of its own.

_KINDS: dict[str, ops.ReduceKind] = {
    "SUM": "sum",
    "REDUCE_PROD": "product",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


def _axes(x: Value, given: Value) -> list[int]:
    """Reads a reduction's axes. They may repeat, and a scalar accepts any."""
    return sorted(set(axes_in(ints(given, "axes"), x.rank))) if x.rank else []


def _shaped(result: Value, axes: list[int], keep_dims: bool) -> Value:
    return result if keep_dims else result.reshape([n for axis, n in enumerate(result.shape) if axis not in axes])


@real_op("SUM", "REDUCE_PROD")
@any_op("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
def reduce(x: Value, given: Value, *, keep_dims: bool = False, node: Node) -> Value:
    axes = _axes(x, given)
    return _shaped(ops.reduce(x, kind=_KINDS[node.name], axes=axes), axes, keep_dims)


@real_op("UNSORTED_SEGMENT_PROD")
def segment_product(x: Value, segments: Value, count: Value) -> Value:
    """Multiplies the rows of each segment, as TensorFlow does to shape an einsum.

    A negative segment id drops its row.
    """
    ids = np.array(ints(segments, "segment ids"))
    rows, ones = x.reshape((ids.size, *x.shape[segments.rank :])), ops.full(x.shape[segments.rank :], 1, x.dtype)
    if not 0 < (total := int(known_number(count, "number of segments"))) <= _MOST_SEGMENTS:
        raise NodeError(f"it has {total:,} segments, and 1 to {_MOST_SEGMENTS} are supported", "Use REDUCE_PROD.")
    groups = [ops.gather(rows, constant(np.flatnonzero(ids == n), I32), axis=0) for n in range(total)]
    products = [ops.reduce(one, kind="product", axes=[0]) if one.size != 0 else ops.stack([ones]) for one in groups]
    return ops.concat(*products, axis=0)


@real_op("MEAN")
def mean(x: Value, given: Value, *, keep_dims: bool = False) -> Value:
    axes = _axes(x, given)
    return _shaped(ops.mean(x, axes=axes), axes, keep_dims)


def _scaled_by_open_count(total: Value, multiplier: int, shift: int, count: Size) -> Value:
    """Computes an integer mean's multiplier at run time, by long division in int32, and applies it."""
    require(guard_greater(_MOST_TERMS, count), f"it averages {_MOST_TERMS:,} elements or more")
    divisor, bits = ops.maximum(constant(count, I32), 1), min(most_of(count), _MOST_TERMS - 1).bit_length()
    extra = ops.minimum(31 - ops.count_leading_zeros(divisor), 62 - shift)
    quotient, rest = multiplier / divisor, ops.remainder(constant(multiplier, I32), divisor)
    for done in range(0, bits - 1, 31 - bits):
        step = ops.clip(extra - done, 0, 31 - bits)
        quotient, rest = (quotient << step) + (rest << step) / divisor, ops.remainder(rest << step, divisor)
    return multiply_by(total, quotient, extra + (shift - 31))


@quantized_op("SUM", "MEAN")
def integer_sum_or_mean(x: Value, given: Value, *, keep_dims: bool = False, node: Node) -> Value:
    axes, output = _axes(x, given), node.output
    multiplier, shift = map(int, fixed_point(node.grid().scale / output.scale))
    total = ops.sum_(centered(x, node.grid()), axes)
    if node.name == "MEAN":  # The multiplier is divided in integers, with as many more bits as the count takes away.
        count = product_of(x.shape[axis] for axis in axes)
        require(guard_greater(count, 0), "it is the mean of no elements")
        if isinstance(count, Size):
            return _shaped(saturated(_scaled_by_open_count(total, multiplier, shift, count), output), axes, keep_dims)
        extra = min(count.bit_length() - 1, 62 - shift)
        multiplier, shift = (multiplier << extra) // count, shift + extra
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
    positions = ops.argsort(x, axis=axis_in(-1, x.rank), descending=True, count=known_number(count, "k"))
    return ops.take_along(x, positions, x.rank - 1), positions.astype(I32)


@real_op("CUMSUM")
def cumsum(x: Value, given: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    axis = axis_in(int(known_number(given, "axis")), x.rank)
    backward = [axis] if reverse else []
    x = ops.reverse(x, axes=backward)
    if exclusive:
        x = ops.along(ops.pad_axis(x, axis, 1, 0, 0), axis, slice(-1))
    return ops.reverse(ops.cumulative(x, kind="sum", axis=axis), axes=backward)
