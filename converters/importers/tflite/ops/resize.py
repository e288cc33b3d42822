"""Resizing images."""

import numpy as np

from converters.importers.builders.resize import fixed_point_taps, take_nearest
from converters.importers.operands import ints
from converters.importers.tflite.grids import round_half_away, scaled
from converters.importers.tflite.node import any_op
from converters.ir import Array, TensorType, Value, constant, ops
from converters.ir.builder import check_constant_size, check_tensor_size
from converters.ir.types import F32, F64, I32, U8, is_float, require

_BITS = 10  # Of fraction, in an integer coordinate.


def _axes(x: Value, sizes: Value) -> list[tuple[int, int, int]]:
    """Each axis, with its length before and after."""
    wanted = ints(sizes, "size")
    require(x.rank == 4 and len(wanted) == 2 and min(wanted) > 0 and x.size != 0, "it takes an image and two sizes")
    check_tensor_size(TensorType(x.dtype, (x.shape[0], *wanted, x.shape[3])))
    check_constant_size(TensorType(F64, (4 * max(wanted),)))
    return [(axis, x.static_shape[axis], size) for axis, size in zip((1, 2), wanted, strict=True)]


def _centers(length: int, size: int, align_corners: bool, half_pixel: bool) -> Array:
    """In float32, which decides ties."""
    ends = int(align_corners and size > 1)
    scale = np.float32(length - ends) / np.float32(size - ends)
    return np.asarray((np.arange(size, dtype=F32) + (0.5 if half_pixel else 0)) * scale)


@any_op("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(x: Value, sizes: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    for axis, length, size in _axes(x, sizes):
        at = _centers(length, size, align_corners, half_pixel_centers)
        x = take_nearest(x, axis, round_half_away(at) if align_corners else np.floor(at))
    return x


def _float_taps(length: int, size: int, align_corners: bool, half_pixel: bool) -> ops.Taps:
    at = _centers(length, size, align_corners, half_pixel) - (0.5 if half_pixel else 0)
    below = np.floor(at).astype(I32)
    return ops.Taps(np.clip([below, below + 1], 0, length - 1), np.array([below + 1 - at, at - below], F64))


def _integer_taps(length: int, size: int, align_corners: bool, half_pixel: bool) -> ops.Taps:
    ends, unit = int(align_corners and size > 1), 1 << _BITS
    scale = (unit * (length - ends) + (size - ends) // 2) // (size - ends)
    at = np.arange(size) * scale + (scale // 2 - unit // 2 if half_pixel else 0)
    return fixed_point_taps(*np.divmod(at, unit), unit, length)


def _integer_bilinear(x: Value, rows: ops.Taps, columns: ops.Taps) -> Value:
    """The sum has 20 bits of fraction and ties away from zero. Split in two, it stays within int32 for int16 too."""
    tall = ops.apply_taps(scaled(x, 1), 1, rows)
    high, low = (ops.apply_taps(part, 2, columns) for part in (tall >> _BITS, tall & ((1 << _BITS) - 1)))
    is_negative = (high + (low >> _BITS) < 0).astype(I32)
    return ((high + ((low - is_negative) >> _BITS) + (1 << (_BITS - 1))) >> _BITS).astype(x.dtype)


@any_op("RESIZE_BILINEAR")
def resize_bilinear(x: Value, sizes: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    make_taps = _float_taps if is_float(x.dtype) or x.dtype == U8 else _integer_taps
    taps = [make_taps(length, size, align_corners, half_pixel_centers) for _, length, size in _axes(x, sizes)]
    if is_float(x.dtype):
        return ops.resize(x, axes=(1, 2), taps=taps)
    if x.dtype != U8:
        return _integer_bilinear(x, *taps)
    blended = ops.resize(x.astype(F32), axes=(1, 2), taps=taps)
    return ops.quantize(blended, constant(1, F32), constant(0, U8), ties_away=True)
