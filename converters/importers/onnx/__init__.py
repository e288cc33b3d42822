"""ONNX as a source."""

from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Final

from onnx import ModelProto, TensorProto

from converters.diagnostics import Code, Diagnostic, warning
from converters.importers.onnx.bfloat16 import uses_bfloat16
from converters.importers.onnx.cutting import cut_model
from converters.importers.onnx.loading import count_operators, declared_inputs, load_model, stored_tensors
from converters.importers.onnx.ordering import main_order, name_of, names_read_by
from converters.importers.onnx.quantizer import quantize_int8
from converters.importers.onnx.runtimes import ModelFile, references_for
from converters.importers.onnx.tensors import WeightFiles, external_sizes
from converters.importers.onnx.walker import import_model
from converters.importers.source import Cut, SourceNode
from converters.ir import Array, Graph, TensorType, Value
from converters.isolation import isolated


class OnnxSource:
    format: Final = "onnx"
    upgrades = ()

    def __init__(self, path: Path, *cuts: Cut) -> None:
        self._file = ModelFile(path.absolute(), tuple(filter(None, cuts)))
        self._weights = WeightFiles(path)
        self._model = model = load_model(self._weights)
        for cut in self._file.cuts:
            cut_model(model, cut)
        self.values: Mapping[str, Value] = {}
        self.operators = count_operators(model)
        self.inputs = declared_inputs(model)
        self.outputs = [output.name for output in model.graph.output]
        self.has_bfloat16 = uses_bfloat16(model)
        edges = *model.graph.input, *model.graph.output
        self.bfloat16_edges: Container[str] = {
            x.name for x in edges if x.type.tensor_type.elem_type == TensorProto.BFLOAT16
        }
        self.references = references_for(self._file, model, self.has_bfloat16)

    @cached_property
    def nodes(self) -> Sequence[SourceNode]:
        nodes = self._model.graph.node
        return [
            SourceNode(
                name_of(nodes[n], n), nodes[n].op_type, names_read_by(nodes[n]), [x for x in nodes[n].output if x]
            )
            for n in main_order(self._model.graph)
        ]

    def part(self, cut: Cut) -> "OnnxSource":
        return OnnxSource(self._file.path, *self._file.cuts, cut)

    def release_pages(self) -> None:
        self._weights.release_pages()

    def load(self) -> ModelProto:
        return self._file.load(weights=True)

    def save(self, path: Path) -> bool:
        if sum(external_sizes(stored_tensors(self._model))) + self._model.ByteSize() >= 2**31:
            return False
        data = self.load().SerializeToString()
        path.unlink(missing_ok=True)  # It may be this very model, whose weights are mapped.
        path.write_bytes(data)
        return True

    def quantize(self, destination: Path, samples: Sequence[Mapping[str, Array]]) -> None:
        isolated(quantize_int8, self._file, destination, samples)

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        graph, found, values = import_model(self._model, self._weights, types)
        self.values = self.values or values  # Verifying open dimensions imports again.
        if self.has_bfloat16:
            message = "bfloat16 tensors are float32 in the artifact, rounded at the model's casts and outputs."
            found.append(warning(Code.NARROWED_TYPE, message, "That costs memory, not precision."))
        return graph, found
