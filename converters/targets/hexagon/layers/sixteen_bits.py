"""Products with 16-bit operands, as layers of their high and their low bytes."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.types import F64, I8, I32, I64
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import requantized
from converters.passes.quantized_lowering.products import channel_axis_of, one_if_all_equal, weight_grids
from converters.passes.quantized_lowering.wide_products import whole_bias
from converters.targets.hexagon.layers.recognize import layer_like

_MOST_TERMS = 2**31 // 255**2

Term = tuple[Value, int]  # A layer's sums, and how many bits higher they count.


def _digits(x: Value, zero: Array) -> Iterator[tuple[Value, Array, int]]:
    """x − zero = Σ (digit − its zero) << its place, with each digit a signed byte."""
    if x.dtype == I8:
        yield x, zero, 0
        return
    wide, zero = x.astype(I32), zero.astype(I32)
    yield (wide >> 8).astype(I8), zero >> 8, 8
    yield ((wide & 255) - 128).astype(I8), (zero & 255) - 128, 0


def _terms_in_a_sum(op: Value) -> int:
    x, weights = op.operands[:2]
    return x.static_shape[-1] if op.attrs.get("kind") == "matmul" else math.prod(weights.static_shape[1:])


def _terms(op: Value, input_zero: Array, weight_zero: Array) -> list[Term]:
    decline_unless(_terms_in_a_sum(op) <= _MOST_TERMS, "its sums could overflow int32")
    terms: list[Term] = []
    for x, x_zero, x_place in _digits(op.operands[0], input_zero):
        for weights, zero, place in _digits(op.operands[1], weight_zero):
            operands = x, weights, ops.full(op.shape[-1:], 0, I32)
            terms.append((layer_like(op, operands, (int(x_zero), zero), is_counted=not terms), x_place + place))
    return terms


def _total(terms: Sequence[Term], dropped: Array) -> Value:
    """In units of 2^dropped. A term may wrap around, as long as the total does not."""
    parts = []
    for sums, place in terms:
        left, right = np.clip(place - dropped, 0, 31), np.clip(dropped - place, 0, 31)
        sums = sums << constant(left, I32) if left.any() else sums
        parts.append(sums >> constant(right, I32) if right.any() else sums)
    return reduce(ops.add, parts)


def _weight_mass(weights: Value, channel_axis: int, zero: Array) -> Array:
    rows = np.moveaxis(weights.array, channel_axis, 0).reshape(len(zero), -1)
    return np.asarray(np.abs(rows - zero.astype(I32)[:, None]).sum(1, F64))


def wide_quantized_product(op: Value) -> tuple[Value, Value]:
    """One of its layers, and its result, which is within a step. Raises Declined."""
    (x_grid, weight_grid), output, weights = op.attrs["inputs"], op.attrs["output"], op.operands[1]
    scale, weight_zero = weight_grids(op)
    unit = float(x_grid.scale) * scale.astype(F64)
    if weights.is_constant:
        mass = _weight_mass(weights, channel_axis_of(op), weight_zero) * x_grid.reach
    else:
        mass = np.full(len(unit), float(_terms_in_a_sum(op) * x_grid.reach * weight_grid.reach))
    unit = np.where(mass == 0, float(output.scale) / 256, unit)  # The scale of a channel of zeros is arbitrary.
    bias, ratio, terms = whole_bias(op, unit, mass), unit / float(output.scale), _terms(op, x_grid.zero, weight_zero)

    def is_fine_enough(dropped: Array) -> bool:
        return bool((np.where(dropped > 0, np.ldexp(ratio, dropped), 0) * (len(terms) + 1) <= 0.5).all())

    dropped = np.maximum(np.frexp(mass + np.abs(bias))[1] - 30, 0)
    dropped = dropped.max() if is_fine_enough(dropped.max()) else dropped
    decline_unless(is_fine_enough(dropped), "its output is far finer than its sums")
    # Each shift to the right loses half a unit on average.
    lost = sum(np.where(dropped > place, 0.5, 0) for _, place in terms)
    offset = one_if_all_equal(np.rint(np.ldexp(bias, -dropped) + lost))
    total = _total(terms, dropped) + constant(offset, I32)
    return terms[0][0], requantized(total, one_if_all_equal(np.ldexp(ratio, dropped)), 2**30 + len(terms), output)


def wide_convolution(op: Value) -> tuple[Value, Value]:
    """The same for a plain convolution of int16 by int8, whose int64 sums are exact."""
    _, weights, bias = op.operands
    no_zero = np.zeros(op.static_shape[-1], I32)
    terms = _terms(op, no_zero[0], no_zero)
    if weights.is_constant and bias.is_constant:
        bound = _weight_mass(weights, 0, no_zero) * 2**15 + np.abs(bias.array.astype(F64))
        if bound.max() < 2**31:
            return terms[0][0], (_total(terms, no_zero[0]) + bias.astype(I32)).astype(I64)
    return terms[0][0], reduce(ops.add, [sums.astype(I64) << place for sums, place in terms], bias)
