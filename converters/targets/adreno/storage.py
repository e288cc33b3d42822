"""Chooses each tensor's storage on the device: image or buffer, packed or dense, float16 or float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from converters.ir import Array, DType, Graph, Module, Trait, Value, ops
from converters.ir.graph import in_order
from converters.ir.types import F16, F32, I8, I32, U8, compact, is_float, is_integer
from converters.loops.buffers import Buffer
from converters.loops.fusion import is_product
from converters.loops.packing import Packing
from converters.loops.state import updates_in_place
from converters.targets.adreno.devices import Device

LANES = 4  # The elements in a texel.
TEXEL_TYPES = (F32, F16, I8, U8)

_MOST_BYTE_TERMS = 2**16  # A longer sum of byte products could overflow, and the dot product instructions saturate.
_FEWEST_CHANNELS = 3  # With fewer, half of each texel or more would be padding.
_WORTH_A_ROW = 64  # With at least this many channels, each pixel gets an image row of its own.
_LARGE_CONSTANT = 4096  # Smaller ones are biases and scales, where halves would save nothing.
_LARGEST_HALF = float(np.finfo(F16).max)
_SMALLEST_PEAK = 2.0**-10  # Below it most of a tensor would be subnormal in halves, which Adreno flushes to zero.


def texel_type(buffer: Buffer) -> DType | None:
    """Returns the register element type for a texel of the buffer. Bytes are widened as they are loaded."""
    if buffer.type.dtype not in TEXEL_TYPES:
        return None
    return F32 if is_float(buffer.type.dtype) else I32


def is_depthwise(op: Value) -> bool:
    return op.prim is ops.conv and op.attrs["groups"] == op.shape[-1] > 1 and op.operands[1].shape[-1] == 1


def known_filters(op: Value) -> Array | None:
    """Returns a product's weights as [output channels, *taps, input channels], if they are one constant set."""
    weights = op.operands[1]
    if not weights.is_constant or compact(weights.array).shape != weights.shape:
        return None
    if op.prim is ops.conv:
        return weights.array
    return weights.array.T if weights.rank == 2 else None


def takes_words(op: Value) -> bool:
    """True if the op is an 8-bit convolution or matmul that can use four-byte dot product instructions."""
    if not ops.is_product_of_bytes(op) or (filters := known_filters(op)) is None:
        return False
    starts_at_a_word = op.attrs.get("groups", 1) == 1 or filters.shape[-1] % LANES == 0
    return bool(starts_at_a_word and filters[0].size <= _MOST_BYTE_TERMS)


def _is_read_by_words(x: Value, graph: Graph) -> bool:
    return any(
        _is_read_by_words(user, graph) if user.prim is ops.reshape else takes_words(user)
        for user in graph.users.get(x, ())
    )


def _peak(data: Array) -> float:
    ends = np.abs([data.min(), data.max()])
    return float(ends.max() if np.isfinite(ends).all() else np.abs(data[np.isfinite(data)]).max(initial=0))


@dataclass
class Storage:
    module: Module
    device: Device
    images: bool
    halves: bool
    half_arithmetic: bool

    def of_result(self, name: str, op: Value, by_texel: bool, graph: Graph) -> Buffer:
        halved, packing = self.halves and op.dtype == F32 and op not in self._unfit_for_halves, None
        if by_texel and op.dtype in TEXEL_TYPES and op.rank and op.shape[-1] >= _FEWEST_CHANNELS:
            splits = [Packing(op.static_shape, op.rank - 1, LANES, split) for split in range(op.rank + 1)]
            # The texture cache holds square tiles, so the squarest image has the best locality.
            splits.sort(key=lambda split: max(split.extent))
            if op.shape[-1] >= _WORTH_A_ROW:  # All pixels of a tile then share one x coordinate.
                splits.sort(key=lambda split: split.row_axes != op.rank - 1)
            packing = self._first_that_fits(splits)
            if ops.is_byte(op.dtype) and _is_read_by_words(op, graph):  # An image would give each byte a register.
                packing = replace(packing, row_axes=None)
        return Buffer(name, op.type, "workspace", packing=packing, halved=halved)

    def of_weight(self, name: str, x: Value, graph: Graph) -> tuple[Buffer, list[int]]:
        data, order = compact(x.array), list(range(x.rank))
        product = _product_using(x, graph) if data.shape == x.shape and x.dtype in TEXEL_TYPES else None
        if product is not None and product.prim is ops.matmul:
            order = [order[-1], *order[:-1]]
        halved = (product is not None or data.size >= _LARGE_CONSTANT) and self.can_halve(data)
        if product is not None:
            return self.of_filters(name, data.transpose(order), halved), order
        return replace(Buffer.of_weights(name, data), halved=halved or _is_exact_in_halves(data)), order

    def of_filters(self, name: str, data: Array, halved: bool) -> Buffer:
        """Packs filters by output channel, so that all that one work item reads lies in one image row."""
        splits = [Packing(data.shape, 0, LANES, split) for split in range(1, data.ndim + 1)]
        return replace(Buffer.of_weights(name, data), packing=self._first_that_fits(splits), halved=halved)

    def halves_state(self, name: str) -> bool:
        """True for a cache. State that is computed from state stays in float32, or its rounding errors would add up."""
        if not self.halves or self.module.state_types[name].dtype != F32:
            return False
        for graph in self.module.entries.values():
            if (new := graph.outputs.get(name)) is not None and not updates_in_place(new):
                old = {graph.inputs[key] for key in self.module.state if key in graph.inputs}
                if new is not graph.inputs.get(name) and not old.isdisjoint(in_order([new])):
                    return False
        return True

    def can_halve(self, data: Array) -> bool:
        return self.halves and data.dtype == F32 and _SMALLEST_PEAK <= _peak(data) <= _LARGEST_HALF

    def _first_that_fits(self, images: Sequence[Packing]) -> Packing:
        for image in images if self.images else ():
            width, height = image.extent
            if width <= self.device.image_width and height <= self.device.image_height:
                return image
        return replace(images[0], row_axes=None)

    @cached_property
    def _unfit_for_halves(self) -> set[Value]:
        return set[Value]().union(*(_unfit_for_halves(x, self.half_arithmetic) for x in self.module.entries.values()))


def _is_exact_in_halves(data: Array) -> bool:
    """True for a large constant that loses nothing in float16, such as the scales of packed weights."""
    if data.dtype != F32 or data.size < _LARGE_CONSTANT or not _peak(data) <= _LARGEST_HALF:
        return False
    is_normal = (np.abs(data) >= np.finfo(np.float16).tiny) | (data == 0)
    return bool((is_normal & (data.astype(np.float16) == data)).all())


def _unfit_for_halves(graph: Graph, half_arithmetic: bool) -> set[Value]:
    """Returns the values that may overflow float16.

    Those are masked scores, reductions, and whatever is computed from a huge constant or a wide integer.
    """
    # The range of a region's inputs and results is unknown.
    huge = {x for op in graph.all_ops for region in op.regions for x in region.inputs.values()}
    totals: set[Value] = set()
    for op in graph.all_ops:
        if _may_be_huge(op) or op.prim is ops.get_result or (_passes_on(op) and not huge.isdisjoint(op.operands)):
            huge.add(op)
        if op.prim in (ops.reduce, ops.cumulative, ops.scatter) or (
            _passes_on(op) and any(x in totals and x.size >= op.size for x in op.operands)
        ):
            totals.add(op)
    normalized = {op.operands[0] for op in graph.all_ops if op.prim in (ops.softmax, ops.layer_norm)}
    # Half arithmetic would round these in any case.
    return huge | totals | normalized | (set() if half_arithmetic else _in_transformers(graph))


def _passes_on(op: Value) -> bool:
    return op.prim.traits != Trait.NONE or op.prim in (ops.pad, ops.concat, ops.pool)


def _in_transformers(graph: Graph) -> set[Value]:
    """Returns the values after a layer norm, up to a convolution. Rounding their outliers would dominate the error."""
    found: set[Value] = set()
    for op in graph.all_ops:
        goes_on = _passes_on(op) or (is_product(op) and op.prim is not ops.conv)
        if op.prim is ops.layer_norm or (goes_on and any(x in found for x in op.operands)):
            found.add(op)
    return found


def _may_be_huge(op: Value) -> bool:
    # A language model's activations are few, and reach tens of thousands.
    if op.prim in (ops.project, ops.project_by_expert):
        return True
    if op.prim is ops.convert:  # float16 holds integers exactly only up to 2048.
        return is_integer(op.operands[0].dtype) and op.operands[0].dtype.itemsize > 1 and is_float(op.dtype)
    if op.prim is ops.pad:
        return _LARGEST_HALF < math.fabs(op.attrs["value"]) < math.inf
    return op.is_constant and op.dtype == F32 and op.size > 0 and _peak(compact(op.array)) > _LARGEST_HALF


def _product_using(x: Value, graph: Graph) -> Value | None:
    """Returns the convolution or matmul that takes this constant as its weights, directly or once dequantized."""
    user = next(iter(graph.users.get(x, ())), None)
    if user is not None and user.prim in (ops.dequantize, ops.convert) and user.type.shape == x.shape:
        return _product_using(user, graph) if user.operands[0] is x else None
    return user if user is not None and user.prim in (ops.conv, ops.matmul) and user.operands[1] is x else None
