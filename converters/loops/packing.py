"""The layout of a tensor whose elements are packed into short vectors, such as the texels of an image."""

import math
from dataclasses import dataclass

import numpy as np

from converters.ir import Array
from converters.ir.types import ceil_divide
from converters.loops.index import ZERO, Index, Position, broadcast_position, flatten


@dataclass(frozen=True)
class Packing:
    shape: tuple[int, ...]
    axis: int  # Adjacent elements along this axis share a vector. Lanes past its end are undefined.
    lanes: int
    row_axes: int | None = None  # The number of leading axes that index an image's rows. None means a linear buffer.

    def __str__(self) -> str:
        holder = "a buffer" if self.row_axes is None else "a {}x{} image".format(*self.extent)
        return f"{holder}, packed on axis {self.axis}"

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape, counted in vectors."""
        return tuple(ceil_divide(n, self.lanes) if axis == self.axis else n for axis, n in enumerate(self.shape))

    @property
    def is_dense(self) -> bool:
        """True if the packed layout equals the row-major one."""
        return self.row_axes is None and self.axis == len(self.shape) - 1 and self.shape[-1] % self.lanes == 0

    @property
    def vectors(self) -> int:
        return math.prod(self.grid)

    @property
    def extent(self) -> tuple[int, int]:
        """The image's width and height, in texels."""
        height = math.prod(self.grid[: self.row_axes or 0])
        return self.vectors // height, height

    def locate(self, position: Position) -> tuple[Index, Index]:
        """Returns an element's offset within its image row, and the row."""
        place, split, grid = broadcast_position(position, self.shape), self.row_axes or 0, self.grid
        place[self.axis], lane = divmod(place[self.axis], self.lanes)
        row = flatten(place[:split], grid[:split]) if split else ZERO
        return flatten(place[split:], grid[split:]) * self.lanes + lane, row

    def arranged(self, data: Array) -> Array:
        pads = [(0, -size % self.lanes if axis == self.axis else 0) for axis, size in enumerate(self.shape)]
        split = (*self.grid[: self.axis + 1], self.lanes, *self.grid[self.axis + 1 :])
        return np.moveaxis(np.pad(data, pads).reshape(split), self.axis + 1, -1)
