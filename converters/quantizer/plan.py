"""The precision of each layer, and from that the bits in which each tensor is stored and read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from converters.ir import Value, ops
from converters.ir.ops import Quantization
from converters.ir.types import F32
from converters.options import Calibration
from converters.quantizer.calibration import Calibrated
from converters.quantizer.layers import Layer

WIDE_WEIGHTS = 24  # 16-bit activations, and 16-bit weights too.
FLOAT = 32


@dataclass(frozen=True)
class PrecisionPlan:
    """Gives each layer a precision, which is that of its inputs. Its output is as wide as its readers need."""

    calibrated: Calibrated
    bits: Mapping[Layer, int]  # 8, 16, WIDE_WEIGHTS or FLOAT.
    method: Calibration
    integer_edges: bool  # Each output must have one scale.
    mixes_widths: bool  # If not, a layer writes and reads in its own width, and conversions stand between layers.
    pinned: frozenset[Layer] = frozenset()  # These write 16 bits too.
    corrects_inputs: bool = False  # Biases also offset the mean error of rounded activations.

    def carried_over(self, calibrated: Calibrated) -> "PrecisionPlan":
        """Returns this plan for another form of the graph that has the same layers."""
        twins = dict(zip(self.calibrated.layers.all, calibrated.layers.all, strict=True))
        bits, pinned = {twins[x]: bits for x, bits in self.bits.items()}, frozenset(twins[x] for x in self.pinned)
        return replace(self, calibrated=calibrated, bits=bits, pinned=pinned)

    def _wanted(self, layer: Layer, x: Value) -> int:
        calibrated = self.calibrated
        root = calibrated.layers.root(x)[0]
        if self.bits[layer] > 8 or x is layer.points or calibrated.is_far_narrower_than_its_root(x):
            return 16
        return 16 if root in calibrated.bounds and calibrated.bounds[root].span > 255 else 8

    def _stored_bits(self, root: Value) -> int | None:
        layers = self.calibrated.layers
        writer, readers = layers.by_result.get(root), layers.readers.get(root, [])
        wanted = [self._wanted(layer, x) for layer, x in readers]
        if writer is None or self.bits[writer] == FLOAT:
            is_float_output = root in layers.outputs and not (self.integer_edges and writer is None)
            is_read_in_float = is_float_output or any(self.bits[layer] == FLOAT for layer, _ in readers)
            return None if is_read_in_float else max(wanted, default=min([16, *self.bits.values()]))
        if not self.mixes_widths:
            return min(self.bits[writer], 16)
        if writer in self.pinned or root in layers.outputs:
            wanted.append(min(self.bits[writer], 16))
        if root in layers.outputs and writer.gives_probabilities and not self.integer_edges:
            wanted.append(16)
        return max(wanted)

    @cached_property
    def stored(self) -> dict[Value, Quantization]:
        """The scale and zero point of each quantized root. A concat's operands share its scale if their ranges are
        close.
        """
        calibrated, grids = self.calibrated, dict[Value, Quantization]()
        for root in reversed(calibrated.layers.roots):
            if (bits := self._stored_bits(root)) is None:
                continue
            grids[root] = own = calibrated.grid(root, bits, self.method)
            for layer, x in calibrated.layers.readers.get(root, ()):
                whole = grids.get(layer.result) if layer.result.prim is ops.concat else None
                is_plain = calibrated.layers.root(x)[1] == 1 and root not in calibrated.bounds
                if whole and is_plain and _can_stand_for(whole, own):
                    grids[root] = whole
        return grids

    def grid_stored(self, x: Value) -> Quantization | None:
        root, factor = self.calibrated.layers.root(x)
        grid = self.stored.get(root)
        return grid and replace(grid, scale=np.asarray(grid.scale * factor, F32))

    def grid_read(self, layer: Layer, x: Value) -> Quantization | None:
        """Returns the quantization that the layer needs for `x`, if it differs from the stored one."""
        if self.bits[layer] == FLOAT:
            return None
        stored, bits = self.grid_stored(x), 16 if x is layer.points else min(self.bits[layer], 16)
        keeps_its_width = layer.kind == "product" or not self.mixes_widths
        if stored is None:
            return self.calibrated.grid(x, bits if keeps_its_width else self._wanted(layer, x), self.method)
        must_convert = keeps_its_width and stored.dtype.itemsize * 8 != bits
        return self.calibrated.grid(x, bits, self.method) if must_convert else None

    def grid_seen(self, layer: Layer, x: Value) -> Quantization:
        """Returns the quantization with which a quantized layer reads `x`."""
        grid = self.grid_read(layer, x) or self.grid_stored(x)
        assert grid
        return grid


def _can_stand_for(whole: Quantization, own: Quantization) -> bool:
    """True if using the quantization `whole` for `own` costs at most one bit, and clips at most one step."""
    (low, high), (own_low, own_high) = (
        [(end - int(grid.zero)) * float(grid.scale) for end in (grid.low, grid.high)] for grid in (whole, own)
    )
    slack = float(whole.scale)
    fits = low - slack <= own_low and own_high <= high + slack
    return whole.dtype == own.dtype and fits and bool(whole.scale <= 2 * own.scale)
