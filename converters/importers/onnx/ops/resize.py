"""Imports Resize and Upsample."""

import math
from collections.abc import Sequence

import numpy as np

from converters.importers.builders.resize import (
    filter_taps,
    nearest_indices,
    resize_open_axis,
    source_coordinates,
    take_nearest,
)
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import axes_in, dims, known, one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import (
    Dim,
    Size,
    is_symbolic,
    static,
)
from converters.ir.types import F32, is_float, require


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
            x = resize_open_axis(x, axis, size, mode, coordinate_transformation_mode, nearest_mode)
            continue
        length, size = static(length), static(size)
        at = source_coordinates(coordinate_transformation_mode, length, size, scale, region)
        if crops:
            outside = outside | ((at < 0) | (at > length - 1)).reshape(ops.replaced([1] * x.rank, axis, -1))
        if mode == "nearest":
            x = take_nearest(x, axis, nearest_indices(at, nearest_mode, scale))
        else:
            stretch = min(scale, 1) if antialias else 1
            taps[axis] = filter_taps(at, length, mode, cubic_coeff_a, stretch, bool(exclude_outside))
    if taps:
        blended = ops.resize(x if is_float(x.dtype) else x.astype(F32), axes=list(taps), taps=list(taps.values()))
        x = ops.convert(blended, dtype=x.dtype, nearest=bool(antialias) or mode == "cubic")
    return ops.select(constant(outside), constant(extrapolation_value, x.dtype), x)


def _targets(lengths: list[Dim], scales: Value | None, sizes: Value | None, policy: str) -> list[tuple[Dim, float]]:
    """Returns the output size and the scale of each resized axis."""
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if sizes is not None and sizes.size:
        wanted = [  # An open axis's scale only tells whether it stays as it is.
            (
                size,
                float(size == length)
                if policy == "stretch" and is_symbolic((size, length))
                else static(size) / static(length),
            )
            for size, length in zip(dims(sizes, "sizes"), lengths, strict=True)
        ]
        if policy == "stretch":
            return wanted
        common = (min if policy == "not_larger" else max)(scale for _, scale in wanted)
        return [(math.floor(common * static(length) + 0.5), common) for length in lengths]
    require(scales is not None and scales.size == len(lengths), "it needs scales or sizes, one for each axis")
    assert scales is not None
    factors = known(scales, "scales").astype(F32)
    require((factors > 0).all(), "scales must be positive")
    return [(_scaled(length, factor), float(factor)) for factor, length in zip(factors, lengths, strict=True)]


def _scaled(length: Dim, factor: np.float32) -> Dim:
    if factor % 1 == 0:
        return length * int(factor)
    divisor = round(1 / float(factor))
    # A smaller factor could round the size down.
    is_exact = factor == np.float32(1 / max(divisor, 1)) and float(factor) * divisor >= 1
    if isinstance(length, Size) and is_exact and length // divisor * divisor == length:
        return length // divisor
    return int(factor * np.float32(static(length)))
