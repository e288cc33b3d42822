"""Imports the operators that sample an image between its pixels, at coordinates known only at run time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, cast

from converters.importers.onnx.ops.linear import conv_attributes
from converters.importers.onnx.ops.windows import channels_first, channels_last
from converters.importers.onnx.registry import NodeInfo, onnx_op
from converters.importers.operands import dims, one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import (
    Dim,
    guard_max,
    guard_same_shape,
    product_of,
    static,
)
from converters.ir.types import F32, I32, is_float, require


@onnx_op("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    one_of("mode", mode := mode.removeprefix("bi"), "linear", "nearest", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    sampled = ops.grid_sample(
        channels_last(x if is_float(x.dtype) else x.astype(F32)),
        grid,
        mode=cast(ops.SamplingMode, mode),
        padding=cast(ops.SamplingPadding, padding_mode),
        coordinates="centres" if align_corners else "edges",
    )
    return channels_first(sampled).astype(x.dtype)


@onnx_op("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """Replaces the standard's function body, which squeezes a batch of 1 away and then fails."""
    lengths = dims(size, "size")
    rank = len(lengths) - 2
    fits = rank in (2, 3) and guard_same_shape(theta.shape[1:], (rank, rank + 1))
    require(fits, f"theta {theta.type} doesn't fit a size of {len(lengths)} numbers")
    wide, ones = ops.at_least_float32(theta), (1,) * rank
    columns = [wide[..., k : k + 1].reshape((theta.shape[0], *ones, rank)) for k in range(rank + 1)]
    grid = columns[rank]
    for axis, length in enumerate(lengths[2:]):
        index = ops.iota((1, *ones[:axis], length, *ones[axis:]), axis + 1).astype(wide.dtype)
        # With aligned corners, an axis of one pixel is both −1 and 1. ONNX Runtime takes 1.
        from_end = length - 1 - index
        unit = 1 - 2 * from_end / guard_max(length - 1, 1) if align_corners else (2 * index + 1) / length - 1
        grid = grid + columns[rank - 1 - axis] * unit  # The grid lists the innermost axis first.
    return grid.astype(theta.dtype)


@onnx_op("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: NodeInfo,
) -> Value:
    """Loops over the samples of a bin, since without `sampling_ratio` their number depends on the region's size."""
    convention = coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "output_half_pixel")
    one_of("coordinate_transformation_mode", convention, "half_pixel", "output_half_pixel")
    one_of("mode", mode, "avg", "max")
    image, shape = channels_last(ops.at_least_float32(x)), (rois.shape[0], output_height, output_width)
    shift = 0.5 if convention == "half_pixel" else 0.0
    edges = rois.astype(image.dtype).reshape((shape[0], 1, 4)) * spatial_scale - shift
    batch = ops.wrap_index(batch_indices.astype(I32), length=x.shape[0]).reshape((shape[0], 1, 1))
    starts, bins, counts = [edges[..., 1:2], edges[..., 0:1]], [], []
    for start, end, parts in zip(starts, (edges[..., 3:4], edges[..., 2:3]), shape[1:], strict=True):
        bins.append((end - start if convention == "half_pixel" else ops.maximum(end - start, 1)) / parts)
        needed = ops.full((1, 1, 1), sampling_ratio, I32) if sampling_ratio > 0 else ops.ceil(bins[-1]).astype(I32)
        counts.append(ops.maximum(needed, 0))
    samples, combine = counts[0] * counts[1], ops.add if mode == "avg" else ops.maximum

    def taps(axis: int, sample: Value) -> list[ops.PixelTap]:
        size, within = (
            x.shape[2 + axis],
            (sample.astype(image.dtype) + 0.5) * bins[axis] / ops.maximum(counts[axis], 1).astype(image.dtype),
        )
        place = starts[axis] + ops.iota(shape, 1 + axis, image.dtype) * bins[axis] + within
        is_near = (place >= -1) & (place <= size)
        return [
            (index, ops.select(is_near, weight, 0))
            for index, weight in ops.pixel_taps(ops.clamped_to_axis(place, size), "linear")
        ]

    def body(now: list[Value]) -> list[Value]:
        number, total = now
        row = number / (across := ops.maximum(counts[1], 1))
        sample = reduce(combine, ops.weighted_pixels(image, batch, [taps(0, row), taps(1, number - row * across)]))
        total = ops.select(
            ops.for_channels(number < samples), ops.select(number > 0, combine(total, sample), sample), total
        )
        return [number + 1, total]

    most, zeros = ops.max_(samples, [0]).reshape(()), ops.full((*shape, x.shape[1]), 0, image.dtype)
    _, total = ops.while_loop([constant(0, I32), zeros], lambda now: now[0] < most, body)
    if mode == "avg":
        total /= ops.for_channels(ops.maximum(samples, 1).astype(image.dtype))
    return channels_first(total).astype(x.dtype)


@onnx_op("DeformConv", like=conv_attributes)
def deform_conv(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    offset_group: int = 1,
    **attributes: Any,
) -> Value:
    """Samples what each kernel position sees, and applies the weights to those samples as a 1×1 convolution."""
    sliding, groups = conv_attributes(x, weight, **attributes)
    window = replace(sliding.window, pads=tuple((static(before), static(after)) for before, after in sliding.pads))
    (batch, channels, *space), area = x.shape, math.prod(window.sizes)
    outputs = window.output_space(tuple(space))
    images, places = batch * offset_group, product_of(outputs)
    image = channels_last(ops.at_least_float32(x).reshape((images, channels // offset_group, *space)))

    def positions(sizes: Sequence[Dim], axis: int) -> Value:
        return ops.broadcast(ops.iota(sizes, axis, image.dtype), shape=sizes).reshape((-1,))

    def by_place(x: Value, width: int) -> Value:
        grouped = channels_last(x.astype(image.dtype)).reshape((batch, places, offset_group, area * width))
        return grouped.transpose((0, 2, 1, 3)).reshape((images, places, area, width))

    regular = [
        positions(outputs, axis).reshape((places, 1)) * window.strides[axis]
        + (positions(window.sizes, axis) * window.dilations[axis] - window.pads[axis][0])
        for axis in reversed(range(window.rank))
    ]
    points = ops.reverse(by_place(offsets, window.rank), axes=[3]) + ops.stack(regular, axis=2)
    points = points.reshape((images, *[1] * (window.rank - 1), places * area, window.rank))
    seen = ops.grid_sample(image, points, mode="linear", padding="zeros", coordinates="pixels")
    seen = seen.reshape((images, places, area, image.shape[-1]))
    if mask is not None:
        seen *= by_place(mask, 1)
    seen = seen.reshape((batch, offset_group, *seen.shape[1:])).transpose((0, 2, 3, 1, 4))
    columns = seen.reshape((batch, places, area, groups, weight.shape[1])).transpose((0, 1, 3, 2, 4))
    ones = (1,) * window.rank
    y = ops.conv(
        columns.reshape((batch, *outputs, area * channels)),
        channels_last(weight).reshape((weight.shape[0], *ones, area * weight.shape[1])).astype(image.dtype),
        ops.full(weight.shape[:1], 0, image.dtype) if bias is None else bias.astype(image.dtype),
        window=ops.Window.plain(ones),
        groups=groups,
    )
    return channels_first(y).astype(x.dtype)
