"""The integer forms of quantized layers that suit an NPU. Each is within one step of the float result.

A form raises Declined where it can't promise that, and the general one is then taken.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.types import F64, I8, I16, I32, ceil_log2, highest, lowest
from converters.passes import Declined, decline_unless
from converters.passes.quantized_lowering import tables
from converters.passes.quantized_lowering.fixed_point import (
    PLAIN_INT16,
    headroom,
    in_int16,
    mantissa_and_exponent,
    multiplier_and_shift,
    reciprocal,
    requantized,
    rescaled_to,
    saturated,
    shifted_right,
    widened,
)
from converters.passes.quantized_lowering.integer_forms import table_of
from converters.passes.quantized_lowering.ratios import row_of
from converters.targets.tosa.npu.bilinear import bilinear_resize
from converters.targets.tosa.npu.chips import Chip

_ERROR_BUDGET = 0.9  # In steps, before the last rounding. Below 1, the rounded result is at most one step off.
_INTERPOLATION_ERROR = 1e-3  # Of a probability, relative to it, from the exponentials' table and the index into it.


def _with_three_axes(*operands: Value) -> list[Value]:
    """Merges neighbouring axes that broadcast alike, since Vela repeats an operation for each index of a fourth."""
    operands = tuple(x.reshape((1,) * (max(x.rank for x in operands) - x.rank) + x.shape) for x in operands)
    axes = [sizes for sizes in zip(*(x.static_shape for x in operands), strict=True) if max(sizes) > 1]
    if len(axes) <= 3:
        return list(operands)
    for at in range(len(axes) - 2, -1, -1):
        if len(axes) > 3 and [n > 1 for n in axes[at]] == [n > 1 for n in axes[at + 1]] and at < len(axes) - 2:
            axes[at : at + 2] = [tuple(a * b for a, b in zip(*axes[at : at + 2], strict=True))]
    return [x.reshape(shape) for x, shape in zip(operands, zip(*axes, strict=True), strict=True)]


def _of_one_width(op: Value) -> list[tuple[Value, Quantization]]:
    pairs = list(zip(_with_three_axes(*op.operands), op.attrs["inputs"], strict=True))
    if any(x.dtype == I16 for x in op.operands):
        pairs = [in_int16(*pair) for pair in pairs]
    return [(ops.stored_constant(x) if x.is_constant else x, grid) for x, grid in pairs]


def _sum(op: Value, chip: Chip) -> Value:
    """A U55 adds in one operation only if the larger factor is the one that its hardware shifts by."""
    pairs, output = _of_one_width(op), op.attrs["output"]
    factors = [float(grid.scale) / float(output.scale) for _, grid in pairs]
    unit = max(factors) / (2**19 if pairs[0][0].dtype == I8 and factors[0] != factors[1] else 2**14)
    decline_unless(unit <= 0.25, "its inputs' scales are far larger than its output's")
    a, b = (
        ops.rescale(x, *map(constant, multiplier_and_shift(factor / unit)), dtype=I32, zeros=(int(grid.zero), 0))
        for (x, grid), factor in zip(pairs, factors, strict=True)
    )
    return requantized(a + b if op.attrs["kind"] == "add" else a - b, unit, 2**30, output)


def _product(op: Value, chip: Chip) -> Value:
    ((a, first), (b, second)), output = _of_one_width(op), op.attrs["output"]
    ratio = float(first.scale) * float(second.scale) / float(output.scale)
    products = widened(a, int(first.zero)) * widened(b, int(second.zero))
    return requantized(products, ratio, first.reach * second.reach, output)


def _affine(op: Value, chip: Chip) -> Value:
    """A factor and an offset for each channel are a 1×1 depthwise convolution. Positive factors alone are a rescale."""
    (x, *constants), (grid,), output = op.operands, op.attrs["inputs"], op.attrs["output"]
    by_channel = x.rank and all(one.size in (1, x.shape[-1]) and one.size == (1, *one.shape)[-1] for one in constants)
    decline_unless(by_channel, "its factors do not follow the channels")
    factors, offsets = (np.broadcast_to(one.array.reshape(-1).astype(F64), x.static_shape[-1:]) for one in constants)
    slopes, intercepts = factors * float(grid.scale) / float(output.scale), offsets / float(output.scale)
    if x.dtype == I16:
        is_rescale = not (grid.zero or intercepts.any()) and slopes.min() > 0 and slopes.max() * grid.reach < 2**28
        decline_unless(is_rescale, "a convolution of 16 bits has no room for its factors")
        multiplier, shift = map(constant, multiplier_and_shift(slopes))
        return rescaled_to(output, x, multiplier, shift)
    unit = np.maximum(np.abs(slopes) / 127, 2.0**-10)
    decline_unless(unit.max() <= 1 and np.abs(intercepts / unit).max() < 2**30, "its factors are too large")
    weights, bias = constant(np.rint(slopes / unit).reshape(-1, 1, 1, 1), I8), constant(np.rint(intercepts / unit), I32)
    image, window = x.reshape((1, -1, *(1, *x.shape)[-2:])), ops.Window.plain((1, 1))
    sums = ops.conv(image, weights, bias, window=window, groups=len(slopes), zeros=(int(grid.zero), 0))
    return requantized(sums, unit, np.abs(bias.array) + 127.0 * grid.reach, output)


def _lookup(op: Value, chip: Chip) -> Value:
    (x,) = op.operands
    decline_unless(op.attrs["body"].ops and I16 in (x.dtype, op.dtype), "a plain table or a rescale does it")
    if x.dtype == I8:
        return tables.at_knots(x, table_of(op).array)
    if (exact := tables.by_thresholds(x, table := table_of(op).array)) is not None:
        return exact
    return _lookup_into_int8(op) if op.dtype == I8 else tables.approximated(x, table)


def _lookup_into_int8(op: Value) -> Value:
    """Interpolates with 8 fraction bits. Between entries that are rounded to int8, many results would be a step off."""
    (x,), output = op.operands, op.attrs["output"]
    finer = Quantization(output.scale / 256, output.zero.astype(I16) * 256, output.low * 256, output.high * 256)
    table = table_of(op.with_operands(x, output=finer)).array
    try:
        fractions = tables.approximated(x, table, most_error=256 // 8)
    except Declined:
        fractions = tables.approximated(x, table, most_error=256 // 2)
    return shifted_right(fractions, 8, I8)


def _exponentials(places: Value, span: float) -> Value:
    """Returns exp(span × places / 2^15) with 15 fraction bits, for int16 places up to 0. The lowest place gives 0."""
    entries = np.rint(np.exp(np.minimum(np.linspace(-span, span, 513), 0)) * highest(I16))
    return tables.interpolated(places, np.append(0, entries[1:]))


def _share_of_terms(places: Value, span: float, axes: ops.Ints, output: Quantization) -> Value:
    """Divides 15-bit exponentials by their sum, all in 16-bit tensors."""
    terms = _exponentials(places, span).astype(I32)
    spare = headroom(total := ops.sum_(terms, axes))
    inverse = saturated(ops.rounding_shift(reciprocal(total << spare), 29 - spare), I16)
    return requantized(terms * inverse.astype(I32), 2.0**-30 / float(output.scale), 2**30, output)


def _share_of_squares(places: Value, span: float, axes: ops.Ints, output: Quantization, dropped: int) -> Value:
    """Looks the exponentials' square roots up, whose squares are far more exact where they are small."""
    roots = _exponentials(places, span / 2).astype(I32)
    terms = shifted_right(roots * roots, dropped, I32)
    spare, (mantissa, exponent) = (
        headroom(total := ops.sum_(terms, axes)),
        mantissa_and_exponent(1 / float(output.scale)),
    )
    inverse = ops.rounding_shift(ops.multiply_shift(reciprocal(total << spare), mantissa, shift=30), dropped - spare)
    return _as_steps(ops.multiply_shift(terms, inverse, shift=29 + exponent - dropped), output)


def _as_steps(steps: Value, output: Quantization) -> Value:
    return rescaled_to(output, steps, constant(2**14, I16), constant(14, I8))


def _softmax(op: Value, chip: Chip) -> Value:
    """Looks the exponentials up in an interpolated table, in the cheaper of two ways that is exact enough."""
    (x, *mask), (grid,), output, (axes, count) = op.operands, op.attrs["inputs"], op.attrs["output"], row_of(op)
    span, step, dropped = max(11.1, math.log(count) + 9), float(output.scale), ceil_log2(count)
    top = min(1, output.reach * step)  # The largest probability that does not saturate.
    allowed = _ERROR_BUDGET * step - top * _INTERPOLATION_ERROR
    error_of_terms = top * count * 2.0**-16 + 2.0**-15
    error_of_squares = 2.0**-15 * (top * math.sqrt(count) + math.sqrt(top)) + (top * count + 1) * 2.0 ** (dropped - 31)
    decline_unless(min(error_of_terms, error_of_squares) <= allowed, "its output's steps are too fine for one table")
    if mask:
        decline_unless(x.dtype == I8 and 2**14 * grid.scale > span, "no int16 is far enough below its scores")
        limits = ops.select(mask[0], constant(highest(I16), I16), lowest(I16))
        x = ops.minimum(*_with_three_axes(saturated(x, I16), limits)).reshape(op.shape)

    if axes == (x.rank - 1,) and x.rank > 3:  # An NPU takes three axes at a time.
        x, axes = x.reshape((-1, *x.shape[-2:])), (2,)
    distances = x.astype(I32) - ops.max_(x, axes).astype(I32)
    places = requantized(distances, float(grid.scale) * 2**15 / span, 2**16, PLAIN_INT16)
    if error_of_terms <= allowed:
        return _share_of_terms(places, span, axes, output)
    return _share_of_squares(places, span, axes, output, dropped)


def _quotient(op: Value, chip: Chip) -> Value:
    """Where a row shares its divisor, that becomes one factor in fixed point, which is capped where all saturates."""
    (first, second), output = op.attrs["inputs"], op.attrs["output"]
    most = 2 * output.reach + 2
    bits = 28 - most.bit_length()
    is_exact_enough = first.reach <= 2**bits and first.reach * most < 2**30
    decline_unless(op.operands[1].size != op.size and is_exact_enough, "each element needs a reciprocal of its own")
    a, b = (widened(x, int(grid.zero)) for x, grid in zip(op.operands, (first, second), strict=True))
    mantissa, exponent = mantissa_and_exponent(float(first.scale) / float(second.scale) / float(output.scale))
    sign, spare = ops.clip(b, -1, 1), headroom(abs(b))
    inverse = ops.multiply_shift(reciprocal(ops.maximum(abs(b), 1) << spare), mantissa, shift=30)
    # The inverse is at least 2^28, so where it would have to be shifted left, it is capped anyway.
    factor = ops.minimum(ops.rounding_shift(inverse, ops.clip(exponent + 29 - bits - spare, 0, 31)), most << bits)
    is_zero = 1 - abs(sign)  # Then a positive dividend gives the highest value, and any other the lowest.
    steps = ops.multiply_shift(a, factor * sign + is_zero * (most << bits), shift=bits) - is_zero * output.reach
    return _as_steps(steps, output)


_FORMS: dict[ops.QuantizedKind, Callable[[Value, Chip], Value]] = {
    "add": _sum,
    "affine": _affine,
    "divide": _quotient,
    "multiply": _product,
    "resize": bilinear_resize,
    "softmax": _softmax,
    "subtract": _sum,
    "unary": _lookup,
}


def npu_form(op: Value, chip: Chip, general: Callable[[Value], Value]) -> Value:
    if form := _FORMS.get(op.attrs["kind"]):
        with suppress(Declined):
            return form(op, chip).reshape(op.shape)
    return general(op)
