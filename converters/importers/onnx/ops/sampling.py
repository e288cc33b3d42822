"""Imports the operators that sample an image between its pixels, at coordinates known only at run time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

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
from converters.ir.types import F32, F64, I32, require

Tap = tuple[Value, Value]  # A pixel's index along one axis, and its weight.

_FAR = 2**24  # Coordinates are clipped to this. Beyond it, float32 has no fractions and indices could overflow.
_CUBIC = -0.75


def _widened(x: Value) -> Value:
    return x.astype(F64 if x.dtype == F64 else F32)


def _taps(place: Value, mode: str) -> list[Tap]:
    place = ops.clip(place, -_FAR, _FAR)
    if mode == "nearest":
        return [(ops.round_even(place).astype(I32), constant(1, place.dtype))]
    below, fraction = ops.floor(place).astype(I32), place - ops.floor(place)
    if mode == "linear":
        return [(below, 1 - fraction), (below + 1, fraction)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (fraction, 1 - fraction)]
    far = [_CUBIC * (((d - 5) * d + 8) * d - 4) for d in (fraction + 1, 2 - fraction)]
    return [(below + offset, weight) for offset, weight in enumerate((far[0], *near, far[1]), -1)]


def _clamped(index: Value, size: Dim) -> Value:
    return ops.minimum(ops.maximum(index, 0), size - 1)


def _weighted_pixels(image: Value, batch: Value, taps: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """Yields each tap's weighted pixels of a channels-last image, as [*places, channels].

    A pixel outside it is zero.
    """
    rows = image.reshape((product_of(image.shape[:-1]), image.shape[-1]))
    for corner in itertools.product(*taps):
        inside = [_clamped(index, size) for (index, _), size in zip(corner, image.shape[1:-1], strict=True)]
        is_inside = reduce(ops.and_, map(ops.equal, inside, (index for index, _ in corner)))
        pixels = ops.gather(rows, ops.flat_index([batch, *inside], image.shape[:-1]), axis=0)
        weight = reduce(ops.multiply, (weight for _, weight in corner))
        yield ops.select(_for_channels(is_inside), pixels * _for_channels(weight), 0)


def _for_channels(x: Value) -> Value:
    return x.reshape((*x.shape, 1))


def _reflected(index: Value, size: Dim, about_centres: bool) -> Value:
    period = guard_max(2 * size - 2 if about_centres else 2 * size, 1)
    folded = ops.wrap_index(ops.remainder(index, period), length=period)
    return ops.minimum(folded, (period if about_centres else period - 1) - folded)


@onnx_op("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    one_of("mode", mode := mode.removeprefix("bi"), "linear", "nearest", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    require(grid.rank == x.rank and grid.shape[-1] == x.rank - 2, "the grid doesn't fit the input's rank")
    image, taps = channels_last(_widened(x)), []
    for axis, size in enumerate(x.shape[2:]):
        column = x.rank - 3 - axis  # The grid lists the innermost axis first.
        unit = grid[..., column : column + 1].reshape(grid.shape[:-1]).astype(image.dtype)
        found = _taps((unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2, mode)
        if padding_mode == "border":
            found = [(_clamped(index, size), weight) for index, weight in found]
        elif padding_mode == "reflection":
            found = [(_reflected(index, size, bool(align_corners)), weight) for index, weight in found]
        taps.append(found)
    return channels_first(reduce(ops.add, _weighted_pixels(image, ops.iota(grid.shape[:-1], 0), taps))).astype(x.dtype)


@onnx_op("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """Replaces the standard's function body, which squeezes a batch of 1 away and then fails."""
    lengths = dims(size, "size")
    rank = len(lengths) - 2
    fits = rank in (2, 3) and guard_same_shape(theta.shape[1:], (rank, rank + 1))
    require(fits, f"theta {theta.type} doesn't fit a size of {len(lengths)} numbers")
    wide, ones = _widened(theta), (1,) * rank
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
    image, shape = channels_last(_widened(x)), (rois.shape[0], output_height, output_width)
    shift = 0.5 if convention == "half_pixel" else 0.0
    edges = rois.astype(image.dtype).reshape((shape[0], 1, 4)) * spatial_scale - shift
    batch = ops.wrap_index(batch_indices.astype(I32), length=x.shape[0]).reshape((shape[0], 1, 1))
    starts, bins, counts = [edges[..., 1:2], edges[..., 0:1]], [], []
    for start, end, parts in zip(starts, (edges[..., 3:4], edges[..., 2:3]), shape[1:], strict=True):
        bins.append((end - start if convention == "half_pixel" else ops.maximum(end - start, 1)) / parts)
        needed = ops.full((1, 1, 1), sampling_ratio, I32) if sampling_ratio > 0 else ops.ceil(bins[-1]).astype(I32)
        counts.append(ops.maximum(needed, 0))
    samples, combine = counts[0] * counts[1], ops.add if mode == "avg" else ops.maximum

    def taps(axis: int, sample: Value) -> list[Tap]:
        size, within = (
            x.shape[2 + axis],
            (sample.astype(image.dtype) + 0.5) * bins[axis] / ops.maximum(counts[axis], 1).astype(image.dtype),
        )
        place = starts[axis] + ops.iota(shape, 1 + axis, image.dtype) * bins[axis] + within
        is_near = (place >= -1) & (place <= size)
        return [(index, ops.select(is_near, weight, 0)) for index, weight in _taps(_clamped(place, size), "linear")]

    def body(now: list[Value]) -> list[Value]:
        number, total = now
        row = number / (across := ops.maximum(counts[1], 1))
        sample = reduce(combine, _weighted_pixels(image, batch, [taps(0, row), taps(1, number - row * across)]))
        total = ops.select(
            _for_channels(number < samples), ops.select(number > 0, combine(total, sample), sample), total
        )
        return [number + 1, total]

    most, zeros = ops.max_(samples, [0]).reshape(()), ops.full((*shape, x.shape[1]), 0, image.dtype)
    _, total = ops.while_loop([constant(0, I32), zeros], lambda now: now[0] < most, body)
    if mode == "avg":
        total /= _for_channels(ops.maximum(samples, 1).astype(image.dtype))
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
    """Gathers what each kernel position sees, and then takes a matrix product."""
    sliding, groups = conv_attributes(x, weight, **attributes)
    window = replace(sliding.window, pads=tuple((static(before), static(after)) for before, after in sliding.pads))
    (batch, channels, *space), area = x.shape, math.prod(window.sizes)
    outputs = window.output_space(tuple(space))
    shape = (batch * offset_group, area, product_of(outputs))
    image = channels_last(_widened(x).reshape((shape[0], channels // offset_group, *space)))
    moves = offsets.astype(image.dtype).reshape((*shape[:2], window.rank, shape[2]))

    def positions(sizes: Sequence[Dim], axis: int) -> Value:
        return ops.broadcast(ops.iota(sizes, axis, image.dtype), shape=sizes).reshape((-1,))

    taps = []
    for axis in range(window.rank):
        regular = _for_channels(positions(window.sizes, axis) * window.dilations[axis] - window.pads[axis][0])
        regular += positions(outputs, axis) * window.strides[axis]
        taps.append(_taps(regular + moves[:, :, axis : axis + 1].reshape(shape), "linear"))
    seen = reduce(ops.add, _weighted_pixels(image, ops.iota(shape, 0), taps))
    if mask is not None:
        seen *= mask.astype(image.dtype).reshape((*shape, 1))
    columns = channels_first(seen).reshape((batch, groups, channels // groups * area, shape[2]))
    y = ops.batched_matmul(weight.astype(image.dtype).reshape((groups, -1, columns.shape[2])), columns)
    y = y.reshape((batch, weight.shape[0], *outputs)).astype(x.dtype)
    return y if bias is None else y + bias.reshape((-1,) + (1,) * window.rank)
