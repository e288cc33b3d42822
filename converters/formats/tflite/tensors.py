"""Reads a TFLite tensor's element type, quantization parameters and data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from converters.diagnostics import Code, NodeError
from converters.formats.tflite.loading import Model, Tensor, numbers_of
from converters.ir import Array, DType, TensorType
from converters.ir.builder import check_constant_size
from converters.ir.ops import BLOCK_MULTIPLE
from converters.ir.types import DTYPES, F32, I8, U8, highest, is_integer, lowest, require

_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_DTYPES = {getattr(schema.TensorType, dtype.name.upper()): dtype for dtype in DTYPES}
# These types are widened to int8 as they are read.
_PACKED_BITS = {schema.TensorType.INT4: 4, schema.TensorType.INT2: 2}


def dtype_of(code: int) -> DType:
    if code in _PACKED_BITS:
        return I8
    if code not in _DTYPES:
        hint = "Export the model with bool, integer, float16, float32 or float64 tensors."
        name = _TYPE_NAMES.get(code, f"number {code}")
        raise NodeError(f"the element type {name} is not supported", hint, Code.UNSUPPORTED_TYPE)
    return _DTYPES[code]


@dataclass(frozen=True, eq=False)
class Grid:
    """The scales and zero points of a quantized tensor: real = (stored − zero point) × scale."""

    dtype: DType
    scales: Array
    zeros: Array
    axis: int = 0  # The quantized axis, if there are several scales.

    @property
    def scale(self) -> float:
        """The single scale as a float64, in which most of LiteRT's kernels compute their multipliers."""
        require(self.scales.size == 1, "only weights may have a scale for each channel")
        return float(self.scales[0])

    @property
    def scale32(self) -> np.float32:
        """The single scale as a float32, for the kernels that compute multipliers in that.

        It changes their last bits.
        """
        return np.float32(self.scale)

    @property
    def zero(self) -> int:
        require((self.zeros == self.zeros[0]).all(), "its channels have different zero points")
        return int(self.zeros[0])

    def as_signed(self) -> "Grid":
        """Returns the parameters of the same uint8 data with its top bit flipped, as int8."""
        return Grid(I8, self.scales, self.zeros - 128, self.axis) if self.dtype == U8 else self


def blocks_of(tensor: Tensor) -> "schema.BlockwiseQuantizationT | None":
    """Returns a tensor's block quantization, if it has any.

    That refers to its scales and zero points by tensor index.
    """
    details = tensor.quantization and tensor.quantization.details
    return details if isinstance(details, schema.BlockwiseQuantizationT) else None


def block_scales(model: Model, tensors: Sequence[Tensor], tensor: Tensor) -> Array | None:
    """Returns the scales, as [rows, blocks], of a matrix that is quantized in blocks along its rows."""
    if (blocks := blocks_of(tensor)) is None:
        return None
    fits = len(tensor.shape) == 2 and blocks.blockSize > 0 and tensor.shape[1] % blocks.blockSize == 0
    require(fits and 0 <= blocks.scales < len(tensors), f"blocks of {blocks.blockSize} do not fit {tensor.shape}")
    if tensor.type not in _PACKED_BITS or blocks.zeroPoints > 0 or blocks.blockSize % BLOCK_MULTIPLE:
        reason = f"its blocks must have 4 or 2 bits, no zero points, and a multiple of {BLOCK_MULTIPLE} elements"
        raise NodeError(reason, "Quantize it to 4 bits, symmetric, in blocks of 32.", Code.UNSUPPORTED_TYPE)
    scales, shape = array_of(model, tensors[blocks.scales]), (tensor.shape[0], tensor.shape[1] // blocks.blockSize)
    require(scales.dtype.kind == "f" and scales.size == math.prod(shape), f"its scales are not {list(shape)} floats")
    return scales.reshape(shape)


def grid_of(tensor: Tensor) -> Grid | None:
    given, dtype = tensor.quantization, dtype_of(tensor.type)
    if blocks_of(tensor):
        hint = "Quantize it with one scale for each tensor or channel."
        reason = "only the weights of FULLY_CONNECTED and EMBEDDING_LOOKUP may be quantized in blocks"
        raise NodeError(reason, hint, Code.UNSUPPORTED_TYPE)
    if given is not None and given.details is not None and is_integer(dtype):
        hint = "Quantize it with a scale for each tensor, channel or block."
        raise NodeError("its custom quantization is not supported", hint, Code.UNSUPPORTED_TYPE)
    if given is None or given.scale is None or not len(given.scale) or not is_integer(dtype):
        return None
    scales, zeros = np.asarray(given.scale, F32), np.asarray(numbers_of(given.zeroPoint) or [0])
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise NodeError("a scale is negative or not finite", "Quantize the model again.", Code.INVALID_SCALE)
    if not scales.any():  # Old converters write zero scales for a tensor that isn't quantized.
        return None
    require(lowest(dtype) <= zeros.min() <= zeros.max() <= highest(dtype), f"a zero point does not fit {dtype}")
    require(zeros.size in (1, scales.size), f"a tensor has {scales.size} scales and {zeros.size} zero points")
    return Grid(dtype, scales, zeros, given.quantizedDimension)


def has_data(model: Model, tensor: Tensor) -> bool:
    data = model.buffers[tensor.buffer].data if tensor.buffer else None
    return bool(tensor.externalBuffer) or (data is not None and len(data) > 0)


def array_of(model: Model, tensor: Tensor) -> Array:
    """Returns a constant's data, as a view of the file unless it is packed or sparse."""
    if tensor.externalBuffer:
        hint = "Export the model as one file."
        raise NodeError("its weights are in another file", hint, Code.MISSING_EXTERNAL_DATA)
    dtype, count = dtype_of(tensor.type), math.prod(tensor.shape)
    data = model.buffers[tensor.buffer].data if has_data(model, tensor) else np.empty(0, U8)
    if bits := _PACKED_BITS.get(tensor.type):
        elements = _unpacked(data, bits)
    else:
        elements = data[: len(data) - len(data) % dtype.itemsize].view(dtype)
    require(min(tensor.shape, default=0) >= 0, "a constant has an open dimension")
    if tensor.sparsity is not None:
        return _densified(elements, tensor)
    require(len(elements) >= count, f"a constant of shape {tensor.shape} has only {len(elements)} elements")
    return np.asarray(elements[:count].reshape(tensor.shape))


def _unpacked(data: Array, bits: int) -> Array:
    """Unpacks signed fields, low bits first. Each is shifted to the top of a byte and back, which extends its sign."""
    tops = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=U8)
    return np.asarray(tops.view(I8) >> (8 - bits)).reshape(-1)


def _densified(elements: Array, tensor: Tensor) -> Array:
    """Expands a sparse tensor.

    Its elements are the leaves of a tree with a level for each axis, and then for each axis of a block.
    """
    check_constant_size(TensorType(elements.dtype, tuple(tensor.shape)))
    sparsity, rank = tensor.sparsity, len(tensor.shape)
    order, blocked, levels = numbers_of(sparsity.traversalOrder), numbers_of(sparsity.blockMap), sparsity.dimMetadata
    is_whole = sorted(order) == list(range(rank + len(blocked))) and len(levels or ()) == len(order)
    require(is_whole and all(0 <= axis < rank for axis in blocked), "a sparse constant's axes do not fit its shape")

    coordinates: dict[int, Array] = {}
    nodes = 1
    for axis, level in zip(order, levels, strict=True):
        if level.format == schema.DimensionType.DENSE:
            require(0 <= nodes * level.denseSize <= math.prod(tensor.shape), "a sparse constant exceeds its shape")
            children, own = np.full(nodes, level.denseSize), np.tile(np.arange(level.denseSize), nodes)
        else:
            require(level.arraySegments and level.arrayIndices, "a sparse constant lacks its indices")
            children = np.diff(np.asarray(numbers_of(level.arraySegments.values), int))
            own = np.asarray(numbers_of(level.arrayIndices.values), int)
            fits = len(children) == nodes and (children >= 0).all() and children.sum() == len(own)
            require(fits, "a sparse constant's segments do not fit its indices")
        coordinates = {earlier: np.repeat(x, children) for earlier, x in coordinates.items()} | {axis: own}
        nodes = len(own)

    for inner, axis in enumerate(blocked, rank):
        coordinates[axis] = coordinates[axis] * levels[order.index(inner)].denseSize + coordinates[inner]
    places = tuple(coordinates[axis] for axis in range(rank))
    is_inside = all(((x >= 0) & (x < size)).all() for x, size in zip(places, tensor.shape, strict=True))
    require(is_inside and len(elements) >= nodes, "a sparse constant's indices do not fit its shape or its data")
    dense = np.zeros(tensor.shape, elements.dtype)
    dense[places] = elements[:nodes]
    return dense
