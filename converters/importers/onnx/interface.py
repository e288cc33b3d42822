"""Reads the inputs that an ONNX model declares."""

import onnx

from converters.diagnostics import Code, ConversionError, NodeError
from converters.formats.onnx.tensors import dtype_of
from converters.importers.signature import DeclaredInput, Dimension


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return None if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)


def declare(info: onnx.ValueInfoProto) -> DeclaredInput:
    if not info.type.HasField("tensor_type"):
        kind = (info.type.WhichOneof("value") or "no_type").removesuffix("_type")
        raise NodeError(f"only tensors are supported, not {kind}", code=Code.UNSUPPORTED_TYPE)
    tensor = info.type.tensor_type
    dims = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return DeclaredInput(info.name, dtype_of(tensor.elem_type), dims)


def declared_inputs(model: onnx.ModelProto) -> list[DeclaredInput]:
    """Returns the model's inputs, without the weights that old exporters list among them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs, found = [], []
    for info in model.graph.input:
        try:
            if info.name not in weights:
                inputs.append(declare(info))
        except NodeError as refusal:
            found.append(refusal.at(info.name, "Input"))
    if found:
        raise ConversionError(*found)
    return inputs
