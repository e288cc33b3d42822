"""The integer form of a grid sample. Positions are in fixed point, and weights have 28 fractional bits."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from converters.ir import Value, constant, ops
from converters.ir.symbols import is_symbolic, static
from converters.ir.types import F64, I8, I32, highest, lowest
from converters.passes import decline_unless
from converters.passes.quantized_lowering.fixed_point import requantized, widened
from converters.passes.quantized_lowering.sink import known_value

_BITS = 28
_ONE = 1 << _BITS
_MARGIN = 3  # Pixels. Further outside the image, only reflection tells one position from another.
_FURTHEST = 2**16  # Pixels.
_CUBIC_GAIN = 1.375  # The largest sum of the magnitudes of the cubic weights.


class _Position(NamedTuple):
    """A position along one axis."""

    pixel: Value  # The pixel at or before it. With mode=nearest, the nearest.
    fraction: Value  # With 28 bits.
    error: float  # In pixels.


def _known_position(x: Value, size: int, mode: ops.SamplingMode, coordinates: ops.Coordinates) -> _Position:
    position = ops.pixel_position(ops.at_least_float32(x), size, coordinates)
    (pixel, weight), *_ = ops.pixel_taps(position, "nearest" if mode == "nearest" else "linear")
    return _Position(pixel, constant(np.rint((1 - weight.array.astype(F64)) * _ONE), I32), 1 / _ONE)


def _position(
    x: Value,
    grid: ops.Quantization,
    size: int,
    *,
    mode: ops.SamplingMode,
    padding: ops.SamplingPadding,
    coordinates: ops.Coordinates,
) -> _Position:
    """Computes (x − zero point) × slope + middle, with as many fractional bits as int32 holds."""
    middle, end = ops.pixel_position(constant([0, 1], F64), size, coordinates).array.tolist()
    slope, zero = (end - middle) * float(grid.scale), int(grid.zero)
    low, high = int(lowest(grid.dtype)) - zero, int(highest(grid.dtype)) - zero
    if padding != "reflection" and slope:
        low = max(low, math.floor((-_MARGIN - middle) / slope))
        high = min(high, math.ceil((size + _MARGIN - middle) / slope))
    furthest = max(max(-low, high, 1) * slope, middle)
    decline_unless(furthest < _FURTHEST, "its coordinates reach too far")
    bits = min(29 - math.ceil(furthest).bit_length(), _BITS)
    steps = ops.clip(widened(x, zero), low, high)
    fixed = widened(steps, 0, slope * 2**bits) + round(middle * 2**bits)
    pixel, fraction = fixed >> bits, (fixed & (2**bits - 1)) << (_BITS - bits)
    if mode != "nearest":
        return _Position(pixel, fraction, 0.75 / 2**bits)
    # A tie must fall as it does in float. So a table has the least step that the float formula rounds past each pixel.
    every_step = np.arange(low, high + 1)
    reals = known_value(grid.dequantize(constant(every_step + zero, grid.dtype)))
    nearest = _known_position(reals, size, mode, coordinates).pixel.array
    pixels = np.arange(first := int(nearest[0]) - 1, int(nearest[-1]) + 1)
    thresholds = constant(low + np.searchsorted(nearest, pixels, side="right"), I32)
    return _Position(pixel + (steps >= ops.gather(thresholds, pixel - first, axis=0)).astype(I32), fraction, 0)


def _times(a: Value, b: Value) -> Value:
    return ops.multiply_shift(a, b, shift=_BITS)


def _taps(position: _Position, mode: ops.SamplingMode) -> list[ops.PixelTap]:
    pixel, after, before = position.pixel, position.fraction, _ONE - position.fraction
    if mode != "cubic":
        return [(pixel, before), (pixel + 1, after)] if mode == "linear" else [(pixel, constant(_ONE, I32))]
    a, a_plus_2, a_plus_3 = (constant(round((ops.CUBIC_COEFFICIENT + n) * _ONE), I32) for n in (0, 2, 3))
    near = [_times(_times(_times(d, a_plus_2) - a_plus_3, d), d) + _ONE for d in (after, before)]
    far = [_times(_times(_times(after, before), a), d) for d in (before, after)]
    return [(pixel + offset, weight) for offset, weight in enumerate((far[0], *near, far[1]), -1)]


def grid_sample(op: Value) -> Value:
    """Gathers the pixels as they are stored, and sums them with integer weights. The points may be float constants."""
    (image, points), (grid, *point_grids), output = op.operands, op.attrs["inputs"], op.attrs["output"]
    attrs, stored_bits = ops.core_attributes(op), 8 * grid.dtype.itemsize
    mode, padding, coordinates = attrs["mode"], attrs["padding"], attrs["coordinates"]
    decline_unless(not is_symbolic(image.shape[1:-1]), "the size of its image is open")
    taps, drift = [], 0.0
    for x, size in zip(ops.coordinates_by_axis(points), map(static, image.shape[1:-1]), strict=True):
        at = _position(x, point_grids[0], size, **attrs) if point_grids else _known_position(x, size, mode, coordinates)
        taps.append([(ops.padded_index(index, size, padding, coordinates), x) for index, x in _taps(at, mode)])
        drift += at.error

    # Each term has 28 − stored_bits fractional bits. Between bytes, a shorter weight saves the 64-bit product.
    is_narrow, terms = grid.dtype == output.dtype == I8, []
    for pixels, is_inside, weights in ops.tapped_pixels(image, ops.iota(points.shape[:-1], 0), taps):
        weight = ops.for_channels(ops.select(is_inside, reduce(_times, weights), 0))
        centered = widened(pixels, int(grid.zero))
        if is_narrow:
            terms.append(centered * ((weight + 2 ** (stored_bits - 1)) >> stored_bits))
        else:
            terms.append(ops.multiply_shift(centered, weight, shift=stored_bits))

    unit, ratio = 2.0 ** (stored_bits - _BITS), float(grid.scale) / float(output.scale)
    gain = _CUBIC_GAIN ** len(taps) if mode == "cubic" else 1
    steepest = 2**stored_bits * (1.5 * gain if mode == "cubic" else 1)  # In the image's steps per pixel.
    rounding = len(terms) * (unit / 2 * (grid.reach if is_narrow else 1) + 3 * len(taps) * grid.reach / _ONE)
    decline_unless((drift * steepest + rounding) * ratio <= 0.5, "its output is far finer than its input")
    return requantized(reduce(ops.add, terms), ratio * unit, (gain * grid.reach + 1) / unit, output)
