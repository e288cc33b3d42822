"""Finds and changes the quantize and dequantize nodes of a written model."""

from collections import defaultdict

from onnx import ModelProto, NodeProto, helper, numpy_helper

from converters.ir import Array
from converters.targets.onnx.nodes import Names

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


class Editor:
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
        self.producer[node.output[0]] = node
        return str(node.output[0])

    def regrid(self, reader: NodeProto, scale: str, zero: str) -> None:
        """Puts what the node reads on a grid."""
        reader.input[0] = self.insert(
            reader, DEQUANTIZE, self.insert(reader, QUANTIZE, reader.input[0], scale, zero), scale, zero
        )

    def dequantizer(self, name: str) -> NodeProto | None:
        node = self.producer.get(name)
        return node if node is not None and node.op_type == DEQUANTIZE else None

    def quantizer(self, node: NodeProto) -> NodeProto | None:
        readers = self.readers[node.output[0]]
        is_alone = len(readers) == 1 and node.output[0] not in self.outputs
        return readers[0] if is_alone and readers[0].op_type == QUANTIZE else None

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
