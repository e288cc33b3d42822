"""Stores a model's large constants as external data."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from converters.ir import Array

_LEAST_BYTES = 4096
_PAGE = 4096  # ONNX Runtime maps what starts on a page.


class WeightFile:
    """Holds the external data of several models in one folder. An array that they share is written once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[tuple[Any, ...], tuple[int, Array]] = {}  # The array is kept, so its address stays taken.
        self._by_digest: dict[bytes, int] = {}  # Passes fold equal weights again for each entry point.

    def _write(self, content: Array) -> int:
        if (digest := hashlib.sha256(content.data).digest()) not in self._by_digest:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _PAGE))
                self._by_digest[digest] = file.tell()
                file.write(content.data)
        return self._by_digest[digest]

    def tensor(self, array: Array, name: str) -> TensorProto:
        if array.nbytes < _LEAST_BYTES:
            return numpy_helper.from_array(array, name)
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key not in self._offsets:
            self._offsets[key] = self._write(np.ascontiguousarray(array).view(np.uint8)), array
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=data_type, data_location=TensorProto.EXTERNAL)
        place = {"location": self._path.name, "offset": self._offsets[key][0], "length": array.nbytes}
        for field, value in place.items():
            tensor.external_data.add(key=field, value=str(value))
        return tensor
