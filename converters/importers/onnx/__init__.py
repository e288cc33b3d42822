"""ONNX as a source."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

from converters.diagnostics import Diagnostic
from converters.importers.onnx.loading import count_operators, declared_inputs, load_model
from converters.importers.onnx.quantizer import quantize_int8
from converters.importers.onnx.runtimes import references_for
from converters.importers.onnx.walker import import_model
from converters.ir import Array, Graph, TensorType
from converters.isolation import isolated


class OnnxSource:
    format: Final = "onnx"
    upgrades = ()

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._model = load_model(path)
        self.operators = count_operators(self._model)
        self.inputs = declared_inputs(self._model)
        self.outputs = [output.name for output in self._model.graph.output]
        self.references = references_for(self._path, self._model)

    def quantize(self, destination: Path, samples: Sequence[Mapping[str, Array]]) -> None:
        isolated(quantize_int8, self._path, destination, samples)

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        return import_model(self._model, self._path.parent, types)
