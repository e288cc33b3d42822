"""Prepares an ONNX model for Qualcomm's compiler: static shapes, named nodes, and one encoding for each tensor."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from converters.formats.onnx.ordering import name_nodes
from converters.ir import Array
from converters.manifest import TensorInfo

_PREFIX = "lowerdeck/encoding/"


def prepared_model(
    model: onnx.ModelProto, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> onnx.ModelProto:
    graph = model.graph
    for field, infos in ((graph.input, inputs), (graph.output, outputs)):
        del field[:]
        for info in infos:
            field.append(
                helper.make_tensor_value_info(
                    info.name, helper.np_dtype_to_tensor_dtype(np.dtype(info.dtype)), info.shape
                )
            )
    del graph.value_info[:]
    model.ir_version = max(model.ir_version, 4)  # Before 4, weights must be listed as inputs.
    name_nodes(graph.node)
    separate_encodings(graph)
    return model


def separate_encodings(graph: onnx.GraphProto) -> None:
    """QNN keeps one scale and zero point for a tensor, and silently uses it for every reader.

    A DequantizeLinear with other ones gets a tensor of its own: the same integers, reached through real numbers.
    """
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}

    def encoding(node: onnx.NodeProto) -> tuple[float, int] | None:
        names = [name for name in node.input[1:] if name]
        if not all(name in stored and np.prod(stored[name].dims) == 1 for name in names):
            return None
        scale, *zero = (numpy_helper.to_array(stored[name]).item() for name in names)
        return scale, sum(zero)

    users: dict[str, list[onnx.NodeProto]] = defaultdict(list)  # A tensor's producer comes before its readers.
    for op, side in (("QuantizeLinear", "output"), ("DequantizeLinear", "input")):
        for node in graph.node:
            if node.op_type == op and (name := getattr(node, side)[0]) not in stored and encoding(node):
                users[name].append(node)

    numbers, added = itertools.count(), []

    def add(op: str, *inputs: str | Array) -> str:
        names = [x if isinstance(x, str) else f"{_PREFIX}{next(numbers)}" for x in inputs]
        graph.initializer.extend(
            numpy_helper.from_array(x, name) for x, name in zip(inputs, names, strict=True) if not isinstance(x, str)
        )
        added.append(helper.make_node(op, names, [result := f"{_PREFIX}{next(numbers)}"], result))
        return result

    for name, (first, *others) in users.items():
        for node in others:
            (scale, zero), (own_scale, own_zero) = (encoding(one) or (1, 0) for one in (first, node))
            if (scale, zero) != (own_scale, own_zero):
                dtype = helper.tensor_dtype_to_np_dtype(stored[node.input[1]].data_type)
                real = add("Mul", add("DequantizeLinear", name, *first.input[1:]), np.asarray(own_scale / scale, dtype))
                real = add("Add", real, np.asarray((zero - own_zero) * own_scale, dtype))
                node.input[0] = add("QuantizeLinear", real, *node.input[1:])
    graph.node.extend(added)  # ONNX Runtime sorts nodes itself.
