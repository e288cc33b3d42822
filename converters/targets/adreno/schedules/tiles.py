"""How much of a product one work item computes.

The constants are fitted to what Mesa's compiler makes of the tiles for an Adreno 740: `benchmarks.adreno_tiles`.
"""

import math
from dataclasses import dataclass

import numpy as np

from converters.ir.types import ceil_divide
from converters.targets.adreno.devices import Device
from converters.targets.adreno.storage import LANES

# By fitted registers: about where eight, six and four waves fit in a core. Fewer hide less of the wait for memory, by
# how much is a guess. The last limit leaves room for the fit's error, as a kernel of more than 48 spills.
_SLOWDOWNS = {24: 1.0, 35: 1.04, 40: 1.2}
_LONGEST_RUN, _MOST_TEXELS = 8, 3
_MOST_TOTALS = 10  # Texels. With more, no tile left room for eight waves.


@dataclass(frozen=True)
class Costs:
    """Of one kind of arithmetic."""

    slots: tuple[float, float, float]  # Issue slots: for a texel of inputs, for one of weights, and for the loop.
    registers: tuple[float, float, float, float]  # For a texel of totals, of inputs and of weights, and the rest.


FLOAT_COSTS = Costs((3.43, 2.94, 0.47), (0.78, 1.47, 0.44, 4.67))
HALF_COSTS = Costs((4.17, 3.12, -1.45), (1.31, 1.02, 0.29, 3.73))
WORD_COSTS = Costs((12.31, 2.46, 10.83), (1.43, 1.55, 0.39, 3.39))


@dataclass(frozen=True)
class Tile:
    run: int  # Neighbouring pixels, or rows of a matrix.
    texels: int  # Of output channels.


@dataclass(frozen=True)
class Work:
    """What a product asks for, as far as the choice of a tile goes."""

    lines: int  # Rows of pixels, or matrices.
    width: int  # Of a line.
    texels: int  # Of output channels.
    sharing: int  # How many of them read the same inputs.
    taps: int  # Along the width, as far as they are written out.
    stride: int
    gap: int
    terms: int  # That a texel of inputs adds to each output.
    costs: Costs

    def columns(self, run: int, tap: int | None = None) -> list[int]:
        """Of the inputs that a run reads, from its first: for one tap in the pixels' order, or for all."""
        if tap is None:
            return sorted({column for tap in range(self.taps) for column in self.columns(run, tap)})
        return [pixel * self.stride + tap * self.gap for pixel in range(run)]

    def items(self, tile: Tile) -> int:
        return self.lines * ceil_divide(self.width, tile.run) * (self.texels // tile.texels)

    def reads(self, tile: Tile) -> tuple[int, int]:
        """The texels of inputs and of weights in one pass through the innermost loop."""
        return len(self.columns(tile.run)), self.taps * self.terms * tile.texels

    def slots(self, tile: Tile) -> float:
        """Of that pass."""
        inputs, weights = self.reads(tile)
        return weights * LANES * tile.run + float(np.dot(self.costs.slots, (inputs, weights, 1)))

    def registers(self, tile: Tile) -> float:
        return float(np.dot(self.costs.registers, (tile.run * tile.texels, *self.reads(tile), 1)))

    def tiles(self) -> list[Tile]:
        widths = [texels for texels in range(1, _MOST_TEXELS + 1) if self.sharing % texels == 0]
        runs = range(1, min(self.width, _LONGEST_RUN) + 1)
        return [Tile(run, texels) for texels in widths for run in runs if run * texels <= _MOST_TOTALS]


def best_tile(work: Work, device: Device) -> Tile:
    """A large tile wastes few slots. But a launch takes as long as one that fills the GPU, however few its items."""

    def cost(tile: Tile) -> float:
        slowdown = next((factor for most, factor in _SLOWDOWNS.items() if work.registers(tile) <= most), math.inf)
        return work.slots(tile) * max(work.items(tile), device.full_launch) * slowdown

    return min(work.tiles(), key=cost)
