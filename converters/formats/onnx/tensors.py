"""Reads ONNX tensors as arrays. Weights are memory-mapped, and external ones only from the model's own folder."""

import math
import mmap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from converters.diagnostics import Code, ConversionError, NodeError, error
from converters.formats.model_config import stays_in_folder
from converters.formats.onnx.skeleton import OWN_FILE
from converters.ir.builder import check_constant_size
from converters.ir.types import DTYPES, F32, I8, U8, Array, DType, TensorType, TypeRuleError, require

_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES}

# Packed weights are widened to a byte each as they are read.
PACKED: dict[int, DType] = {
    TensorProto.INT4: I8,
    TensorProto.UINT4: U8,
    TensorProto.INT2: I8,
    TensorProto.UINT2: U8,
}


class WeightFiles:
    """Maps a model's file and its external data. Each file is mapped once, since a map holds a file descriptor."""

    def __init__(self, model: Path) -> None:
        self.model, self._mapped = model.absolute(), dict[str, memoryview]()

    def __getitem__(self, location: str) -> memoryview:
        if location not in self._mapped:
            with (self.model if location == OWN_FILE else self.model.parent / location).open("rb") as file:
                is_empty = not file.peek(1)
                self._mapped[location] = memoryview(
                    b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                )
        return self._mapped[location]

    def release_pages(self) -> None:
        for view in self._mapped.values():
            if isinstance(view.obj, mmap.mmap):
                view.obj.madvise(mmap.MADV_DONTNEED)


def dtype_of(element_type: int) -> DType:
    if element_type == TensorProto.BFLOAT16:
        return F32
    if element_type not in _DTYPES:
        known = element_type in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(element_type).lower() if known else f"number {element_type}"
        hint = "Export the model with bool, integer, bfloat16, float16, float32 or float64 tensors."
        raise NodeError(f"the element type {name} is not supported", hint, Code.UNSUPPORTED_TYPE)
    return _DTYPES[element_type]


def _extent(tensor: TensorProto) -> tuple[str, int, int]:
    """Returns the file, offset and length of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    item_size = _DTYPES[tensor.data_type].itemsize if tensor.data_type in _DTYPES else 0
    offset, length = (
        entries.get("offset", "0"),
        entries.get("length", str(math.prod(tensor.dims) * item_size)),
    )
    if not (offset.isdecimal() and length.isdecimal()):
        message = f'The external data of "{tensor.name}" has an invalid offset or length.'
        raise ConversionError(error(Code.INVALID_MODEL, message, "Export the model again."))
    return entries.get("location", ""), int(offset), int(length)


def external_sizes(tensors: Iterable[TensorProto]) -> list[int]:
    return [_extent(tensor)[2] for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


def external_files(tensors: Iterable[TensorProto]) -> dict[str, int]:
    """Returns each external file's location, with the number of bytes that it must have."""
    needed: dict[str, int] = {}
    for tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            location, offset, length = _extent(tensor)
            needed[location] = max(needed.get(location, 0), offset + length)
    needed.pop(OWN_FILE, None)
    return needed


def check_external_data(tensors: Iterable[TensorProto], folder: Path) -> None:
    found = []
    for location, size in external_files(tensors).items():
        if not stays_in_folder(location):
            message = f'The model refers to weights at "{location}", which is not a file name in its folder.'
            found.append(error(Code.UNSAFE_EXTERNAL_DATA, message, "Save the weights beside the model."))
        elif not (path := folder / location).is_file():
            message = f'The model keeps its weights in the external file "{location}", which is missing.'
            hint = "Put that file beside the model. For an upload, send both in a zip or a tar."
            found.append(error(Code.MISSING_EXTERNAL_DATA, message, hint))
        elif (actual := path.stat().st_size) < size:
            message = f'The external weights "{location}" have {actual:,} bytes, but the model needs {size:,}.'
            hint = "The file is truncated, or a Git LFS pointer. Download it again."
            found.append(error(Code.MISSING_EXTERNAL_DATA, message, hint))
    if found:
        raise ConversionError(*found)


def read_tensor(tensor: TensorProto, files: WeightFiles) -> Array:
    try:
        return _as_array(tensor, files)
    except ValueError as mismatch:  # NumPy and onnx check the data against the shape.
        raise TypeRuleError(str(mismatch)) from None


def _as_array(tensor: TensorProto, files: WeightFiles) -> Array:
    dtype = PACKED.get(tensor.data_type) or dtype_of(tensor.data_type)
    require(min(tensor.dims, default=0) >= 0, "a dimension is negative")
    if tensor.data_location == TensorProto.EXTERNAL:
        location, offset, length = _extent(tensor)
        require(stays_in_folder(location), "its external data lies outside the model's folder")
        if 0 in tensor.dims:
            return np.empty(tuple(tensor.dims), dtype)
        data = np.frombuffer(files[location], np.uint8, length or -1, offset)
        if tensor.data_type in _DTYPES:
            return data.view(dtype).reshape(tuple(tensor.dims))
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
    return numpy_helper.to_array(tensor).astype(dtype, copy=False)


def read_sparse_tensor(tensor: onnx.SparseTensorProto, files: WeightFiles) -> Array:
    values, indices = read_tensor(tensor.values, files), read_tensor(tensor.indices, files)
    shape = tuple(tensor.dims)
    ends = math.prod(shape) if indices.ndim == 1 else shape
    fits = values.ndim == 1 and indices.dtype.kind == "i" and indices.shape in (values.shape, (values.size, len(shape)))
    require(fits and min(shape, default=0) >= 0, "its values and indices don't fit its shape")
    require(((indices >= 0) & (indices < ends)).all(), "an index is out of range")
    check_constant_size(TensorType(values.dtype, shape))
    dense = np.zeros(shape, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense
