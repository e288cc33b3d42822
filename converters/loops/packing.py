"""The layout of a tensor whose elements lie in short vectors, as in the texels of an image."""

import math
from dataclasses import dataclass

import numpy as np

from converters.ir import Array
from converters.ir.types import ceil_divide
from converters.loops.index import ZERO, Index, Position, broadcast_position, flatten


@dataclass(frozen=True)
class Packing:
    shape: tuple[int, ...]
    axis: int  # Neighbours along it share a vector. Lanes past its end hold nothing of meaning.
    lanes: int
    row_axes: int | None = None  # In an image, this many leading axes count its rows. None is linear memory.

    def __str__(self) -> str:
        holder = "a buffer" if self.row_axes is None else "a {}x{} image".format(*self.extent)
        return f"{holder}, packed on axis {self.axis}"

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape, counted in vectors."""
        return tuple(ceil_divide(n, self.lanes) if axis == self.axis else n for axis, n in enumerate(self.shape))

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie as they would without it."""
        return self.row_axes is None and self.axis == len(self.shape) - 1 and self.shape[-1] % self.lanes == 0

    @property
    def vectors(self) -> int:
        return math.prod(self.grid)

    @property
    def extent(self) -> tuple[int, int]:
        """Width and height."""
        height = math.prod(self.grid[: self.row_axes or 0])
        return self.vectors // height, height

    def locate(self, position: Position) -> tuple[Index, Index]:
        """How many elements come before this one in its row, and that row."""
        place, split, grid = broadcast_position(position, self.shape), self.row_axes or 0, self.grid
        place[self.axis], lane = divmod(place[self.axis], self.lanes)
        row = flatten(place[:split], grid[:split]) if split else ZERO
        return flatten(place[split:], grid[split:]) * self.lanes + lane, row

    def arranged(self, data: Array) -> Array:
        pads = [(0, -size % self.lanes if axis == self.axis else 0) for axis, size in enumerate(self.shape)]
        split = (*self.grid[: self.axis + 1], self.lanes, *self.grid[self.axis + 1 :])
        return np.moveaxis(np.pad(data, pads).reshape(split), self.axis + 1, -1)
