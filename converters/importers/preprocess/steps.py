"""Builds the ops that turn a camera's bytes into a model's input."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from converters.formats.pixels import LUMA, ImageInput, to_yuv
from converters.importers.builders.resize import take_nearest
from converters.ir import Array, Value, constant, ops
from converters.ir.symbols import product_of, static
from converters.ir.types import F32, I8, U8

_PIXELS_IN_A_BLOCK = 16  # At least so many results fill a vector.
_DEEPEST_PIECE = 128
_DEEPEST_BLOCK = 768  # With more inputs, nearly all of a block's products are with zeros.


def _real(pixels: Value, image: ImageInput) -> Value:
    """Returns values from 0 to 1. For an integer model they are dequantized, so that the steps stay in integers."""
    if image.grid:
        return ops.dequantize(pixels, constant(1 / 255, F32), constant(0, U8))
    return pixels.astype(F32) * (1 / 255)


def _taps(before: int, length: int) -> ops.Taps:
    whole = ops.Taps.linear(ops.Sampling(2 * length, 2 * before, before - length), length, before)
    return ops.Taps(whole.indices, whole.weights / (2 * length))


class _Plane(NamedTuple):
    rows: Value  # Each of the model's rows, in pieces that fill vectors: [batch, height, pieces, depth].
    columns: ops.Taps  # The pixels of a row that each of the model's columns blends.
    colours: Array  # [red, green and blue; its channels]

    @property
    def values(self) -> int:
        return static(product_of(self.rows.shape[2:]))

    @property
    def width(self) -> int:
        return self.values // int(self.colours.shape[1])


def _kept_columns(frames: Value, image: ImageInput) -> Value:
    """Crops the sides. A row of chroma has as many bytes as one of luma, so this serves both planes."""
    start, stop = (column * image.settings.channels for column in (image.window[1].start, image.window[1].stop))
    common = math.gcd(start, stop, length := static(product_of(frames.shape[2:])))
    depth = max(n for n in range(1, _DEEPEST_PIECE + 1) if common % n == 0)
    return ops.along(
        frames.reshape((*frames.shape[:2], length // depth, depth)), 2, slice(start // depth, stop // depth)
    )


def _plane(pixels: Value, first_row: int, colours: Array, image: ImageInput, shrunk_by: int = 1) -> _Plane:
    """Crops a plane's rows, and resizes it vertically. `shrunk_by` is 2 for a plane of chroma."""
    assert image.settings.resize
    (height, width), (rows, columns) = image.settings.resize, image.window
    x = _real(
        ops.along(pixels, 1, slice(first_row + rows.start // shrunk_by, first_row + rows.stop // shrunk_by)), image
    )
    if (before := static(x.shape[1])) != height and image.is_resized:
        x = ops.resize(x, axes=[1], taps=[_taps(before, height)])
    elif before != height:
        x = take_nearest(x, 1, np.arange(height) // shrunk_by)
    taps = _taps(columns.stop - columns.start, width)
    return _Plane(x, ops.Taps(taps.indices // shrunk_by, taps.weights), colours)


def _planes(frames: Value, image: ImageInput) -> tuple[list[_Plane], Array]:
    """Returns the planes, and the offsets of red, green and blue."""
    settings, pixels = image.settings, _kept_columns(frames, image)
    if not settings.is_planar:
        colours = {"gray": np.ones((3, 1)), "bgr": np.eye(3)[::-1]}.get(settings.pixels or "")
        return [_plane(pixels, 0, np.eye(3, settings.channels) if colours is None else colours, image)], np.zeros(3)
    (to, offsets), height = to_yuv(settings.full_range), static(frames.shape[1]) // 3 * 2
    matrix, order = np.linalg.inv(to), [2, 1] if settings.pixels == "nv21" else [1, 2]
    planes = _plane(pixels, 0, matrix[:, :1], image), _plane(pixels, height, matrix[:, order], image, shrunk_by=2)
    return list(planes), -matrix @ offsets


def _block_count(planes: Sequence[_Plane]) -> int | None:
    """Returns into how many equal blocks a row splits, such that each block of the model's reads only its own."""
    width = planes[0].columns.size
    common = math.gcd(width, *(plane.width for plane in planes))
    counts = (n for n in range(min(common, max(width // _PIXELS_IN_A_BLOCK, 1)), 0, -1) if common % n == 0)
    count = next(counts)
    own = np.arange(width) // (width // count)
    is_local = all(((x.columns.indices // (x.width // count) == own) | (x.columns.weights == 0)).all() for x in planes)
    return count if is_local and sum(plane.values for plane in planes) <= count * _DEEPEST_BLOCK else None


def _at_the_models_width(plane: _Plane) -> _Plane:
    x, width = plane.rows.reshape((*plane.rows.shape[:2], plane.width, plane.colours.shape[1])), plane.columns.size
    return _Plane(ops.resize(x, axes=[2], taps=[plane.columns]), _taps(width, width), plane.colours)


def _block_weights(plane: _Plane, count: int, to_model: Array) -> Array:
    blend, taps = np.zeros((plane.columns.size // count, plane.width // count)), plane.columns
    for indices, weights in zip(taps.indices[:, : len(blend)], taps.weights[:, : len(blend)], strict=True):
        np.add.at(blend, (np.arange(len(blend)), indices % blend.shape[1]), weights)
    return np.kron(blend, to_model @ plane.colours)


def _by_blocks(frames: Value, image: ImageInput) -> Value:
    """Resizes rows, converts colours and subtracts the mean in one dense layer, over blocks of adjacent pixels.

    Single pixels have too few channels to fill a vector, and gathering them one by one is scalar work.
    """
    (planes, offsets), settings = _planes(frames, image), image.settings
    if (count := _block_count(planes)) is None:
        planes = list(map(_at_the_models_width, planes))
    count, pixels = count or _block_count(planes) or planes[0].columns.size, planes[0].columns.size
    to_model = LUMA[None] if image.channels == 1 else np.eye(3)[:: -1 if settings.order == "bgr" else 1]
    mean = np.tile(np.broadcast_to(np.array(settings.mean), image.channels), pixels // count)
    blocks = [x.rows.reshape((*x.rows.shape[:2], count, x.values // count)) for x in planes]
    weights = np.hstack([_block_weights(plane, count, to_model) for plane in planes])
    bias = np.tile(to_model @ offsets, pixels // count) - (0 if settings.is_planar else mean)
    x = ops.conv(
        ops.concat(*blocks, axis=3),
        constant(weights[:, None, None], F32),
        constant(bias, F32),
        window=ops.Window.plain((1, 1)),
        groups=1,
    )
    if settings.is_planar:
        x = _less(ops.clamp(x, low=0.0, high=1.0), mean)
    return x.reshape((*x.shape[:2], pixels, image.channels))


def _channels_of(image: ImageInput) -> list[int]:
    """Returns the camera's channel that each of the model's is."""
    if image.settings.pixels == "gray":
        return [0] * image.channels
    return [2, 1, 0] if (image.settings.pixels == "bgr") != (image.settings.order == "bgr") else [0, 1, 2]


def _selected(x: Value, channels: list[int]) -> Value:
    if x.shape[-1] == 1:
        return ops.broadcast_to(x, (*x.shape[:-1], len(channels)))
    return ops.reverse(ops.along(x, 3, slice(3)), axes=[3] if channels[0] else [])


def _by_channel(values: Array) -> Value:
    return constant(values[: None if np.ptp(values) else 1].reshape(1, 1, 1, -1), F32)


def _less(x: Value, offsets: Array) -> Value:
    return x - _by_channel(offsets) if offsets.any() else x


def _by_pixel(frames: Value, image: ImageInput) -> Value:
    """The mean is subtracted before the channels are chosen, so that the choice can fold into weights."""
    x, channels, count = _real(frames, image), _channels_of(image), image.settings.channels
    mean = np.broadcast_to(np.array(image.settings.mean), image.channels)
    if count == 1:
        return _less(_selected(x, channels), mean)
    if image.channels == 1:
        weights = np.append(LUMA[:: -1 if image.settings.pixels == "bgr" else 1], [0] * (count - 3))
        return _less(ops.sum_(x * _by_channel(weights), [3]), mean)
    offsets = np.full(count, mean[0])
    offsets[channels] = mean
    return _selected(_less(x, offsets), channels)


def _takes_the_bytes(image: ImageInput) -> bool:
    """True for an integer input that is the pixels themselves, or for int8, the pixels less 128."""
    settings = image.settings
    has_the_channels = image.channels == 3 or settings.pixels == "gray"
    is_plain = (settings.mean, settings.std, image.grid) == ([0], [1], plain_grid(image.dtype == I8))
    return is_plain and has_the_channels and not (image.is_resized or settings.is_planar)


def plain_grid(is_signed: bool) -> tuple[float, int]:
    return 1 / 255, -128 if is_signed else 0


def model_input(frames: Value, image: ImageInput) -> Value:
    x = frames if image.is_batched else frames.reshape((1, *frames.shape))
    if _takes_the_bytes(image):
        x = _selected(ops.flip_sign(x) if image.dtype == I8 else x, _channels_of(image))
    else:
        x = (_by_blocks if image.is_resized or image.settings.is_planar else _by_pixel)(x, image)
        x = x if image.settings.std == [1] else x * _by_channel(1 / np.array(image.settings.std))
        if image.grid:
            x = ops.quantize(x, constant(image.grid[0], F32), constant(image.grid[1], image.dtype))
    x = (x if image.settings.channels_last else x.transpose((0, 3, 1, 2))).astype(image.dtype)
    return x if image.is_batched else x.reshape(x.shape[1:])
