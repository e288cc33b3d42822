"""Convolutions and matrix products with a 16-bit operand.

Their sums have 48 bits. On TOSA nothing but a rescale with a 16-bit multiplier may read those, so a result that needs
more than one product, or a finer factor, first has each product shifted down to int32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.types import F64, I8, I16, I32, I64
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import multiplier_and_shift, requantized, rescaled_to, widened
from converters.passes.quantized_lowering.layers import LayerForm
from converters.passes.quantized_lowering.products import accumulator_range, one_if_all_equal, whole_bias


@dataclass(frozen=True)
class _Sums:
    """Describes an accumulator as Σ term × factor + offset. Arrays have an entry for each output channel."""

    terms: Sequence[tuple[Value, int]]  # An int64 term's factor is a power of two. An int32 term's may be any.
    bound: Array  # Bounds each term times its factor, and the offset.
    unit: Array
    offset: Array | None = None


def _as_int16(x: Value, grid: Quantization) -> tuple[Value, int]:
    """Returns `x` as int16, with the zero point that remains to be subtracted."""
    if x.dtype == I16:
        return x, int(grid.zero)
    return widened(x, int(grid.zero)).astype(I16), 0


def _bytes_of(weights: Array) -> list[Array]:
    """Splits weights into signed base-256 digits, the lowest first."""
    digits = [weights.astype(I8)]
    while (weights := (weights - digits[-1]) >> 8).any():
        digits.append(weights.astype(I8))
    return digits


def _as_convolution(form: LayerForm, x: Value, zero: int, filters: Array) -> tuple[Callable[..., Value], Array]:
    """Returns a function of filters and a bias, and its filters. It builds one TOSA op, since int48 can't be moved.

    Padding is zero in a 16-bit convolution, so any other is added before.
    """
    window, groups = form.window, form.groups
    if form.kind == "matmul":
        image, window = x.reshape((1, 1, -1, x.shape[-1])), ops.Window.plain((1, 1))
        return partial(ops.conv, image, window=window, groups=1), filters.reshape(len(filters), 1, 1, -1)
    if x.rank == 3:
        x, filters, window = x.reshape((x.shape[0], 1, *x.shape[1:])), filters[:, None], window.with_unit_axes(1, 0)
    if form.kind == "conv_transpose":
        if not zero and groups == 1 and window.dilations == (1, 1) and window.pads_below_kernel:
            return partial(ops.conv_transpose, x, window=window, groups=1), filters
        x = ops.spread(x, (1, *window.strides, 1), zero)
        x = ops.pad_or_crop(x, [(0, 0), *ops.transposed_pads(window), (0, 0)], zero)
        filters = np.flip(filters, tuple(range(1, filters.ndim - 1)))
        window = replace(window.unpadded(), strides=(1,) * window.rank)
    elif zero:
        x, window = ops.pad_for(x, window, zero), window.unpadded()
    return partial(ops.conv, x, window=window, groups=groups), filters


def _with_known_weights(op: Value, form: LayerForm) -> _Sums:
    """Builds one convolution per byte of the weights minus their zero point. Symmetric int8 weights need only one."""
    (x, zero), weights = _as_int16(op.operands[0], op.attrs["inputs"][0]), op.operands[1]
    (unit, mass), rows = accumulator_range(op, form), form.centered_rows(weights)
    out_scale = float(op.attrs["output"].scale)
    is_dead = mass * unit < out_scale / 16  # Only the bias of such a channel counts, and so fine a scale can't hold it.
    rows[is_dead], mass, unit = 0, np.where(is_dead, 0, mass), np.where(is_dead, out_scale / 256, unit)
    bias = whole_bias(op, unit, mass) - zero * rows.sum(1, F64)

    filters = rows.astype(I32 if weights.dtype != I8 or form.weight_zero.any() else I8)
    filters = filters.reshape(np.moveaxis(weights.array, form.channel_axis, 0).shape)
    convolve, filters = _as_convolution(form, x, zero, filters)
    terms, bound = [], np.abs(bias)
    for place, digits in enumerate([filters] if filters.dtype == I8 else _bytes_of(filters)):
        bound = bound + np.abs(digits, dtype=I32).reshape(len(digits), -1).sum(1, F64) * 256**place * 2**15
        decline_unless(bound.max() < 2**47, "its sums could overflow 48 bits")
        own_bias = constant(bias if place == 0 else np.zeros_like(bias), I64)
        terms.append((convolve(constant(digits), own_bias), 256**place))
    return _Sums(terms, bound, unit)


def _of_two_tensors(op: Value, form: LayerForm) -> _Sums:
    """Multiplies two activations as Σ (x − a)(w − b) = Σ xw − a Σ w − b Σ x + n a b."""
    decline_unless(form.kind == "matmul", "its 16-bit filters are computed at run time")
    (x_grid, weight_grid), weight_zero = op.attrs["inputs"], form.weight_zero
    decline_unless((weight_zero == weight_zero[0]).all(), "its operands have several zero points")
    x, a = _as_int16(op.operands[0], x_grid)
    weight, b = _as_int16(op.operands[1], replace(weight_grid, zero=weight_zero[0]))
    count, (unit, mass) = form.depth(weight), accumulator_range(op, form, reads_weights=False)
    decline_unless(count < 2**16, "its sums could overflow 48 bits")
    terms = [(ops.matmul(x.astype(I64), weight.astype(I64)), 1)]
    terms += [(ops.sum_(weight.astype(I32), [weight.rank - 2]), -a)] if a else []
    terms += [(ops.sum_(x.astype(I32), [x.rank - 1]), -b)] if b else []
    offset = whole_bias(op, unit, mass) + count * a * b
    return _Sums(terms, mass + np.abs(offset), unit, offset if offset.any() else None)


def _in_one_rescale(sums: _Sums, output: Quantization) -> Value | None:
    ratio = one_if_all_equal(sums.unit / float(output.scale))
    shift = np.minimum(15 - np.frexp(ratio)[1], 62)
    multiplier = np.minimum(np.rint(np.ldexp(ratio, shift)), 2**15 - 1)
    is_exact_enough = (np.abs(np.ldexp(multiplier, -shift) / ratio - 1) * output.reach <= 1).all()
    if len(sums.terms) > 1 or sums.offset is not None or not is_exact_enough:
        return None
    if shift.min() < 2 or (sums.bound * ratio).max() >= 2**30:
        return None
    return rescaled_to(output, sums.terms[0][0], constant(multiplier, I16), constant(shift, I8))


def _in_two_rescales(sums: _Sums, output: Quantization) -> Value:
    dropped = one_if_all_equal(np.maximum(np.frexp(sums.bound)[1] - 28, 4))
    ratio = np.ldexp(sums.unit / float(output.scale), dropped)
    decline_unless(ratio.max() * (len(sums.terms) + 1) <= 1, "its output is far finer than its sums")
    total = constant(0 if sums.offset is None else np.rint(np.ldexp(sums.offset, -dropped)), I32)
    for term, factor in sums.terms:
        if term.dtype == I64:
            shift = 14 + dropped - (factor.bit_length() - 1)
            total += ops.rescale(term, constant(np.full(shift.shape, 2**14), I16), constant(shift, I8), dtype=I32)
        else:
            whole = ops.broadcast_to(term, (*term.shape[:-1], len(dropped))) if dropped.ndim else term
            part = ops.rescale(
                whole, *map(constant, multiplier_and_shift(abs(factor) / np.exp2(dropped, dtype=F64))), dtype=I32
            )
            total = total + part if factor > 0 else total - part
    return requantized(total, one_if_all_equal(ratio), 2**30, output)


def wide_product(op: Value) -> Value:
    weight, output, form = op.operands[1], op.attrs["output"], LayerForm.of(op)
    has_filters = weight.is_constant and (form.kind != "matmul" or weight.rank == 2)
    sums = _with_known_weights(op, form) if has_filters else _of_two_tensors(op, form)
    result = _in_one_rescale(sums, output)
    return (_in_two_rescales(sums, output) if result is None else result).reshape(op.shape)
