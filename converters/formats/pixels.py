"""The arithmetic of pixel formats, which the compiled pre-processing, its reference and the sample reader share."""

import math
from dataclasses import dataclass

import numpy as np

from converters.ir import Array, DType
from converters.preprocess import Preprocess, central_part

LUMA = np.array([0.299, 0.587, 0.114])  # BT.601's weights of red, green and blue.


def to_yuv(full_range: bool | None) -> tuple[Array, Array]:
    """Returns BT.601's matrix and offsets: yuv = matrix @ rgb + offsets, with all values from 0 to 1."""
    red, _, blue = np.eye(3)
    matrix = np.stack([LUMA, (blue - LUMA) / (2 - 2 * LUMA[2]), (red - LUMA) / (2 - 2 * LUMA[0])])
    spans, offsets = ([255] * 3, [0, 128, 128]) if full_range else ([219, 224, 224], [16, 128, 128])
    return matrix * np.array(spans)[:, None] / 255, np.array(offsets) / 255


@dataclass(frozen=True)
class ImageInput:
    """One input's pre-processing, with nothing left open that the compiled steps depend on."""

    settings: Preprocess
    dtype: DType  # The model's.
    channels: int  # The model's.
    is_batched: bool
    grid: tuple[float, int] | None = None  # The scale and the zero point of an integer input.

    @property
    def is_resized(self) -> bool:
        return self.settings.frame is not None

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and the columns that are kept of a frame. With chroma at half the size, all bounds are even."""
        settings, even = self.settings, 2 if self.settings.is_planar else 1
        assert settings.resize
        frame, parts = settings.frame or settings.resize, []
        wanted = central_part(frame, settings.resize, settings.frame and settings.crop)
        for whole, size, length in zip(frame, settings.resize, wanted, strict=True):
            # A crop is rounded to sixteenths of the model's side, so that the interpolation repeats in short blocks.
            unit = even * (size // math.gcd(size, 16 * even) if size % 16 == 0 and size < length < whole else 1)
            kept = min(max(round(length / unit), 1) * unit, whole)
            parts.append(slice(start := (whole - kept) // 2 // even * even, start + kept))
        return parts[0], parts[1]
