"""QNN runs a node on integers if a dequantize gives each of its inputs and a quantize takes its result: a group."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from converters.ir import Array, constant, ops
from converters.ir.types import F32, I8, U16
from converters.targets.hexagon.qnn.forms import support
from converters.targets.hexagon.qnn.halves import LARGEST_HALF
from converters.targets.onnx.nodes import Names

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization")
_ALL_ARE_DATA = ("Add", "Concat", "Div", "Max", "Min", "Mul", "Pow", "Sub", "LayerNormalization", *_WITH_WEIGHTS)
_GIVING_NO_FLOAT = ("ArgMax", "Equal", "Greater", "GreaterOrEqual")
# QNN gives these results its own scale and zero point, whatever the model says.
_FIXED_AT_16_BITS = {"Sigmoid": (2.0**-16, 0), "Tanh": (2.0**-15, 2**15)}


def _data_inputs(node: NodeProto) -> Sequence[str]:
    return (
        node.input[1:] if node.op_type == "Where" else node.input if node.op_type in _ALL_ARE_DATA else node.input[:1]
    )


class _Editor:
    def __init__(self, model: ModelProto) -> None:
        self.graph = graph = model.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.producer = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.outputs = {info.name for info in graph.output}
        self._names = Names([*self.stored, *self.producer, *self.readers, *(node.name for node in graph.node)])
        self._before: dict[str, list[NodeProto]] = defaultdict(list)  # New nodes, by the old one that they precede.

    def array(self, name: str) -> Array:
        return numpy_helper.to_array(self.stored[name])

    def constant(self, data: Array, stem: str) -> str:
        self.graph.initializer.append(numpy_helper.from_array(data, name := self._names.fresh(f"{stem}/constant")))
        self.stored[name] = self.graph.initializer[-1]
        return name

    def insert(self, reader: NodeProto, op_type: str, *inputs: str) -> str:
        name = self._names.fresh(f"{reader.name}/{op_type}")
        node = helper.make_node(op_type, inputs, [self._names.fresh(f"{name}_output")], name)
        self._before[reader.name].append(node)
        return str(node.output[0])

    def regrid(self, reader: NodeProto, scale: str, zero: str) -> None:
        """Puts what the node reads on a grid."""
        reader.input[0] = self.insert(reader, _DQ, self.insert(reader, _Q, reader.input[0], scale, zero), scale, zero)

    def dequantizer(self, name: str) -> NodeProto | None:
        node = self.producer.get(name)
        return node if node is not None and node.op_type == _DQ else None

    def quantizer(self, node: NodeProto) -> NodeProto | None:
        readers = self.readers[node.output[0]]
        is_alone = len(readers) == 1 and node.output[0] not in self.outputs
        return readers[0] if is_alone and readers[0].op_type == _Q else None

    def finish(self) -> None:
        """Also drops what nothing reads any more."""
        needed, kept = set(self.outputs), []
        for node in reversed([one for old in self.graph.node for one in (*self._before[old.name], old)]):
            if not needed.isdisjoint(node.output):
                kept.append(NodeProto.FromString(node.SerializeToString()))
                needed.update(node.input)
        del self.graph.node[:]
        self.graph.node.extend(reversed(kept))
        for place in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[place].name not in needed:
                del self.graph.initializer[place]


def _separate_clips(edit: _Editor) -> None:
    """A clip before a quantize is dropped if the grid ends there anyway, and otherwise becomes a group of its own."""
    for node in edit.graph.node:
        if node.op_type not in ("Relu", "Clip") or not (after := edit.quantizer(node)):
            continue
        scale, zero = map(edit.array, after.input[1:])
        bounds = [0, np.inf] if node.op_type == "Relu" else [edit.array(name) for name in node.input[1:]]
        (low, high), limits = np.rint(np.array(bounds) / scale) + zero, np.iinfo(zero.dtype)
        if low <= limits.min and high >= limits.max:
            after.input[0] = node.input[0]
            continue
        if high >= limits.max and bounds[0] == 0:  # After a convolution, QNN drops such a Clip altogether.
            node.op_type = "Relu"
            del node.input[1:]
        layer = edit.producer.get(node.input[0])
        if layer is not None and layer.op_type != _DQ and any(map(edit.dequantizer, layer.input)):
            edit.regrid(node, *after.input[1:])
    edit.finish()


def _why_in_float(edit: _Editor, node: NodeProto) -> str | None:
    sources = [edit.dequantizer(name) for name in _data_inputs(node) if name]
    if node.op_type in _WITH_WEIGHTS:
        sources = sources[:2]  # QNN quantizes a float bias itself.
    if None in sources:
        return "not all of its operands are quantized"
    if (after := edit.quantizer(node)) is None:
        return "its result is not quantized"
    for place, source in enumerate(filter(None, sources)):
        scale, zero = map(edit.array, source.input[1:])
        is_weight, is_bias = place == 1 and node.op_type in _WITH_WEIGHTS, place == 2 and node.op_type in _WITH_BIAS
        if (scale.size > 1 and not is_weight and not is_bias) or (zero.itemsize > 2 and not is_bias):
            return "QNN takes such a grid only for weights"
    width = f"u{8 * edit.array(after.input[2]).itemsize}"
    return None if support()["groups"].get(node.op_type, {}).get(width) == "works" else "QNN has no integer form of it"


def _fold(edit: _Editor, source: NodeProto) -> str:
    data, scale, zero = map(edit.array, source.input)
    shape = [1] * data.ndim
    if scale.size > 1:
        shape[source.attribute[0].i] = -1
    return edit.constant((data.astype(F32) - zero.astype(F32).reshape(shape)) * scale.reshape(shape), source.name)


def _run_in_float(edit: _Editor, node: NodeProto) -> None:
    """A Max that changes nothing parts it from its dequantize. Otherwise QNN would take it for a group, and ONNX
    Runtime would quantize its weights."""
    for place, name in enumerate(node.input):
        if (source := edit.dequantizer(name)) and source.input[0] in edit.stored:
            node.input[place] = _fold(edit, source)
    places = [place for place, name in enumerate(node.input) if edit.dequantizer(name)]
    could_be_group = edit.quantizer(node) and len(places) == len(_data_inputs(node))
    if places and (could_be_group or node.op_type in _WITH_WEIGHTS):
        lowest = edit.constant(np.array(-LARGEST_HALF, F32), node.name)
        node.input[places[0]] = edit.insert(node, "Max", node.input[places[0]], lowest)


def _fit_group(edit: _Editor, node: NodeProto, after: NodeProto) -> None:
    scale, zero = map(edit.array, after.input[1:])
    fixed = _FIXED_AT_16_BITS.get(node.op_type) if zero.dtype == U16 else None
    if node.op_type == "Softmax" and zero:
        fixed = (1 / (np.iinfo(zero.dtype).max + 1), 0)
    if fixed and fixed != (float(scale), int(zero)):
        edit.regrid(
            after,
            edit.constant(np.asarray(fixed[0], F32), node.name),
            edit.constant(np.asarray(fixed[1], zero.dtype), node.name),
        )
    for place, name in enumerate(_data_inputs(node)):
        source = edit.dequantizer(name)
        if source is None or source.input[0] not in edit.stored or edit.array(source.input[2]).dtype.kind == "u":
            continue
        if node.op_type in _WITH_WEIGHTS and place == 1:
            _pack_four_bits(edit, node, source)
        elif edit.array(source.input[2]).itemsize <= 2:  # A constant among activations has their sign.
            for number in (0, 2):
                source.input[number] = edit.constant(
                    ops.flip_sign(constant(edit.array(source.input[number]))).array, source.name
                )


def _pack_four_bits(edit: _Editor, node: NodeProto, source: NodeProto) -> None:
    data, scale, zero = map(edit.array, source.input)
    fits = data.dtype == I8 and scale.size > 1 and not zero.any() and data.min() >= -8 and data.max() <= 7
    if fits and support()["groups"][node.op_type].get("i4") == "works":
        source.input[0], source.input[2] = (edit.constant(x.astype(ml_dtypes.int4), source.name) for x in (data, zero))


def settle_groups(model: ModelProto) -> dict[str, str | None]:
    """Makes each group one that QNN takes, or plainly none. Gives each node that reads a quantized tensor, and why it
    runs in float if it does."""
    _separate_clips(_Editor(model))
    edit, found = _Editor(model), {}
    for node in edit.graph.node:
        if node.op_type not in (_Q, _DQ) and any(map(edit.dequantizer, node.input)):
            found[node.name] = reason = _why_in_float(edit, node)
            if reason:
                _run_in_float(edit, node)
            elif after := edit.quantizer(node):
                _fit_group(edit, node, after)
    edit.finish()
    return found


def float_nodes(model: ModelProto, routes: Mapping[str, str | None]) -> Iterator[str]:
    """Those that compute in float, given what `settle_groups` found."""
    graph = model.graph
    floats = {x.name for x in graph.input if x.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)}
    for node in graph.node:
        is_cast = node.op_type == "Cast"
        if node.op_type == _DQ or (is_cast and node.attribute[0].i == TensorProto.FLOAT):
            floats.update(node.output)
        elif node.op_type != _Q and not is_cast and not floats.isdisjoint(node.input):
            floats.update(() if node.op_type in _GIVING_NO_FLOAT else node.output)
            if routes.get(node.name, "not a group"):
                yield node.name
