"""Keeps ONNX Runtime's integer products exact.

On x86 without VNNI its uint8 × int8 kernels add pairs of products in 16 bits, and saturate. Its own remedy,
`session.x64quantprecision`, is a graph optimization, and those are off. So the same change is made here: int8
weights and their zero point both become uint8, 128 higher, which leaves every difference between them as it was.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Input positions: the activation's zero point, the weights, and the weights' zero point.
INTEGER_PRODUCTS = {
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
    "QGemm": (2, 3, 5),
    "MatMulInteger": (2, 1, 3),
}
_PREFIX = "lowerdeck/unsigned/"


def with_unsigned_weights(model: onnx.ModelProto) -> bool:
    """Changes the model in place. False if it has no such product."""
    graph = model.graph
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    signed |= {
        info.name for info in (*graph.input, *graph.value_info) if info.type.tensor_type.elem_type == TensorProto.INT8
    }
    added: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: object) -> str:
        added.append(helper.make_node(op, inputs, [name := f"{_PREFIX}{len(added)}"], **attributes))  # type: ignore[arg-type]
        return name

    def unsigned(name: str) -> str:
        offset = add("Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
        return add(
            "Cast",
            add("Add", add("Cast", name, to=TensorProto.INT32), offset) if name else offset,
            to=TensorProto.UINT8,
        )

    for node in graph.node:
        if node.op_type == "Constant" and any(
            attribute.t.data_type == TensorProto.INT8 for attribute in node.attribute
        ):
            signed.update(node.output)
        if node.op_type in INTEGER_PRODUCTS:
            x_zero, weights, weight_zero = INTEGER_PRODUCTS[node.op_type]
            inputs = [*node.input, *[""] * (weight_zero + 1 - len(node.input))]
            if signed & {inputs[weights], inputs[weight_zero]} and not signed & {inputs[0], inputs[x_zero]}:
                inputs[weights], inputs[weight_zero] = unsigned(inputs[weights]), unsigned(inputs[weight_zero])
                node.input[:] = inputs
    graph.node.extend(added)  # ONNX Runtime sorts nodes itself.
    return bool(added)
