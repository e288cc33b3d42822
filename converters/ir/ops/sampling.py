"""Sampling of an image between its pixels, at coordinates that may be known only at run time."""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce as fold
from typing import Literal

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.composites import wrap_index
from converters.ir.ops.elementwise import (
    add,
    and_,
    clip,
    equal,
    floor,
    maximum,
    minimum,
    multiply,
    remainder,
    round_even,
    select,
)
from converters.ir.ops.movement import gather, iota
from converters.ir.ops.sorting import flat_index
from converters.ir.symbols import Dim, guard_equal, guard_max, product_of
from converters.ir.types import F32, F64, I32, TensorType, is_float, require

SamplingMode = Literal["linear", "nearest", "cubic"]
SamplingPadding = Literal["zeros", "border", "reflection"]
# Coordinates count pixels, or run from −1 to 1 between the outer pixels' centres, or between their outer edges.
Coordinates = Literal["pixels", "centres", "edges"]
PixelTap = tuple[Value, Value]  # A pixel's index along one axis, and its weight.

CUBIC_COEFFICIENT = -0.75
_FAR = 2**24  # Coordinates are clipped to this. Beyond it, float32 has no fractions and indices could overflow.


@primitive()
def grid_sample(
    image: Value, points: Value, *, mode: SamplingMode, padding: SamplingPadding, coordinates: Coordinates
) -> TensorType:
    """Interpolates a channels-last image at the given points, as ONNX's GridSample does.

    `points` is [batch, …, one coordinate for each spatial axis], with the innermost axis first.
    """
    require(is_float(image.dtype) and is_float(points.dtype), f"floats are needed, got {image.dtype}, {points.dtype}")
    require(
        points.rank == image.rank > 2 and points.shape[-1] == image.rank - 2, "the grid doesn't fit the input's rank"
    )
    require(guard_equal(image.shape[0], points.shape[0]), "the grid and the input differ in batch size")
    return TensorType(image.dtype, (*points.shape[:-1], image.shape[-1]))


def at_least_float32(x: Value) -> Value:
    return x.astype(F64 if x.dtype == F64 else F32)


def coordinates_by_axis(points: Value) -> list[Value]:
    """Splits the points into their coordinates, with the outermost axis first."""
    return [points[..., n : n + 1].reshape(points.shape[:-1]) for n in reversed(range(points.rank - 2))]


def pixel_position(x: Value, size: Dim, coordinates: Coordinates) -> Value:
    if coordinates == "pixels":
        return x
    return (x + 1) / 2 * (size - 1) if coordinates == "centres" else ((x + 1) * size - 1) / 2


def pixel_taps(position: Value, mode: SamplingMode) -> list[PixelTap]:
    position = clip(position, -_FAR, _FAR)
    if mode == "nearest":
        return [(round_even(position).astype(I32), constant(1, position.dtype))]
    below, fraction, a = floor(position).astype(I32), position - floor(position), CUBIC_COEFFICIENT
    if mode == "linear":
        return [(below, 1 - fraction), (below + 1, fraction)]
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (fraction, 1 - fraction)]
    far = [a * (((d - 5) * d + 8) * d - 4) for d in (fraction + 1, 2 - fraction)]
    return [(below + offset, weight) for offset, weight in enumerate((far[0], *near, far[1]), -1)]


def clamped_to_axis(index: Value, size: Dim) -> Value:
    return minimum(maximum(index, 0), size - 1)


def padded_index(index: Value, size: Dim, padding: SamplingPadding, coordinates: Coordinates) -> Value:
    """Maps an index outside the image to the pixel that the padding repeats there. With zeros it stays outside."""
    if padding != "reflection":
        return clamped_to_axis(index, size) if padding == "border" else index
    about_centres = coordinates == "centres"
    period = guard_max(2 * size - 2 if about_centres else 2 * size, 1)
    folded = wrap_index(remainder(index, period), length=period)
    return minimum(folded, (period if about_centres else period - 1) - folded)


def for_channels(x: Value) -> Value:
    return x.reshape((*x.shape, 1))


def tapped_pixels(
    image: Value, batch: Value, taps: Sequence[Sequence[PixelTap]]
) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Yields, for each choice of one tap per axis, its pixels, whether they are inside the image, and its weights."""
    rows = image.reshape((product_of(image.shape[:-1]), image.shape[-1]))
    for corner in itertools.product(*taps):
        inside = [clamped_to_axis(index, size) for (index, _), size in zip(corner, image.shape[1:-1], strict=True)]
        is_inside = fold(and_, map(equal, inside, (index for index, _ in corner)))
        pixels = gather(rows, flat_index([batch, *inside], image.shape[:-1]), axis=0)
        yield pixels, is_inside, [weight for _, weight in corner]


def weighted_pixels(image: Value, batch: Value, taps: Sequence[Sequence[PixelTap]]) -> Iterator[Value]:
    """Yields each tap's weighted pixels of a channels-last image, as [*points, channels]. One outside it is zero."""
    for pixels, is_inside, weights in tapped_pixels(image, batch, taps):
        yield select(for_channels(is_inside), pixels * for_channels(fold(multiply, weights)), 0)


@grid_sample.decomposition
def _sample_by_gathers(
    image: Value, points: Value, *, mode: SamplingMode, padding: SamplingPadding, coordinates: Coordinates
) -> Value:
    wide, taps = at_least_float32(image), []
    for x, size in zip(coordinates_by_axis(points), image.shape[1:-1], strict=True):
        found = pixel_taps(pixel_position(x.astype(wide.dtype), size, coordinates), mode)
        taps.append([(padded_index(index, size, padding, coordinates), weight) for index, weight in found])
    return fold(add, weighted_pixels(wide, iota(points.shape[:-1], 0), taps)).astype(image.dtype)
