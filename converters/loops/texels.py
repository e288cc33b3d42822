"""The layout of a tensor whose elements are packed by four, in an RGBA image or in a buffer."""

import math
from dataclasses import dataclass

import numpy as np

from converters.ir import Array, Shape
from converters.ir.types import ceil_divide
from converters.loops.index import Index, Position, broadcast_position, flatten

LANES = 4


@dataclass(frozen=True)
class Texels:
    shape: Shape
    axis: int  # Four neighbours along it share a texel. Lanes past its end hold nothing of meaning.
    row_axes: int | None = None  # In an image, this many leading axes count its rows. None is a buffer.

    def __str__(self) -> str:
        holder = "a buffer" if self.row_axes is None else "a {}x{} image".format(*self.extent)
        return f"{holder}, packed on axis {self.axis}"

    @property
    def grid(self) -> Shape:
        return tuple(ceil_divide(size, LANES) if axis == self.axis else size for axis, size in enumerate(self.shape))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def extent(self) -> tuple[int, int]:
        """Width and height."""
        height = math.prod(self.grid[: self.row_axes or 0])
        return self.count // height, height

    def locate(self, position: Position) -> tuple[tuple[Index, ...], Index]:
        """An element's texel, and its lane there."""
        place, split = broadcast_position(position, self.shape), self.row_axes or 0
        place[self.axis], lane = divmod(place[self.axis], LANES)
        column, row = flatten(place[split:], self.grid[split:]), flatten(place[:split], self.grid[:split])
        return (column,) if self.row_axes is None else (column, row), lane

    def arranged(self, data: Array) -> Array:
        pads = [(0, -size % LANES if axis == self.axis else 0) for axis, size in enumerate(self.shape)]
        split = (*self.grid[: self.axis + 1], LANES, *self.grid[self.axis + 1 :])
        return np.moveaxis(np.pad(data, pads).reshape(split), self.axis + 1, -1)
