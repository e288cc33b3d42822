"""Convolutions and matrix products with a 16-bit operand.

Their sums have 48 bits. On TOSA nothing but a rescale with a 16-bit multiplier may read those, so a result that needs
more than one product, or a finer factor, first has each product shifted down to int32.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.symbols import static
from converters.ir.types import F64, I8, I16, I32, I64
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import multiplier_and_shift, requantized, rescaled_to, widened
from converters.passes.quantized_lowering.products import channel_axis_of, one_if_all_equal, weight_grids


@dataclass(frozen=True)
class _Sums:
    """Σ term × factor + offset. Arrays have an entry for each output channel."""

    terms: Sequence[tuple[Value, int]]  # In int64 with a power of two, or in int32 with any factor.
    bound: Array  # Of each term times its factor, and of the offset.
    unit: Array
    offset: Array | None = None


def _as_int16(x: Value, grid: Quantization) -> tuple[Value, int]:
    """With the zero point that is left."""
    if x.dtype == I16:
        return x, int(grid.zero)
    return widened(x, int(grid.zero)).astype(I16), 0


def whole_bias(op: Value, unit: Array, mass: Array) -> Array:
    """A bias that saturates the output whatever the input is cut down to one that still does."""
    output = op.attrs["output"]
    saturating = mass * unit + (output.reach + 1) * float(output.scale)
    real = np.clip(op.operands[2].array.astype(F64), -saturating, saturating)
    whole = np.rint(real / unit)
    slack = float(output.scale) / 4 + np.abs(real) * 2.0**-22
    decline_unless((np.abs(real - whole * unit) <= slack).all(), "its bias is finer than its sums")
    return np.asarray(whole)


def _bytes_of(weights: Array) -> list[Array]:
    """The digits in base 256, from the lowest up, each from −128 to 127."""
    digits = [weights.astype(I8)]
    while (weights := (weights - digits[-1]) >> 8).any():
        digits.append(weights.astype(I8))
    return digits


def _is_plain(attrs: Mapping[str, Any]) -> bool:
    window = attrs["window"]
    return bool(attrs["groups"] == 1 and window.dilations == (1, 1) and window.pads_below_kernel)


def _as_convolution(op: Value, x: Value, zero: int, filters: Array) -> tuple[Callable[..., Value], Array]:
    """A function of filters and a bias, and the filters for it. It is one op on TOSA, since sums can't be moved there.

    Padding is zero in a 16-bit convolution, so any other is added before.
    """
    if op.attrs["kind"] == "matmul":
        image, window = x.reshape((1, 1, -1, x.shape[-1])), ops.Window.plain((1, 1))
        return partial(ops.conv, image, window=window, groups=1), filters.reshape(len(filters), 1, 1, -1)
    attrs = ops.core_attributes(op)
    if x.rank == 3:
        x, filters = x.reshape((x.shape[0], 1, *x.shape[1:])), filters[:, None]
        attrs["window"] = attrs["window"].with_unit_axes(1, 0)
    window = attrs["window"]
    if op.attrs["kind"] == "conv_transpose":
        if not zero and _is_plain(attrs):
            return partial(ops.conv_transpose, x, **attrs), filters
        x = ops.spread(x, (1, *window.strides, 1), zero)
        x = ops.pad_or_crop(x, [(0, 0), *ops.transposed_pads(window), (0, 0)], zero)
        filters = np.flip(filters, tuple(range(1, filters.ndim - 1)))
        window = replace(window.unpadded(), strides=(1,) * window.rank)
    elif zero:
        x, window = ops.pad_for(x, window, zero), window.unpadded()
    return partial(ops.conv, x, window=window, groups=attrs["groups"]), filters


def _with_known_weights(op: Value) -> _Sums:
    """A convolution for each byte of the weights, less their zero point. Symmetric int8 weights have one."""
    x_grid, out_scale, (scale, weight_zero) = op.attrs["inputs"][0], float(op.attrs["output"].scale), weight_grids(op)
    x, zero = _as_int16(op.operands[0], x_grid)
    filters = np.moveaxis(op.operands[1].array, channel_axis_of(op), 0)
    if filters.dtype != I8 or weight_zero.any():
        filters = filters.astype(I32) - weight_zero.reshape(-1, *[1] * (filters.ndim - 1))
    rows = filters.reshape(len(filters), -1)
    mass = np.abs(rows, dtype=I32).sum(1, F64) * x_grid.reach
    unit = float(x_grid.scale) * scale.astype(F64)
    if (is_dead := mass * unit < out_scale / 16).any():  # Only its bias counts, which so fine a scale can't hold.
        rows, mass = np.where(is_dead[:, None], 0, rows), np.where(is_dead, 0, mass)
        filters, unit = rows.reshape(filters.shape), np.where(is_dead, out_scale / 256, unit)
    bias = whole_bias(op, unit, mass) - zero * rows.sum(1, F64)

    convolve, filters = _as_convolution(op, x, zero, filters)
    terms, bound = [], np.abs(bias)
    for place, digits in enumerate([filters] if filters.dtype == I8 else _bytes_of(filters)):
        bound = bound + np.abs(digits, dtype=I32).reshape(len(digits), -1).sum(1, F64) * 256**place * 2**15
        decline_unless(bound.max() < 2**47, "its sums could overflow 48 bits")
        own_bias = constant(bias if place == 0 else np.zeros_like(bias), I64)
        terms.append((convolve(constant(digits), own_bias), 256**place))
    return _Sums(terms, bound, unit)


def _of_two_tensors(op: Value) -> _Sums:
    """Σ (x − a)(w − b) = Σ xw − a Σ w − b Σ x + n a b."""
    decline_unless(op.attrs["kind"] == "matmul", "its 16-bit filters are computed at run time")
    (x_grid, weight_grid), (scale, weight_zero) = op.attrs["inputs"], weight_grids(op)
    decline_unless((weight_zero == weight_zero[0]).all(), "its operands have several zero points")
    x, a = _as_int16(op.operands[0], x_grid)
    weight, b = _as_int16(op.operands[1], replace(weight_grid, zero=weight_zero[0]))
    count, unit = static(x.shape[-1]), float(x_grid.scale) * scale.astype(F64)
    decline_unless(count < 2**16, "its sums could overflow 48 bits")
    terms = [(ops.matmul(x.astype(I64), weight.astype(I64)), 1)]
    terms += [(ops.sum_(weight.astype(I32), [weight.rank - 2]), -a)] if a else []
    terms += [(ops.sum_(x.astype(I32), [x.rank - 1]), -b)] if b else []
    mass = np.full(len(unit), float(count * x_grid.reach * weight_grid.reach))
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
    weight, output = op.operands[1], op.attrs["output"]
    has_filters = weight.is_constant and (op.attrs["kind"] != "matmul" or weight.rank == 2)
    sums = _with_known_weights(op) if has_filters else _of_two_tensors(op)
    result = _in_one_rescale(sums, output)
    return (_in_two_rescales(sums, output) if result is None else result).reshape(op.shape)
