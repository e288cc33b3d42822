"""Resize and Upsample. Where sizes are static, which inputs an output blends is worked out here, once."""

import math
from collections.abc import Sequence

import numpy as np

from converters.importers.onnx.registry import axes_in, ints, known, one_of, onnx_op
from converters.ir import Array, Value, constant, ops
from converters.ir.builder import check_constant_size
from converters.ir.symbols import NeedsStaticShape, Size, is_symbolic
from converters.ir.types import F32, F64, I32, TensorType, is_float, require


@onnx_op("Upsample")
def upsample_by_attribute(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return upsample(x, constant(scales, F32), mode=mode)


@onnx_op("Upsample", since=9)
@onnx_op("Resize", since=10)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    mode = "linear" if mode == "bilinear" else mode
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="simple")


@onnx_op("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    one_of("mode", mode, "nearest", "linear", "cubic")
    resized = axes_in(axes, x.rank) if axes else list(range(x.rank))
    lengths = [x.shape[axis] for axis in resized]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = np.tile([0.0, 1.0], (len(resized), 1))
    if crops and roi is not None and roi.size:
        regions = known(roi, "roi").reshape(2, -1).T
    targets = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)

    taps, outside = {}, np.zeros((1,) * x.rank, bool)
    for axis, length, (size, scale), region in zip(resized, lengths, targets, regions, strict=True):
        if size == length and scale == 1 and tuple(region) == (0, 1):
            continue
        if is_symbolic((length, size)) and not (antialias or exclude_outside):
            x = _resized_open(x, axis, size, mode, coordinate_transformation_mode, nearest_mode)
            continue
        at = _coordinates(coordinate_transformation_mode, length, size, scale, region)
        if crops:
            outside = outside | ((at < 0) | (at > length - 1)).reshape(ops.replaced([1] * x.rank, axis, -1))
        if mode == "nearest":
            x = ops.gather(x, constant(np.clip(_nearest(at, nearest_mode, scale), 0, length - 1)), axis=axis)
        else:
            stretch = min(scale, 1) if antialias else 1
            taps[axis] = _filter_taps(at, length, mode, cubic_coeff_a, stretch, bool(exclude_outside))
    if taps:
        blended = ops.resize(x if is_float(x.dtype) else x.astype(F32), axes=list(taps), taps=list(taps.values()))
        x = ops.convert(blended, dtype=x.dtype, nearest=bool(antialias) or mode == "cubic")
    return ops.select(constant(outside), constant(extrapolation_value, x.dtype), x)


def _targets(lengths: list[int], scales: Value | None, sizes: Value | None, policy: str) -> list[tuple[int, float]]:
    """The output size and the scale of each resized axis."""
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if sizes is not None and sizes.size:
        wanted = [  # An open axis needs no scale, but for telling that it stays as it is.
            (size, float(size == length) if policy == "stretch" and is_symbolic((size, length)) else size / length)
            for size, length in zip(ints(sizes, "sizes"), lengths, strict=True)
        ]
        if policy == "stretch":
            return wanted
        common = (min if policy == "not_larger" else max)(scale for _, scale in wanted)
        return [(math.floor(common * length + 0.5), common) for length in lengths]
    require(scales is not None and scales.size == len(lengths), "it needs scales or sizes, one for each axis")
    assert scales is not None
    factors = known(scales, "scales").astype(F32)
    require((factors > 0).all(), "scales must be positive")
    return [(_scaled(length, factor), float(factor)) for factor, length in zip(factors, lengths, strict=True)]


def _scaled(length: int, factor: np.float32) -> int:
    return length * int(factor) if factor % 1 == 0 else int(factor * np.float32(int(length)))


def _resized_open(x: Value, axis: int, size: int, mode: str, convention: str, nearest_mode: str) -> Value:
    """Along an open axis. Linear is continuous, so its coordinates may be computed at run time. Nearest has ties, and
    takes only a whole factor, with which they repeat for each input."""
    length, index = x.shape[axis], ops.iota((size,), 0)
    times = size // length
    repeats = convention in ("half_pixel", "pytorch_half_pixel", "asymmetric")
    if mode == "nearest" and repeats and isinstance(times, int) and times * length == size:
        offsets = _nearest(_coordinates(convention, 2, 2 * times, times, np.zeros(2))[times:], nearest_mode, times) - 1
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


def _coordinates(mode: str, length: int, size: int, scale: float, region: Array) -> Array:
    """Where each output lies in the input. In float32, as runtimes do: that decides ties in nearest mode."""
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


def _nearest(at: Array, mode: str, scale: float) -> Array:
    modes: dict[str, Array] = {
        "round_prefer_floor": np.ceil(at - 0.5),
        "round_prefer_ceil": np.floor(at + 0.5),
        "floor": np.floor(at),
        "ceil": np.ceil(at),
        "simple": np.ceil(at) if scale < 1 else np.floor(at),  # Before opset 11, as ONNX Runtime does it.
    }
    one_of("nearest_mode", mode, *modes)
    return modes[mode].astype(np.int32)


def _filter_taps(at: Array, length: int, mode: str, a: float, stretch: float, exclude_outside: bool) -> ops.Taps:
    """With antialiasing the filter widens by 1 / stretch."""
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
