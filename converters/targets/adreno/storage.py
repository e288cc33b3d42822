"""Decides how each tensor lies in device memory: in an image or a buffer, packed or dense, in halves or not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from converters.ir import Array, DType, Graph, Trait, Value, ops
from converters.ir.types import F16, F32, I8, I32, U8, compact, is_float, is_integer
from converters.loops.buffers import Buffer
from converters.loops.fusion import is_product
from converters.loops.packing import Packing
from converters.targets.adreno.devices import Device

LANES = 4  # Of a texel.
TEXEL_TYPES = (F32, F16, I8, U8)

_FEWEST_CHANNELS = 3  # With fewer, half of each texel or more would be padding.
_LARGE_CONSTANT = 4096  # Smaller ones are biases and scales, where halves would save nothing.
_LARGEST_HALF = float(np.finfo(F16).max)
_SMALLEST_PEAK = 2.0**-10  # Below it most of a tensor would be subnormal in halves, which Adreno flushes to zero.


def texel_type(buffer: Buffer) -> DType | None:
    """In which a texel of the buffer lies in registers. Bytes are widened on the way."""
    if buffer.type.dtype not in TEXEL_TYPES:
        return None
    return F32 if is_float(buffer.type.dtype) else I32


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
        halved, packing = self.halves and op.dtype == F32 and op not in self._unfit_for_halves, None
        if by_texel and op.dtype in TEXEL_TYPES and op.rank and op.shape[-1] >= _FEWEST_CHANNELS:
            splits = [Packing(op.static_shape, op.rank - 1, LANES, split) for split in range(op.rank + 1)]
            # The texture cache holds squares, so the squarest image keeps the most neighbours together.
            packing = self._first_that_fits(sorted(splits, key=lambda split: max(split.extent)))
        return Buffer(name, op.type, "workspace", packing=packing, halved=halved)

    def of_weight(self, name: str, x: Value, graph: Graph) -> tuple[Buffer, list[int]]:
        """Filters are packed by output channel, with all that one work item reads in a row."""
        data, order = compact(x.array), list(range(x.rank))
        product = _product_using(x, graph) if data.shape == x.shape and x.dtype in TEXEL_TYPES else None
        if product is not None and product.prim is ops.matmul:
            order = [order[-1], *order[:-1]]
        buffer = Buffer.of_weights(name, data.transpose(order))
        if product is not None:
            splits = [Packing(buffer.type.static_shape, 0, LANES, split) for split in range(1, x.rank + 1)]
            buffer = replace(buffer, packing=self._first_that_fits(splits))
        if self.halves and x.dtype == F32 and (product is not None or data.size >= _LARGE_CONSTANT):
            buffer = replace(buffer, halved=_SMALLEST_PEAK <= _peak(data) <= _LARGEST_HALF)
        return buffer, order

    def _first_that_fits(self, images: Sequence[Packing]) -> Packing:
        for image in images if self.images else ():
            width, height = image.extent
            if width <= self.device.image_width and height <= self.device.image_height:
                return image
        return replace(images[0], row_axes=None)

    @cached_property
    def _unfit_for_halves(self) -> set[Value]:
        """Masked scores, totals, and what a huge constant or an integer went into may overflow a half. The residual
        stream around layer norms has outliers, whose rounding would be most of a transformer's error."""
        # What comes into a region, or out of one, may be anything.
        huge = {x for op in self.graph.all_ops for region in op.regions for x in region.inputs.values()}
        totals: set[Value] = set()
        for op in self.graph.all_ops:
            passes_on = op.prim.traits != Trait.NONE or op.prim in (ops.pad, ops.concat, ops.pool)
            if _may_be_huge(op) or op.prim is ops.get_result or (passes_on and not huge.isdisjoint(op.operands)):
                huge.add(op)
            if op.prim in (ops.reduce, ops.cumulative, ops.scatter, ops.layer_norm) or (
                passes_on and any(x in totals and x.size >= op.size for x in op.operands)
            ):
                totals.add(op)
        return huge | totals | {op.operands[0] for op in self.graph.all_ops if op.prim in (ops.softmax, ops.layer_norm)}


def _may_be_huge(op: Value) -> bool:
    if op.prim is ops.convert:  # Halves hold whole numbers only up to 2048.
        return is_integer(op.operands[0].dtype) and op.operands[0].dtype.itemsize > 1 and is_float(op.dtype)
    if op.prim is ops.pad:
        return _LARGEST_HALF < math.fabs(op.attrs["value"]) < math.inf
    return op.is_constant and op.dtype == F32 and op.size > 0 and _peak(compact(op.array)) > _LARGEST_HALF


def _product_using(x: Value, graph: Graph) -> Value | None:
    """The op whose filter this constant is, as it stands or once it is dequantized."""
    user = next(iter(graph.users[x]), None)
    if user is not None and user.prim in (ops.dequantize, ops.convert) and user.type.shape == x.shape:
        return _product_using(user, graph) if user.operands[0] is x else None
    return user if user is not None and is_product(user) and user.operands[1] is x else None
