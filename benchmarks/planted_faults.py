"""Plants one fault in an ONNX model, as a faulty converter would. Each function describes it, or returns None."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from converters.formats.onnx.loading import all_graphs

_MISTAKEN_FOR = {
    "Add": "Sub", "Div": "Mul", "Erf": "Tanh", "GlobalAveragePool": "GlobalMaxPool", "HardSigmoid": "Sigmoid",
    "HardSwish": "Relu", "LeakyRelu": "Relu", "Max": "Min", "Mul": "Add", "Relu": "LeakyRelu", "Sigmoid": "HardSigmoid",
    "Sub": "Add", "Tanh": "Softsign",
}  # fmt: skip


def _constants(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    found = {}
    for graph in all_graphs(model):
        found |= {tensor.name: tensor for tensor in graph.initializer}
        found |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return found


def _pick(random: np.random.Generator, items: list):
    return items[random.integers(len(items))] if items else None


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in all_graphs(model) for node in graph.node]


def operator(model: onnx.ModelProto, random: np.random.Generator, nodes: list[onnx.NodeProto] | None = None):
    if node := _pick(random, [x for x in nodes or _nodes(model) if x.op_type in _MISTAKEN_FOR]):
        was, node.op_type = node.op_type, _MISTAKEN_FOR[node.op_type]
        del node.attribute[:]
        return f"{was} {node.output[0]} as {node.op_type}"
    return None


def channel(model: onnx.ModelProto, random: np.random.Generator):
    constants = _constants(model)
    stored = {node.output[0]: node.input[0] for node in _nodes(model) if node.op_type == "DequantizeLinear"}
    products = [x for x in _nodes(model) if x.op_type in ("Conv", "Gemm", "MatMul", "MatMulInteger")]
    node = _pick(random, [x for x in products if stored.get(x.input[1], x.input[1]) in constants])
    if node is None:
        return None
    tensor = constants[stored.get(node.input[1], node.input[1])]
    weights = numpy_helper.to_array(tensor).copy()
    channels = weights if node.op_type in ("Conv", "Gemm") else weights.T
    number, factor = random.integers(len(channels)), _pick(random, [0, 0.5, -1])
    channels[number] = (channels[number].astype(float) * factor).astype(weights.dtype)
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return f"channel {number} of {node.output[0]} times {factor}"


def _wrong_attribute(node: onnx.NodeProto) -> tuple[str, object] | None:
    given = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    if node.op_type in ("Conv", "MaxPool") and (pads := given.get("pads")) and pads[-1]:
        half = len(pads) // 2
        return "pads", [*pads[: half - 1], pads[half - 1] + 1, *pads[half:-1], pads[-1] - 1]
    if node.op_type in ("HardSigmoid", "LeakyRelu"):
        return "alpha", given.get("alpha", 0.2) * 1.2
    if node.op_type == "BatchNormalization":
        return "epsilon", 1e-2
    if node.op_type == "Resize" and given.get("mode", b"nearest") == b"nearest":
        return "mode", "linear"
    if node.op_type == "Softmax":
        return "axis", -2
    return None


def attribute(model: onnx.ModelProto, random: np.random.Generator):
    if node := _pick(random, [x for x in _nodes(model) if _wrong_attribute(x)]):
        name, value = _wrong_attribute(node)
        others = [x for x in node.attribute if x.name != name]
        del node.attribute[:]
        node.attribute.extend([*others, helper.make_attribute(name, value)])
        return f"{name} of {node.output[0]} as {value}"
    return None


def zero_point(model: onnx.ModelProto, random: np.random.Generator):
    """Raises the zero point by one, in one reader or writer of a quantized tensor."""
    constants, positions = _constants(model), {"QuantizeLinear": 2, "DequantizeLinear": 2, "MatMulInteger": 3}
    nodes = [x for x in model.graph.node if len(x.input) > positions.get(x.op_type, len(x.input))]
    nodes = [x for x in nodes if x.input[positions[x.op_type]] in constants and x.input[0] not in constants]
    if (node := _pick(random, nodes)) is None:
        return None
    zero = numpy_helper.to_array(constants[node.input[positions[node.op_type]]])
    moved = np.where(zero == np.iinfo(zero.dtype).max, zero - 1, zero + 1).astype(zero.dtype)
    model.graph.initializer.append(numpy_helper.from_array(moved, "planted"))
    node.input[positions[node.op_type]] = "planted"
    return f"zero point of {node.output[0]}"


def branch(model: onnx.ModelProto, random: np.random.Generator):
    """Swaps an operator in one branch of a conditional."""
    sides = [x.g for node in model.graph.node if node.op_type == "If" for x in node.attribute]
    side = _pick(random, sides)
    what = side and operator(model, random, list(side.node))
    return what and f"{what}, in {side.name}"


KINDS = {plant.__name__: plant for plant in (operator, channel, attribute, zero_point, branch)}
