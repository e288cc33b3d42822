"""Chooses the tile, which is the part of a convolution or matmul that one work item computes.

`benchmarks.adreno_tiles` fits the constants to the code that Mesa's compiler generates for an Adreno 740.
"""

import math
from dataclasses import dataclass

import numpy as np

from converters.ir.types import ceil_divide
from converters.targets.adreno.devices import Device
from converters.targets.adreno.storage import LANES

# Slowdown by estimated register count, at about the limits for eight, six and four waves in a core. Fewer waves hide
# less memory latency; the factors are a guess. The last limit leaves room for the fit's error, since a kernel of more
# than 48 registers spills.
_SLOWDOWNS = {24: 1.0, 35: 1.04, 40: 1.2}
_LONGEST_RUN, _MOST_TEXELS = 8, 3
_MOST_TOTALS = 10  # In texels. No larger tile left room for eight waves.


@dataclass(frozen=True)
class Costs:
    """The fitted cost coefficients of one kind of arithmetic."""

    slots: tuple[float, float, float]  # Issue slots per input texel, per weight texel, and for the loop itself.
    registers: tuple[float, float, float, float]  # Registers per texel of totals, inputs and weights, and a constant.


FLOAT_COSTS = Costs((3.43, 2.94, 0.47), (0.78, 1.47, 0.44, 4.67))
HALF_COSTS = Costs((4.17, 3.12, -1.45), (1.31, 1.02, 0.29, 3.73))
WORD_COSTS = Costs((12.31, 2.46, 10.83), (1.43, 1.55, 0.39, 3.39))


@dataclass(frozen=True)
class Tile:
    run: int  # Adjacent pixels, or rows of a matrix.
    texels: int  # Texels of output channels.


@dataclass(frozen=True)
class Work:
    """The properties of a convolution or matmul that the choice of a tile depends on."""

    lines: int  # Rows of pixels, or matrices.
    width: int  # The pixels in a line.
    texels: int  # Texels of output channels.
    sharing: int  # How many of those texels read the same inputs.
    taps: int  # The unrolled taps along the width.
    stride: int
    gap: int
    terms: int  # The terms that an input texel adds to each output.
    costs: Costs

    def columns(self, run: int, tap: int | None = None) -> list[int]:
        """Returns the input columns that a run reads, relative to its first: for one tap in pixel order, or for all."""
        if tap is None:
            return sorted({column for tap in range(self.taps) for column in self.columns(run, tap)})
        return [pixel * self.stride + tap * self.gap for pixel in range(run)]

    def items(self, tile: Tile) -> int:
        return self.lines * ceil_divide(self.width, tile.run) * (self.texels // tile.texels)

    def reads(self, tile: Tile) -> tuple[int, int]:
        """Counts the input and weight texels that one iteration of the innermost loop reads."""
        return len(self.columns(tile.run)), self.taps * self.terms * tile.texels

    def slots(self, tile: Tile) -> float:
        """Estimates the issue slots of one iteration of the innermost loop."""
        inputs, weights = self.reads(tile)
        return weights * LANES * tile.run + float(np.dot(self.costs.slots, (inputs, weights, 1)))

    def registers(self, tile: Tile) -> float:
        return float(np.dot(self.costs.registers, (tile.run * tile.texels, *self.reads(tile), 1)))

    def tiles(self) -> list[Tile]:
        widths = [texels for texels in range(1, _MOST_TEXELS + 1) if self.sharing % texels == 0]
        runs = range(1, min(self.width, _LONGEST_RUN) + 1)
        return [Tile(run, texels) for texels in widths for run in runs if run * texels <= _MOST_TOTALS]


def best_tile(work: Work, device: Device) -> Tile:
    """Returns the cheapest tile. Large tiles waste fewer slots, but a launch that doesn't fill the GPU is no faster."""

    def cost(tile: Tile) -> float:
        slowdown = next((factor for most, factor in _SLOWDOWNS.items() if work.registers(tile) <= most), math.inf)
        return work.slots(tile) * max(work.items(tile), device.full_launch) * slowdown

    return min(work.tiles(), key=cost)
