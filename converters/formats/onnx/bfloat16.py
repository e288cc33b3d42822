"""Handles bfloat16, which is held in float32, and rounded where the model casts to it and at its outputs."""

import onnx
from onnx import TensorProto, helper

from converters.formats.onnx.loading import all_graphs, all_nodes, stored_tensors

_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype", "stash_type", "softmax_precision")


def _is_bfloat16(attribute: onnx.AttributeProto) -> bool:
    return attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.BFLOAT16


def uses_bfloat16(model: onnx.ModelProto) -> bool:
    return (
        any(x.type.tensor_type.elem_type == TensorProto.BFLOAT16 for x in model.graph.input)
        or any(tensor.data_type == TensorProto.BFLOAT16 for tensor in stored_tensors(model))
        or any(_is_bfloat16(attribute) for node in all_nodes(model) for attribute in node.attribute)
    )


def as_float32(model: onnx.ModelProto) -> None:
    """Inserts a Cast to float32 after each bfloat16 tensor, in place, so that ONNX Runtime can run the model."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [*all_graphs(model), *model.functions]
    for body in bodies:
        narrow = []
        for node in body.node:
            if node.op_type in ("Cast", "Constant", "ConstantOfShape") and any(
                _is_bfloat16(x) or x.t.data_type == TensorProto.BFLOAT16 for x in node.attribute
            ):
                narrow.append(node.output[0])
                node.output[0] += "/bfloat16"
            else:
                for attribute in filter(_is_bfloat16, node.attribute):
                    attribute.i = TensorProto.FLOAT
        if isinstance(body, onnx.GraphProto):
            for tensor in (x for x in body.initializer if x.data_type == TensorProto.BFLOAT16):
                narrow.append(tensor.name)
                tensor.name += "/bfloat16"
            for index in reversed([n for n, x in enumerate(body.input) if x.name in narrow]):
                del body.input[index]
            for info in (*body.input, *body.output):
                if info.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                    info.type.tensor_type.elem_type = TensorProto.FLOAT
        del body.value_info[:]
        for name in narrow:  # Each Cast follows its producer, since a function's nodes must be sorted.
            place = next((n + 1 for n, node in enumerate(body.node) if f"{name}/bfloat16" in node.output), 0)
            body.node.insert(place, helper.make_node("Cast", [f"{name}/bfloat16"], [name], to=TensorProto.FLOAT))
