"""ONNX as a source."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Final

from onnx import TensorProto

from converters.diagnostics import Code, Diagnostic, warning
from converters.importers.onnx.bfloat16 import uses_bfloat16
from converters.importers.onnx.cutting import cut_model
from converters.importers.onnx.loading import count_operators, declared_inputs, load_model
from converters.importers.onnx.quantizer import quantize_int8
from converters.importers.onnx.runtimes import ModelFile, references_for
from converters.importers.onnx.walker import import_model
from converters.importers.source import Cut
from converters.ir import Array, Graph, TensorType
from converters.isolation import isolated


class OnnxSource:
    format: Final = "onnx"
    upgrades = ()

    def __init__(self, path: Path, cut: Cut) -> None:
        self._file = ModelFile(path.absolute(), cut)
        self._model = model = load_model(path)
        if cut:
            cut_model(model, cut)
        self.operators = count_operators(model)
        self.inputs = declared_inputs(model)
        self.outputs = [output.name for output in model.graph.output]
        self.has_bfloat16 = uses_bfloat16(model)
        edges = *model.graph.input, *model.graph.output
        self.bfloat16_edges: Container[str] = {
            x.name for x in edges if x.type.tensor_type.elem_type == TensorProto.BFLOAT16
        }
        self.references = references_for(self._file, model, self.has_bfloat16)

    def quantize(self, destination: Path, samples: Sequence[Mapping[str, Array]]) -> None:
        isolated(quantize_int8, self._file, destination, samples)

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        graph, found = import_model(self._model, self._file.path.parent, types)
        if self.has_bfloat16:
            message = "bfloat16 tensors are float32 in the artifact, rounded at the model's casts and outputs."
            found.append(warning(Code.NARROWED_TYPE, message, "That costs memory, not precision."))
        return graph, found
