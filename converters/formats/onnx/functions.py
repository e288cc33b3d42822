"""Gives custom operators their meaning: from the user's file of functions, or for a runtime that lacks them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

from converters.formats.onnx.loading import all_graphs, all_nodes, domain_of, opsets_of, stored_tensors

# ONNX's parser reads several functions only after a model. This one has no line of its own, so errors name the user's.
_EMPTY_MODEL = '<ir_version: 10, opset_import: ["": 21]> empty () => () {} '


def parsed_functions(text: str) -> list[bytes]:
    """Runs ONNX's parser, which is native code. Call it in a helper process."""
    try:
        model = onnx.parser.parse_model(_EMPTY_MODEL + text)
    except onnx.parser.ParseError as failure:
        said = failure.args[0].decode(errors="replace") if isinstance(failure.args[0], bytes) else str(failure)
        raise ValueError(re.sub(r"column: \d+", "", said.replace(_EMPTY_MODEL, "")).replace(" )]", ")]")) from None
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in stored_tensors(model)):
        raise ValueError("a function may not read external data")
    return [function.SerializeToString() for function in model.functions]


def add_functions(model: onnx.ModelProto, functions: Sequence[bytes]) -> None:
    """Adds those that the model needs and does not define itself, and the domains that they use."""
    offered = {(domain_of(x.domain), x.name): x for x in map(onnx.FunctionProto.FromString, functions)}
    for own in model.functions:
        offered.pop((domain_of(own.domain), own.name), None)
    while needed := offered.keys() & {(domain_of(node.domain), node.op_type) for node in all_nodes(model)}:
        model.ir_version = max(model.ir_version, 8)  # The first with functions.
        for function in map(offered.pop, sorted(needed)):
            model.functions.append(function)
            model.opset_import.extend(
                x for x in function.opset_import if domain_of(x.domain) not in opsets_of(model.opset_import)
            )


class Expansion:
    """Collects the nodes that replace one node."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self._output, self._nodes = node.output[0], list[onnx.NodeProto]()

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._output}/part {len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def known(self, values: object, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def finished(self) -> list[onnx.NodeProto]:
        """Returns the nodes, of which the last gives the replaced node's output."""
        self._nodes[-1].output[0] = self._output
        return self._nodes


def _group_norm_nodes(node: onnx.NodeProto, element_type: int) -> list[onnx.NodeProto]:
    given, new = {x.name: helper.get_attribute_value(x) for x in node.attribute}, Expansion(node)
    add, known = new.add, new.known
    x, gamma, beta = (add("Cast", name, to=TensorProto.FLOAT) for name in node.input)
    groups, is_last = given["groups"], given.get("channels_last", 1)
    x = add("Transpose", x, perm=[0, 3, 1, 2]) if is_last else x
    plain = known([1] * groups, np.float32), known([0] * groups, np.float32)
    y = add(
        "InstanceNormalization", add("Reshape", x, known([0, groups, -1])), *plain, epsilon=given.get("epsilon", 1e-5)
    )
    gamma, beta = (add("Reshape", vector, known([-1, 1, 1])) for vector in (gamma, beta))
    y = add("Add", add("Mul", add("Reshape", y, add("Shape", x)), gamma), beta)
    y = add("Mul", y, add("Sigmoid", y)) if given.get("activation") else y
    add("Cast", add("Transpose", y, perm=[0, 2, 3, 1]) if is_last else y, to=element_type)
    return new.finished()


def is_group_norm(node: onnx.NodeProto) -> bool:
    return bool(node.op_type == "GroupNorm" and node.domain == "com.microsoft")


def expand_group_norms(model: onnx.ModelProto) -> None:
    """Writes ONNX Runtime's GroupNorm in standard operators, since it has that kernel only for GPUs."""
    expand_nodes(model, is_group_norm, _group_norm_nodes)


def expand_nodes(
    model: onnx.ModelProto,
    matches: Callable[[onnx.NodeProto], bool],
    expand: Callable[[onnx.NodeProto, int], list[onnx.NodeProto]],
) -> None:
    """Replaces each matching node. `expand` also gets the element type of its first input, which is a float."""
    floats = TensorProto.FLOAT, TensorProto.FLOAT16
    for graph in reversed(all_graphs(model)):
        if any(map(matches, graph.node)):
            types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
            weights = [x.data_type for x in graph.initializer if len(x.dims) > 1]
            usual = next((x for x in (*weights, *types.values()) if x in floats), TensorProto.FLOAT)
            nodes = [
                new for x in graph.node for new in (expand(x, types.get(x.input[0]) or usual) if matches(x) else [x])
            ]
            graph.node.extend(nodes)
            del graph.node[: len(graph.node) - len(nodes)]
