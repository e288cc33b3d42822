"""Imports softmax, which is over the last axis."""

import numpy as np

from converters.formats.tflite.tensors import Grid
from converters.importers.tflite.fixed_point import Q31, logarithm, reciprocal, rounding_shift
from converters.importers.tflite.grids import fixed_point, quantized, scaled
from converters.importers.tflite.node import Node, quantized_op, real_op
from converters.importers.tflite.ops.tables import interpolated, interpolation_table
from converters.ir import Value, constant, ops
from converters.ir.types import F32, F64, I8, I16, I32, highest, lowest, require

_DISTANCE_BITS = 5  # The integer bits of an element's distance from the largest.
_SUM_BITS = 12  # The integer bits of the sum of the exponentials.


@real_op("SOFTMAX")
def softmax(x: Value, *, beta: float = 0) -> Value:
    return ops.softmax(x * beta, axes=[x.rank - 1])


@real_op("LOG_SOFTMAX")
def log_softmax(x: Value) -> Value:
    distance = x - ops.max_(x, [x.rank - 1])
    return distance - ops.log(ops.sum_(ops.exp(distance), [x.rank - 1]))


def _byte_distances(step: float) -> tuple[Value, Value]:
    """Returns −n × step in fixed point for n up to 255, and whether each fits that format."""
    fraction_bits = 31 - _DISTANCE_BITS
    # The ratio is split, since `fixed_point` takes none so large.
    multiplier, shift = map(int, fixed_point(min(step * 2**fraction_bits, 2**31 - 1) / 2**16))
    left_shift = 31 + 16 - shift
    require(left_shift >= 0, "its input scale is too small")
    farthest = ((2**_DISTANCE_BITS - 1) << fraction_bits) >> left_shift
    steps = np.arange(256)
    return Q31.multiply(constant(-np.minimum(steps, farthest) << left_shift, I32), multiplier), constant(
        steps <= farthest
    )


def _steps_below_largest(x: Value) -> Value:
    require(x.rank, "its input is a scalar")
    return scaled(ops.max_(x, [x.rank - 1]), 1) - scaled(x, 1)


def _byte_exponentials(distance: Value, step: float) -> tuple[Value, Value]:
    """Returns the exponentials, with 31 fraction bits, and their sum."""
    distances, is_held = _byte_distances(step)
    exponentials = ops.gather(ops.select(is_held, Q31.exp_of_negative(distances, _DISTANCE_BITS), 0), distance, axis=0)
    return exponentials, ops.sum_(ops.multiply_shift(exponentials, 1, shift=_SUM_BITS), [distance.rank - 1])


def _halved_up(halves: Value) -> Value:
    return ops.multiply_shift(halves, 1, shift=1)


def _byte_softmax(distance: Value, step: float, output: Grid) -> Value:
    exponentials, total = _byte_exponentials(distance, step)
    inverse, zeros = reciprocal(total)
    shift = ops.minimum(_SUM_BITS + 30 - ops.width_of(output.dtype) - zeros, 31)
    shares = _halved_up(Q31.multiply(exponentials, inverse) >> shift)
    if output.dtype == I8:
        return ops.rescale(shares, constant(1 << 30, I32), constant(30, I8), dtype=I8, zeros=(0, lowest(I8)))
    return ops.minimum(shares + lowest(I16), highest(I16)).astype(I16)


def _unit_grid(width: float, zero: float) -> Grid:
    return Grid(I16, np.array([width / 65535], F64), np.array([zero]))


def _wide_softmax(distance: Value, step: float) -> Value:
    """Computes a 16-bit softmax with two lookup tables: exp from −10 to 0, and 1 / (1 + x) from 0 to 1."""
    exp_table = interpolation_table(ops.exp, _unit_grid(10, highest(I16)), _unit_grid(2, 0))
    inverse_table = interpolation_table(lambda x: 1 / (1 + x), _unit_grid(1, lowest(I16)), _unit_grid(2, 0))
    places = ops.maximum(scaled(-distance, step / (10 / 65535)) + highest(I16), lowest(I16))
    exponentials = interpolated(places.astype(I16), exp_table).astype(I32)
    total = ops.sum_(exponentials, [distance.rank - 1])
    zeros = ops.count_leading_zeros(total)
    fraction = ops.multiply_shift(total << (zeros - 1), 1, shift=14) - (3 << 15)
    inverse = interpolated(ops.clip(fraction, lowest(I16), highest(I16)).astype(I16), inverse_table).astype(I32)
    return ops.clip(ops.rounding_shift(exponentials * inverse, 31 - zeros), 0, highest(I16)).astype(I16)


@quantized_op("SOFTMAX")
def integer_softmax(x: Value, *, beta: float = 0, node: Node) -> Value:
    require(beta > 0, "its beta is not positive")
    distance = _steps_below_largest(x)
    if x.dtype == I8:

        def quick(x: Value) -> Value:
            logits = ops.dequantize(x, constant(beta * node.grid().scale, F32), constant(0, I8))
            return quantized(ops.softmax(logits, axes=[x.rank - 1]), node.output)

        exact = _byte_softmax(distance, beta * node.grid().scale, node.output)
        return node.with_quick_form(exact, quick, x) if exact.dtype == I8 else exact
    return _wide_softmax(distance, node.grid().scale * beta)


@quantized_op("LOG_SOFTMAX")
def integer_log_softmax(x: Value, *, node: Node) -> Value:
    """Returns a result from −16 to 0, with a scale of 1/16."""
    require(x.dtype == I8, f"it does not take {x.dtype}")
    distance, step, floor = _steps_below_largest(x), node.grid().scale, Q31.number(-17, _DISTANCE_BITS)
    distances, is_held = _byte_distances(step)
    shifted = ops.gather(ops.select(is_held, ops.maximum(distances, floor), floor), distance, axis=0)
    logarithms = shifted - logarithm(_byte_exponentials(distance, step)[1], _SUM_BITS)
    steps = rounding_shift(logarithms, 31 - _DISTANCE_BITS - 4)
    return ops.clip(steps + highest(I8), lowest(I8), highest(I8)).astype(I8)
