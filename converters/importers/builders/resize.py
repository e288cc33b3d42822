"""Resizes one axis at a time: finds where each output lies in the input, and which inputs it takes or blends."""

import math

import numpy as np

from converters.importers.operands import one_of
from converters.ir import Array, Value, constant, ops
from converters.ir.builder import check_constant_size
from converters.ir.symbols import (
    Dim,
    NeedsStaticShape,
    Size,
    static,
)
from converters.ir.types import F32, F64, I32, TensorType, is_float


def source_coordinates(mode: str, length: int, size: int, scale: float, region: Array) -> Array:
    """Returns each output's coordinate in the input.

    Runtimes compute it in float32, which decides ties in nearest mode.
    """
    check_constant_size(TensorType(F32, (size,)))
    index, factor = np.arange(size, dtype=F32), np.float32(scale)
    start, end = region.astype(F32)
    centers = (index + 0.5) / factor
    spread = index * np.float32(length - 1) / np.float32(max(size - 1, 1))
    modes: dict[str, Array] = {
        "half_pixel": centers - 0.5,
        "half_pixel_symmetric": np.float32(length / 2 * (1 - size / (scale * length))) + centers - 0.5,
        "pytorch_half_pixel": centers - 0.5 if size > 1 else index,
        "tf_half_pixel_for_nn": centers,
        "align_corners": spread,
        "asymmetric": index / factor,
        "tf_crop_and_resize": (
            start * np.float32(length - 1) + spread * (end - start)
            if size > 1
            else index + (start + end) * np.float32((length - 1) / 2)
        ),
    }
    one_of("coordinate_transformation_mode", mode, *modes)
    return modes[mode].astype(F64)


def nearest_indices(at: Array, mode: str, scale: float) -> Array:
    modes: dict[str, Array] = {
        "round_prefer_floor": np.ceil(at - 0.5),
        "round_prefer_ceil": np.floor(at + 0.5),
        "floor": np.floor(at),
        "ceil": np.ceil(at),
        "simple": np.ceil(at) if scale < 1 else np.floor(at),  # ONNX Runtime does this before opset 11.
    }
    one_of("nearest_mode", mode, *modes)
    return modes[mode].astype(np.int32)


def take_nearest(x: Value, axis: int, indices: Array) -> Value:
    """Gathers along an axis. An index past an edge takes the edge."""
    taps = ops.Taps.nearest(np.clip(indices, 0, static(x.shape[axis]) - 1))
    return ops.resize_nearest(x, axes=[axis], taps=[taps])


def filter_taps(at: Array, length: int, mode: str, a: float, stretch: float, exclude_outside: bool) -> ops.Taps:
    """Returns the taps of a linear filter, or a cubic one with the coefficient `a`.

    Antialiasing widens the filter by 1 / stretch.
    """
    reach = math.ceil((1 if mode == "linear" else 2) / stretch)
    indices = np.floor(at).astype(np.int32) + np.arange(1 - reach, reach + 1, dtype=np.int32)[:, None]
    d = np.abs(indices - at) * stretch
    if mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        inner, outer = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, inner, np.where(d < 2, outer, 0))
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < length))
    totals = weights.sum(0)
    return ops.Taps(np.clip(indices, 0, length - 1), weights / np.where(totals == 0, 1, totals))


def resize_open_axis(x: Value, axis: int, size: Dim, mode: str, convention: str, nearest_mode: str) -> Value:
    """Resizes along an open axis.

    Linear interpolation is continuous, so its coordinates may be computed at run time. Nearest has ties, so it takes
    only a whole factor, with which the same ties repeat for each input.
    """
    length, index = x.shape[axis], ops.iota((size,), 0)
    times = size // length
    repeats = convention in ("half_pixel", "pytorch_half_pixel", "asymmetric")
    if mode == "nearest" and repeats and isinstance(times, int) and times * length == size:
        offsets = (
            nearest_indices(
                source_coordinates(convention, 2, 2 * times, times, np.zeros(2))[times:], nearest_mode, times
            )
            - 1
        )
        taken = index / times + ops.gather(constant(offsets), ops.remainder(index, times), axis=0)
        return ops.gather(x, taken, axis=axis)
    if mode != "linear" or not is_float(x.dtype) or not (repeats or convention == "align_corners"):
        raise NeedsStaticShape(next(n for n in (length, size) if isinstance(n, Size)))
    place, inputs, outputs = index.astype(F32), constant(length, F32), constant(size, F32)
    if convention == "align_corners":
        place *= (inputs - 1) / ops.maximum(outputs - 1, 1)
    elif convention == "asymmetric":
        place *= inputs / outputs
    else:
        place = ops.select((outputs > 1) | (convention == "half_pixel"), (place + 0.5) * (inputs / outputs) - 0.5, 0)
    below = ops.floor(place)
    low, high = (ops.gather(x, below.astype(I32) + step, axis=axis) for step in (0, 1))
    weight = (place - below).astype(x.dtype).reshape(ops.replaced([1] * x.rank, axis, size))
    return low * (1 - weight) + high * weight
