"""Makes a model take its random numbers as inputs, so that its runtime gets the same noise as the artifact."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from converters.formats.onnx.loading import opsets_of
from converters.formats.onnx.ordering import node_names

_SLICE_TAKES_INPUTS = 10  # Before this opset, the noise must have exactly the result's size.


def _replacement(node: onnx.NodeProto, noise: str, dtype: int, opset: int) -> list[onnx.NodeProto]:
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{noise}/{len(nodes)}"], None, None, None, None, **attributes))
        return str(nodes[-1].output[0])

    def constant(value: object, dtype: type) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    shape = add("Shape", node.input[0]) if node.input else constant(given["shape"], np.int64)
    if opset >= _SLICE_TAKES_INPUTS:
        count = add("ReduceProd", add("Concat", shape, constant([1], np.int64), axis=0))
        drawn = add("Reshape", add("Slice", noise, constant([0], np.int64), count), shape)
    else:
        drawn = add("Reshape", noise, shape)
    if node.op_type == "Bernoulli":
        result = add("Less", drawn, add("Cast", node.input[0], to=TensorProto.FLOAT))
    else:
        offset = given.get("mean", given.get("low", 0.0))
        factor = given.get("scale", 1.0) if "Normal" in node.op_type else given.get("high", 1.0) - offset
        result = add("Add", add("Mul", drawn, constant(factor, np.float32)), constant(offset, np.float32))
    return [*nodes, helper.make_node("Cast", [result], node.output, to=dtype)]


def take_noise(model: onnx.ModelProto, draws: Mapping[str, tuple[str, int]]) -> None:
    """Replaces random nodes with reads of new inputs, in place.

    `draws` maps each node to its input's name and its result's element type. Such an input is a float32 vector, at
    least as long as the result: standard normal, or uniform between 0 and 1.
    """
    graph, nodes = model.graph, list[onnx.NodeProto]()
    for name, node in zip(node_names(graph.node), graph.node, strict=True):
        nodes += _replacement(node, *draws[name], opsets_of(model.opset_import)[""]) if name in draws else [node]
    graph.node.extend(nodes)
    del graph.node[: len(graph.node) - len(nodes)]
    graph.input.extend(helper.make_tensor_value_info(noise, TensorProto.FLOAT, [None]) for noise, _ in draws.values())
