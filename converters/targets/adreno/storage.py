"""Decides how each tensor lies in device memory: in an image or a buffer, packed or dense, in halves or not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from converters.ir import Array, Graph, Trait, Value, ops
from converters.ir.types import F16, F32, I8, U8, compact, is_float, is_integer
from converters.loops.fusion import is_product
from converters.loops.lowering import weight_buffer
from converters.loops.nodes import Buffer
from converters.loops.texels import Texels
from converters.targets.adreno.devices import Device

TEXEL_TYPES = (F32, F16, I8, U8)

_FEWEST_CHANNELS = 3  # With fewer, half of each texel or more would be padding.
_LARGE_CONSTANT = 4096  # Smaller ones are biases and scales, where halves would save nothing.
_LARGEST_HALF = float(np.finfo(F16).max)
_SMALLEST_PEAK = 2.0**-10  # Below it most of a tensor would be subnormal in halves, which Adreno flushes to zero.


def _peak(data: Array) -> float:
    ends = np.abs([data.min(), data.max()])
    return float(ends.max() if np.isfinite(ends).all() else np.abs(data[np.isfinite(data)]).max(initial=0))


@dataclass
class Storage:
    graph: Graph
    device: Device
    images: bool
    halves: bool

    def of_result(self, name: str, op: Value, by_texel: bool) -> Buffer:
        halved = self.halves and op.dtype == F32 and op not in self._unfit_for_halves
        buffer = Buffer(name, op.type, "workspace", halved=halved)
        if by_texel and op.dtype in TEXEL_TYPES and op.rank and op.shape[-1] >= _FEWEST_CHANNELS:
            splits = [Texels(op.shape, op.rank - 1, split) for split in range(op.rank + 1)]
            # The texture cache holds squares, so the squarest image keeps the most neighbours together.
            buffer.texels = self._first_that_fits(sorted(splits, key=lambda texels: max(texels.extent)))
        return buffer

    def of_weight(self, name: str, x: Value) -> tuple[Buffer, list[int]]:
        """Filters are packed by output channel, with all that one work item reads in a row."""
        data, order = compact(x.array), list(range(x.rank))
        product = self._product_using(x) if data.shape == x.shape and x.dtype in TEXEL_TYPES else None
        if product is not None and product.prim is ops.matmul:
            order = [order[-1], *order[:-1]]
        buffer = weight_buffer(name, data.transpose(order))
        if product is not None:
            buffer.texels = self._first_that_fits([Texels(buffer.type.shape, 0, n) for n in range(1, x.rank + 1)])
        if self.halves and x.dtype == F32 and (product is not None or data.size >= _LARGE_CONSTANT):
            buffer.halved = _SMALLEST_PEAK <= _peak(data) <= _LARGEST_HALF
        return buffer, order

    def _product_using(self, x: Value) -> Value | None:
        """The op whose filter this constant is, as it stands or once it is dequantized."""
        user = next(iter(self.graph.users[x]), None)
        if user is not None and user.prim in (ops.dequantize, ops.convert) and user.type.shape == x.shape:
            return self._product_using(user) if user.operands[0] is x else None
        return user if user is not None and is_product(user) and user.operands[1] is x else None

    def _first_that_fits(self, images: Sequence[Texels]) -> Texels:
        for texels in images if self.images else ():
            if texels.extent[0] <= self.device.image_width and texels.extent[1] <= self.device.image_height:
                return texels
        return replace(images[0], row_axes=None)

    @cached_property
    def _unfit_for_halves(self) -> set[Value]:
        """Masked scores, totals, and what a huge constant or an integer went into may overflow a half. The residual
        stream around layer norms has outliers, whose rounding would be most of a transformer's error."""
        huge: set[Value] = set()
        totals: set[Value] = set()
        for op in self.graph.ops:
            passes_on = op.prim.traits != Trait.NONE or op.prim in (ops.pad, ops.concat, ops.pool)
            if _may_be_huge(op) or (passes_on and not huge.isdisjoint(op.operands)):
                huge.add(op)
            if op.prim in (ops.reduce, ops.cumulative, ops.scatter, ops.carried, ops.layer_norm) or (
                passes_on and any(x in totals and x.size >= op.size for x in op.operands)
            ):
                totals.add(op)
        return huge | totals | {op.operands[0] for op in self.graph.ops if op.prim in (ops.softmax, ops.layer_norm)}


def _may_be_huge(op: Value) -> bool:
    if op.prim is ops.convert:  # Halves hold whole numbers only up to 2048.
        return is_integer(op.operands[0].dtype) and op.operands[0].dtype.itemsize > 1 and is_float(op.dtype)
    if op.prim is ops.pad:
        return _LARGEST_HALF < math.fabs(op.attrs["value"]) < math.inf
    return op.is_constant and op.dtype == F32 and op.size > 0 and _peak(compact(op.array)) > _LARGEST_HALF
