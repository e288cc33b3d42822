"""Splits a convolution or matmul with 16-bit operands into 8-bit layers of their high and low bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.types import F64, I8, I32, I64
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import requantized
from converters.passes.quantized_lowering.layers import LayerForm
from converters.passes.quantized_lowering.products import accumulator_range, one_if_all_equal, whole_bias
from converters.passes.quantized_lowering.raise_layers import layer_like

_MOST_TERMS = 2**31 // 255**2

Term = tuple[Value, int]  # An 8-bit layer's accumulator, and its left shift in the total.


def _digits(x: Value, zero: Array) -> Iterator[tuple[Value, Array, int]]:
    """Yields signed base-256 digits, their zero points and shifts: x − zero = Σ (digit − its zero point) << shift."""
    if x.dtype == I8:
        yield x, zero, 0
        return
    wide, zero = x.astype(I32), zero.astype(I32)
    yield (wide >> 8).astype(I8), zero >> 8, 8
    yield ((wide & 255) - 128).astype(I8), (zero & 255) - 128, 0


def _terms(op: Value, form: LayerForm) -> list[Term]:
    decline_unless(form.depth(op.operands[1]) <= _MOST_TERMS, "its accumulator could overflow int32")
    terms: list[Term] = []
    for x, x_zero, x_place in _digits(op.operands[0], np.asarray(form.input_zero)):
        for weights, zero, place in _digits(op.operands[1], form.weight_zero):
            of_bytes = replace(form, input_zero=int(x_zero), weight_zero=zero)
            terms.append((layer_like(op, of_bytes, x, weights, is_counted=not terms), x_place + place))
    return terms


def _total(terms: Sequence[Term], dropped: Array) -> Value:
    """Sums the terms in units of 2^dropped. A term may wrap around, as long as the total does not."""
    parts = []
    for sums, place in terms:
        left, right = np.clip(place - dropped, 0, 31), np.clip(dropped - place, 0, 31)
        sums = sums << constant(left, I32) if left.any() else sums
        parts.append(sums >> constant(right, I32) if right.any() else sums)
    return reduce(ops.add, parts)


def _top_place(op: Value) -> int:
    return 8 * (sum(grid.dtype.itemsize for grid in op.attrs["inputs"]) - 2)


def dropped_bits(op: Value, form: LayerForm) -> Array:
    """Returns how many low bits an accumulator gives up, so that whatever does not saturate the output fits int32."""
    (unit, mass), output = accumulator_range(op, form), op.attrs["output"]
    needed = np.minimum(mass, (output.reach + 1) * float(output.scale) / unit) + 2 * np.abs(whole_bias(op, unit, mass))
    return np.asarray(np.clip(np.frexp(needed)[1] - 29, 0, _top_place(op)))


def _limited_total(terms: Sequence[Term], top: int, dropped: Array) -> Value:
    """Sums the terms exactly, and rounds down to units of 2^dropped. A total beyond ±2^30 is limited to that."""
    lower = [(sums, top - place) for sums, place in terms if place < top]
    fraction = reduce(ops.add, [(sums & (2**bits - 1)) << (top - bits) for sums, bits in lower])
    upper = reduce(ops.add, [sums >> (top - place) for sums, place in terms], fraction >> top)
    limit = constant(2 ** (30 - top + dropped) - 1, I32)
    upper = ops.minimum(ops.maximum(upper, -limit), limit) << constant(top - dropped, I32)
    return ops.add(upper, (fraction & (2**top - 1)) >> constant(dropped, I32))


def wide_quantized_product(op: Value, form: LayerForm) -> tuple[Value, Value]:
    """Returns one of the 8-bit layers of a fused op, and its result to within one step. Raises Declined."""
    (unit, mass), output = accumulator_range(op, form), op.attrs["output"]
    bias, ratio, terms = whole_bias(op, unit, mass), unit / float(output.scale), _terms(op, form)

    def is_fine_enough(dropped: Array) -> bool:
        return bool((np.where(dropped > 0, np.ldexp(ratio, dropped), 0) * (len(terms) + 1) <= 0.5).all())

    dropped = np.maximum(np.frexp(mass + np.abs(bias))[1] - 30, 0)
    dropped = dropped.max() if is_fine_enough(dropped.max()) else dropped
    if (top := _top_place(op)) and not (op.operands[1].is_constant and is_fine_enough(dropped)):
        # The bound on the sum is far above what the output holds. c/heads.h computes this form too.
        dropped = one_if_all_equal(dropped_bits(op, form))
        total = _limited_total(terms, top, dropped) + constant(one_if_all_equal(np.rint(np.ldexp(bias, -dropped))), I32)
        return terms[0][0], requantized(total, one_if_all_equal(np.ldexp(ratio, dropped)), 2**30 + 2**29, output)
    decline_unless(is_fine_enough(dropped), "its bias is too large for an int32 accumulator")
    # Each shift to the right loses half a unit on average.
    lost = sum(np.where(dropped > place, 0.5, 0) for _, place in terms)
    offset = one_if_all_equal(np.rint(np.ldexp(bias, -dropped) + lost))
    total = _total(terms, dropped) + constant(offset, I32)
    return terms[0][0], requantized(total, one_if_all_equal(np.ldexp(ratio, dropped)), 2**30 + len(terms), output)


def wide_convolution(op: Value, form: LayerForm) -> tuple[Value, Value]:
    """Returns one of the 8-bit layers of a plain int16 × int8 convolution, and its exact int64 accumulator."""
    (_, weights, bias), terms = op.operands, _terms(op, form)
    if weights.is_constant and bias.is_constant:
        bound = np.abs(form.centered_rows(weights)).sum(1, F64) * 2**15 + np.abs(bias.array.astype(F64))
        if bound.max() < 2**31:
            return terms[0][0], (_total(terms, np.zeros((), I32)) + bias.astype(I32)).astype(I64)
    return terms[0][0], reduce(ops.add, [sums.astype(I64) << place for sums, place in terms], bias)
