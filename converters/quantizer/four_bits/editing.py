"""Puts MatMulNBits in place of an ONNX model's dense layers, and GatherBlockQuantized in place of its embeddings.

The rest of the model stays as it is written, so its open dimensions and its cache do too.
"""

import itertools
from collections.abc import Callable, Container, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from converters.formats.onnx.loading import all_graphs, all_nodes, domain_of
from converters.formats.onnx.ordering import main_order, name_nodes, names_read_by
from converters.formats.onnx.tensors import WeightFiles, read_tensor
from converters.importers.onnx.registry import MICROSOFT
from converters.ir import Array, Origin
from converters.passes.blocks import are_equal
from converters.quantizer.four_bits.rounding import BLOCK, in_blocks
from converters.report import Precision, QuantizedLayer

_LEAST_WEIGHTS = 1024
_LEAST_WORDS = 8192  # A table with fewer rows is more likely of positions, which are few bytes and suffer more.
_AFTER_THE_LAST_LAYER = {"Add", "Cast", "Div", "Identity", "LogSoftmax", "Mul", "Reshape", "Softmax", "Tanh"}
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_KEPT = "keep_float names it"


@dataclass(eq=False)
class _Matrix:
    """With all that read it. A tied embedding is one matrix, whether the file stores it once or twice."""

    weights: Array  # [outputs, depth]
    readers: list[NodeProto]


def _attributes(node: NodeProto) -> dict[str, object]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def _stored_matrices(model: onnx.ModelProto, files: WeightFiles) -> Callable[[str], Array | None]:
    """Gives a tensor's floats, if it is a stored matrix or a view of one."""
    tensors = {tensor.name: tensor for graph in all_graphs(model) for tensor in graph.initializer}
    makers = {node.output[0]: node for node in all_nodes(model) if node.output and not domain_of(node.domain)}
    tensors |= {name: x.attribute[0].t for name, x in makers.items() if x.op_type == "Constant" and x.attribute}

    def matrix(name: str) -> Array | None:
        if name in tensors:
            is_matrix = len(tensors[name].dims) == 2 and tensors[name].data_type in _FLOATS
            return read_tensor(tensors[name], files) if is_matrix else None
        node = makers.get(name)
        if node is None or node.op_type not in ("Identity", "Transpose") or (found := matrix(node.input[0])) is None:
            return None
        return found.T if node.op_type == "Transpose" and _attributes(node).get("perm") != [0, 1] else found

    return matrix


def _weights_of(node: NodeProto, matrix: Callable[[str], Array | None]) -> Array | None:
    if domain_of(node.domain) or node.op_type not in ("MatMul", "Gemm", "Gather") or len(node.input) < 2:
        return None
    given = _attributes(node)
    if node.op_type == "Gather":
        table = None if given.get("axis", 0) else matrix(node.input[0])
        return table if table is not None and table.shape[1] % BLOCK == 0 else None
    is_plain = not given.get("transA") and given.get("alpha", 1) == given.get("beta", 1) == 1
    found = matrix(node.input[1]) if is_plain else None
    return found if found is None or given.get("transB") else found.T


def _matrices(model: onnx.ModelProto, files: WeightFiles) -> list[_Matrix]:
    found, matrix = list[_Matrix](), _stored_matrices(model, files)
    for node in (node for graph in all_graphs(model) for node in graph.node):
        if (weights := _weights_of(node, matrix)) is not None and weights.size >= _LEAST_WEIGHTS:
            if twin := next((one for one in found if are_equal(one.weights, weights)), None):
                twin.readers.append(node)
            else:
                found.append(_Matrix(weights, [node]))
    return found


def _why_float(matrix: _Matrix, is_kept: Callable[[Origin], bool]) -> str | None:
    if any(is_kept(Origin(node.name, node.op_type)) for node in matrix.readers):
        return _KEPT if len(matrix.readers) == 1 else f"{_KEPT}, or a node with the same weights"
    if all(node.op_type == "Gather" for node in matrix.readers) and len(matrix.weights) < _LEAST_WORDS:
        return "it is a small table"
    if matrix.weights.shape[1] < BLOCK:
        return "its rows are shorter than a block"
    return None if np.isfinite([matrix.weights.min(), matrix.weights.max()]).all() else "a weight is not finite"


def _final_tensors(model: onnx.ModelProto) -> set[str]:
    """Those that reach an output with no further layer on the way."""
    found = {output.name for graph in all_graphs(model) for output in graph.output}
    for node in reversed(list(all_nodes(model))):
        if node.op_type in _AFTER_THE_LAST_LAYER and not found.isdisjoint(node.output):
            found.update(node.input)
    return found


def _scores_words(matrix: _Matrix, final: Container[str]) -> bool:
    """A language model's last layer. With it in 4 bits, DistilGPT-2 is 20 times as far from its float self."""
    products = [node for node in matrix.readers if node.op_type != "Gather"]
    return len(matrix.weights) >= _LEAST_WORDS and any(node.output[0] in final for node in products)


class _Editor:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self.before = model, dict[str, list[NodeProto]]()  # New nodes, by the output of their reader.
        tensors = {name for node in all_nodes(model) for name in (*node.input, *node.output)}
        taken = tensors | {x.name for graph in all_graphs(model) for x in graph.initializer}
        self._names = (name for number in itertools.count() if (name := f"w4_{number}") not in taken)

    def _stored(self, array: Array) -> str:
        self._model.graph.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return name

    def _ahead_of(self, reader: NodeProto, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        node = helper.make_node(op, inputs, [next(self._names)], f"{reader.name}/{op}", **attributes)
        self.before.setdefault(reader.output[0], []).append(node)
        return node.output[0]

    def quantize(self, matrix: _Matrix, bits: int) -> None:
        (outputs, depth), (packed, scales) = matrix.weights.shape, map(self._stored, in_blocks(matrix.weights, bits))
        common = {"domain": MICROSOFT, "bits": bits, "block_size": BLOCK}
        for node in matrix.readers:
            if node.op_type == "Gather":
                table = self._ahead_of(node, "Reshape", [packed, self._stored(np.array([outputs, -1], np.int64))])
                _become(node, "GatherBlockQuantized", [table, node.input[1], scales], **common)
            elif len(node.input) > 2 and (bias := node.input[2]):
                product = self._ahead_of(
                    node, "MatMulNBits", [node.input[0], packed, scales], K=depth, N=outputs, **common
                )
                _become(node, "Add", [product, bias])
            else:
                _become(node, "MatMulNBits", [node.input[0], packed, scales], K=depth, N=outputs, **common)


def _become(node: NodeProto, op: str, inputs: Sequence[str], **attributes: Any) -> None:
    node.CopyFrom(helper.make_node(op, inputs, node.output, node.name, **attributes))


def _keep_only(items: MutableSequence[Any], kept: Sequence[bool]) -> None:
    for number in reversed([number for number, is_kept in enumerate(kept) if not is_kept]):
        del items[number]


def _drop_float_weights(graph: onnx.GraphProto) -> None:
    """Of the main graph, with the nodes that only made views of them."""
    needed = set(main_order(graph))
    _keep_only(graph.node, [number in needed for number in range(len(graph.node))])
    read = {name for node in graph.node for name in names_read_by(node)} | {x.name for x in graph.output}
    idle = {x.name for x in graph.initializer} - read
    for listed in (graph.initializer, graph.input, graph.value_info):
        _keep_only(listed, [x.name not in idle for x in listed])


def _described(matrix: _Matrix, precision: Precision, reason: str | None) -> Iterator[QuantizedLayer]:
    for node in matrix.readers:
        yield QuantizedLayer(
            node=node.name,
            op=node.op_type,
            nodes=[node.name],
            precision=precision,
            reason=reason,
            snr_db=None,
            multiply_adds=0 if node.op_type == "Gather" else matrix.weights.size,
        )


def pack_weights(model: onnx.ModelProto, files: WeightFiles, is_kept: Callable[[Origin], bool]) -> list[QuantizedLayer]:
    """Changes the model in place. A layer's multiply-adds are those of one row."""
    name_nodes(model.graph.node)
    editor, final, layers = _Editor(model), _final_tensors(model), list[QuantizedLayer]()
    for matrix in _matrices(model, files):
        if reason := _why_float(matrix, is_kept):
            layers += _described(matrix, "float", reason)
        elif _scores_words(matrix, final):
            layers += _described(matrix, "int8", "it scores the vocabulary, which 4 bits harm most")
            editor.quantize(matrix, 8)
        else:
            layers += _described(matrix, "int4", None)
            editor.quantize(matrix, 4)
        files.release_pages()
    for graph in reversed(all_graphs(model)):
        for place in reversed(range(len(graph.node))):
            for node in [new for name in graph.node[place].output for new in editor.before.get(name, ())]:
                graph.node.insert(place, node)
    _drop_float_weights(model.graph)
    if all(entry.domain != MICROSOFT for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return layers
