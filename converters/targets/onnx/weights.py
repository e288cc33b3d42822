"""Stores a model's large constants as external data."""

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

    def tensor(self, array: Array, name: str) -> TensorProto:
        if array.nbytes < _LEAST_BYTES:
            return numpy_helper.from_array(array, name)
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key not in self._offsets:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _PAGE))
                self._offsets[key] = file.tell(), array
                file.write(np.ascontiguousarray(array).data)
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=data_type, data_location=TensorProto.EXTERNAL)
        place = {"location": self._path.name, "offset": self._offsets[key][0], "length": array.nbytes}
        for field, value in place.items():
            tensor.external_data.add(key=field, value=str(value))
        return tensor
