"""Replaces a model's weights with seeded numbers of the same type and rough size, so that it can be shared."""

import re
from pathlib import Path

import numpy as np

from converters.formats.mlir.attributes import AttributeParser
from converters.formats.mlir.scanner import MlirSyntaxError
from converters.ir import Array

# Shorter constants are settings, such as a shape, the scales of a resize or an epsilon.
_MOST_FLOAT_SETTINGS, _MOST_INTEGER_SETTINGS = 4, 16


def seeded_like(array: Array, random: np.random.Generator) -> Array:
    """Returns random numbers that tell only the array's order of magnitude and its sign. A setting stays as it is."""
    is_integer = array.dtype.kind in "iub" or "int" in array.dtype.name
    if array.size <= (_MOST_INTEGER_SETTINGS if is_integer and array.itemsize >= 4 else _MOST_FLOAT_SETTINGS):
        return array
    if is_integer:
        return np.asarray(random.integers(int(array.min()), int(array.max()) + 1, array.shape), array.dtype)
    numbers = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    size = 2.0 ** np.round(np.log2(np.median(np.abs(numbers)) or 1))
    seeded = random.uniform(0.5, 2, array.shape) if numbers.min() >= 0 else random.standard_normal(array.shape)
    return np.asarray((seeded * size).astype(array.dtype))


def _reseed_onnx(path: Path, random: np.random.Generator) -> None:
    import onnx
    from onnx import numpy_helper

    from converters.formats.onnx.loading import all_nodes, stored_tensors

    model = onnx.load(path)
    for tensor in (x for x in stored_tensors(model) if x.data_type != onnx.TensorProto.STRING):
        tensor.CopyFrom(numpy_helper.from_array(seeded_like(numpy_helper.to_array(tensor), random), tensor.name))
    for attribute in (x for node in all_nodes(model) for x in node.attribute if x.floats):
        attribute.floats[:] = seeded_like(np.array(attribute.floats), random)
    del model.metadata_props[:]
    model.doc_string = model.graph.doc_string = ""
    onnx.save(model, path)


def _reseed_tflite(path: Path, random: np.random.Generator) -> None:
    from converters.formats.tflite.editing import serialized
    from converters.formats.tflite.loading import load_model, map_file
    from converters.formats.tflite.tensors import dtype_of, has_data

    model = load_model(map_file(path))
    for tensor in (x for subgraph in model.subgraphs for x in subgraph.tensors if has_data(model, x)):
        data, dtype = (buffer := model.buffers[tensor.buffer]).data, dtype_of(tensor.type)
        buffer.data = seeded_like(data[: len(data) - len(data) % dtype.itemsize].view(dtype), random).view(np.uint8)
    content = serialized(model) or b""
    path.unlink()  # The old file is still mapped.
    path.write_bytes(content)


def _reseed_mlir(path: Path, random: np.random.Generator) -> None:
    parser, pieces, done = AttributeParser(text := path.read_bytes()), list[bytes](), 0
    for found in re.finditer(rb'\bdense(_resource<|<["\[])', text):
        parser.at = found.start()
        try:
            array, type = parser.constant()
        except MlirSyntaxError:
            raise ValueError("a constant can't be read") from None
        if not isinstance(array, np.ndarray):
            raise ValueError("a constant can't be replaced")
        if (seeded := seeded_like(array, random)) is not array:
            as_list = array.dtype.kind == "b" or type.element == "i48"
            data = str(seeded.tolist()).lower() if as_list else f'"0x{seeded.tobytes().hex()}"'
            pieces += [text[done : found.start()], f"dense<{data}> : {type.text} ".encode()]
            done = parser.at
    path.write_bytes(b"".join([*pieces, text[done:]]))


def reseed(path: Path) -> None:
    """Replaces the weights of a file, in place. Raises ValueError if a weight can't be replaced."""
    by_suffix = {".onnx": _reseed_onnx, ".tflite": _reseed_tflite, ".mlir": _reseed_mlir}
    by_suffix[path.suffix](path, np.random.default_rng(0))
