"""Pre-processes pixels in NumPy, for the source's own runtime. It shares no steps with what is compiled."""

import numpy as np

from converters.formats.pixels import LUMA, ImageInput, to_yuv
from converters.ir import Array
from converters.ir.types import F32, highest, lowest


def _resized(x: Array, size: tuple[int, int]) -> Array:
    """Interpolates linearly between the pixels' centers, as OpenCV's INTER_LINEAR does."""
    for axis, length in enumerate(size, 1):
        last = x.shape[axis] - 1
        at = np.clip((np.arange(length) + 0.5) * (last + 1) / length - 0.5, 0, last)
        below = at.astype(int)
        share = (at - below).reshape(-1, *[1] * (3 - axis)).astype(F32)
        x = x.take(below, axis) * (1 - share) + x.take(np.minimum(below + 1, last), axis) * share
    return x


def _rgb_of_planes(x: Array, image: ImageInput) -> Array:
    settings, height = image.settings, x.shape[1] // 3 * 2
    luma, chroma = x[:, :height], x[:, height:].reshape(len(x), height // 2, -1, 2)
    if image.is_resized:
        assert settings.resize
        rows, columns = image.window
        planes = luma[:, rows, columns], chroma.repeat(2, 2)[:, rows.start // 2 : rows.stop // 2, columns]
        luma, chroma = (_resized(plane, settings.resize) for plane in planes)
    else:
        chroma = chroma.repeat(2, 1).repeat(2, 2)
    yuv = np.concatenate([luma, chroma[..., ::-1] if settings.pixels == "nv21" else chroma], -1)
    matrix, offsets = to_yuv(settings.full_range)
    return np.asarray((yuv - offsets) @ np.linalg.inv(matrix).T)


def preprocessed(frames: Array, image: ImageInput) -> Array:
    settings, x = image.settings, (frames if image.is_batched else frames[None]).astype(F32) / 255
    if settings.is_planar:
        x = _rgb_of_planes(x, image)
    else:
        x = x[..., {"bgr": [2, 1, 0], "gray": [0, 0, 0]}.get(settings.pixels or "", [0, 1, 2])]
        x = _resized(x[:, *image.window], settings.resize) if image.is_resized and settings.resize else x
    if image.channels == 1:
        x = x @ LUMA[:, None]
    x = np.clip(x, 0, 1)
    x = ((x[..., ::-1] if settings.order == "bgr" else x) - np.array(settings.mean)) / np.array(settings.std)
    if image.grid:
        x = np.clip(np.rint(x / image.grid[0]) + image.grid[1], lowest(image.dtype), highest(image.dtype))
    x = x if settings.channels_last else x.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(x if image.is_batched else x[0], image.dtype)
