"""Imports the operators that resize images."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from converters.importers.builders.resize import resize_open_axis, take_nearest
from converters.importers.operands import dims
from converters.importers.tflite.grids import round_half_away, scaled
from converters.importers.tflite.node import Node, any_op
from converters.ir import Array, TensorType, Value, constant, ops
from converters.ir.builder import check_constant_size, check_tensor_size
from converters.ir.symbols import Dim, NeedsStaticShape, Size, guard_at_least, guard_greater, is_symbolic, static
from converters.ir.types import F32, F64, I8, I32, U8, ceil_log2, is_float, require

_BITS = 10  # The fraction bits of an integer coordinate.
_UNIT = 1 << _BITS
_LONGEST_CHECKED = 1 << 16  # The longest open axis on which a float32 coordinate is checked to floor exactly.


def _axes(x: Value, sizes: Value) -> list[tuple[int, Dim, Dim]]:
    """Returns each spatial axis with its input and output length."""
    wanted = dims(sizes, "size")
    fits = x.rank == 4 and len(wanted) == 2 and all(guard_greater(n, 0) for n in wanted) and x.size != 0
    require(fits, "it needs an input of rank 4 and two positive sizes")
    check_tensor_size(TensorType(x.dtype, (x.shape[0], *wanted, x.shape[3])))
    check_constant_size(TensorType(F64, (4 * max((n for n in wanted if isinstance(n, int)), default=0),)))
    return [(axis, x.shape[axis], size) for axis, size in zip((1, 2), wanted, strict=True)]


def _centers(length: int, size: int, align_corners: bool, half_pixel: bool, count: int) -> Array:
    """Returns the input coordinates of the first `count` outputs. LiteRT's float32 rounding decides ties."""
    ends = int(align_corners and size > 1)
    scale = np.float32(length - ends) / np.float32(size - ends)
    return np.asarray((np.arange(count, dtype=F32) + (0.5 if half_pixel else 0)) * scale)


def _nearest_on_open_axis(x: Value, axis: int, size: Dim, align_corners: bool, half_pixel: bool) -> Value:
    """Repeats each element a whole number of times. Any other ratio has ties, which float32 rounding decides."""
    times = size // (length := x.shape[axis])
    if isinstance(times, int) and times * length == size and not align_corners:
        repeats = np.array_equal(
            np.floor(_centers(1, times, False, half_pixel, _LONGEST_CHECKED)), np.arange(_LONGEST_CHECKED) // times
        )
        if times.bit_count() == 1 or (repeats and guard_at_least(_LONGEST_CHECKED, size)):
            rows = ops.stack([x], axis + 1)
            repeated = ops.broadcast(rows, shape=ops.replaced(rows.shape, axis + 1, times))
            return repeated.reshape(ops.replaced(x.shape, axis, size))
    raise NeedsStaticShape(next(n for n in (length, size) if isinstance(n, Size)))


@any_op("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(x: Value, sizes: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    for axis, length, size in _axes(x, sizes):
        if isinstance(length, Size) or isinstance(size, Size):
            x = _nearest_on_open_axis(x, axis, size, align_corners, half_pixel_centers)
        else:
            at = _centers(length, size, align_corners, half_pixel_centers, size)
            x = take_nearest(x, axis, round_half_away(at) if align_corners else np.floor(at))
    return x


def _float_taps(length: int, size: int, align_corners: bool, half_pixel: bool) -> ops.Taps:
    at = _centers(length, size, align_corners, half_pixel, size) - (0.5 if half_pixel else 0)
    below = np.floor(at).astype(I32)
    return ops.Taps(np.clip([below, below + 1], 0, length - 1), np.array([below + 1 - at, at - below], F64))


def _integer_steps(length: Dim, size: Dim, align_corners: bool, half_pixel: bool) -> tuple[Value, Value]:
    """Returns the distance between two outputs and the place of the first, with 10 fraction bits."""
    ends = int(align_corners and size != 1)
    steps = ops.maximum(constant(size - ends, I32), 1)
    step = (constant(length - ends, I32) * _UNIT + (steps >> 1)) / steps
    return step, (step >> 1) - _UNIT // 2 if half_pixel else constant(0, I32)


def _integer_taps(length: Dim, size: Dim, *convention: bool) -> ops.Taps:
    """Returns LiteRT's taps, with weights that add up to the least power of two."""
    step, start = (int(x.array) for x in _integer_steps(length, size, *convention))
    common = math.gcd(_UNIT, step, start)
    return ops.Taps.linear(ops.Sampling(_UNIT // common, step // common, start // common), static(size), static(length))


def _integer_blend(x: Value, axis: int, size: Dim, *convention: bool) -> Value:
    """Interpolates int32 along one axis, which may be open. The result has 10 more fraction bits."""
    step, start = _integer_steps(x.shape[axis], size, *convention)
    at = ops.iota((size,), 0) * step + start
    below, weight = at >> _BITS, (at & (_UNIT - 1)).reshape(ops.replaced([1] * x.rank, axis, -1))
    return ops.gather(x, below, axis=axis) * (_UNIT - weight) + ops.gather(x, below + 1, axis=axis) * weight


def _byte_bilinear(x: Value, rows: ops.Taps, columns: ops.Taps) -> Value:
    """Doubles each axis's weights, so that a double rounding's nudge of one is just enough to send ties away from 0."""
    taps = [ops.Taps(one.indices, one.weights * 2) for one in (rows, columns)]
    total = math.prod(int(one.weights[:, 0].sum()) for one in taps)
    shift = constant(30 + ceil_log2(total), I8)
    return ops.rescale(ops.resize(x, axes=[1, 2], taps=taps), constant(1 << 30, I32), shift, dtype=I8, twice=True)


def _bilinear_in_reals(x: Value, taps: Sequence[ops.Taps]) -> Value:
    scale, zero = constant(1, F32), constant(0, x.dtype)
    fractions = [ops.Taps(one.indices, one.weights / one.weights.sum(0)) for one in taps]
    return ops.quantize(ops.resize(ops.dequantize(x, scale, zero), axes=[1, 2], taps=fractions), scale, zero)


def _integer_bilinear(x: Value, height: Dim, width: Dim, *convention: bool) -> Value:
    """Interpolates with 20 fraction bits, and rounds ties away from zero.

    Split in two, the sum fits int32 for int16 too.
    """
    tall = _integer_blend(scaled(x, 1), 1, height, *convention)
    high, low = (_integer_blend(part, 2, width, *convention) for part in (tall >> _BITS, tall & ((1 << _BITS) - 1)))
    is_negative = (high + (low >> _BITS) < 0).astype(I32)
    return ((high + ((low - is_negative) >> _BITS) + (1 << (_BITS - 1))) >> _BITS).astype(x.dtype)


def _float_bilinear(x: Value, axes: Sequence[tuple[int, Dim, Dim]], align_corners: bool, half_pixel: bool) -> Value:
    require(not (align_corners and half_pixel), "it has both align_corners and half_pixel_centers")
    convention = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
    taps = {}
    for axis, length, size in axes:
        if isinstance(length, Size) or isinstance(size, Size):
            x = resize_open_axis(x, axis, size, "linear", convention, "")
        else:
            taps[axis] = _float_taps(length, size, align_corners, half_pixel)
    return ops.resize(x, axes=list(taps), taps=list(taps.values())) if taps else x


@any_op("RESIZE_BILINEAR")
def resize_bilinear(
    x: Value, sizes: Value, *, align_corners: bool = False, half_pixel_centers: bool = False, node: Node
) -> Value:
    axes = _axes(x, sizes)
    if is_float(x.dtype):
        return _float_bilinear(x, axes, align_corners, half_pixel_centers)
    if x.dtype != U8:
        general = partial(_integer_bilinear, x, axes[0][2], axes[1][2], align_corners, half_pixel_centers)
        if is_symbolic([size for _, *lengths in axes for size in lengths]):
            return general()
        taps = [_integer_taps(length, size, align_corners, half_pixel_centers) for _, length, size in axes]
        exact = _byte_bilinear(x, *taps) if x.dtype == I8 else general()
        return node.with_quick_form(exact, partial(_bilinear_in_reals, taps=taps), x)
    blended = _float_bilinear(
        ops.dequantize(x, constant(1, F32), constant(0, U8)), axes, align_corners, half_pixel_centers
    )
    return ops.quantize(blended, constant(1, F32), constant(0, U8), ties_away=True)
