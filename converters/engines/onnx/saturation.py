"""Keeps ONNX Runtime's integer products exact.

On x86 without VNNI, its uint8 × int8 kernels add pairs of products in 16 bits, and saturate. Its own remedy,
`session.x64quantprecision`, is a graph optimization, and the reference runs with those off. So this module makes the
same change: int8 weights and their zero point both become uint8, 128 higher, which keeps their differences.

Its int32 accumulators also wrap around in nearly dead channels, to which its own quantizer gives a bias that fills
int32. Such a layer is computed as the standard defines it, between a dequantize and a quantize.
"""

import math
from pathlib import Path
from typing import Any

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
_MICROSOFT = "com.microsoft"  # This domain's DequantizeLinear takes an axis at every opset.
_PREFIX = "lowerdeck/unsigned/"


def with_unsigned_weights(model: onnx.ModelProto) -> bool:
    """Makes the int8 weights of uint8 × int8 products uint8, in place. Returns False if there is no such product."""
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


def without_wrapping_sums(model: onnx.ModelProto, folder: Path) -> None:
    """Rewrites, in place, each QLinearConv whose accumulator may wrap around as a float Conv.

    `folder` holds the model's external data.
    """
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    added: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        added.append(helper.make_node(op, inputs, [name := f"lowerdeck/real/{len(added)}"], **attributes))
        return name

    def may_wrap(weights: str, bias: str) -> bool:
        if weights not in stored or bias not in stored:
            return False
        largest = np.abs(numpy_helper.to_array(stored[bias], str(folder)).astype(np.int64)).max(initial=0)
        return bool(largest + math.prod(stored[weights].dims[1:]) * 255 * 255 >= 2**31)

    for node in graph.node:
        if node.op_type == "QLinearConv" and len(node.input) == 9 and may_wrap(node.input[3], node.input[8]):
            x, x_scale, x_zero, weights, weight_scale, weight_zero, scale, zero, bias = node.input
            reals = [
                add("DequantizeLinear", x, x_scale, x_zero),
                add("DequantizeLinear", weights, weight_scale, weight_zero, axis=0, domain=_MICROSOFT),
                add("Mul", add("Cast", bias, to=TensorProto.FLOAT), add("Mul", x_scale, weight_scale)),
            ]
            sums = add("Conv", *reals)
            added[-1].attribute.extend(node.attribute)
            node.CopyFrom(helper.make_node("QuantizeLinear", [sums, scale, zero], node.output, node.name))
    graph.node.extend(added)
    if added and all(entry.domain != _MICROSOFT for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))
