"""An ONNX file, opened."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from onnx import NodeProto, TensorProto, helper

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error
from converters.engines.isolation import EngineError, auxiliary_process
from converters.engines.onnx.runtimes import references_for
from converters.engines.reference import Reference
from converters.formats.model_config import OPERATOR_FUNCTIONS
from converters.formats.onnx.bfloat16 import uses_bfloat16
from converters.formats.onnx.caches import has_windowed_caches, keep_whole_caches
from converters.formats.onnx.cutting import cut_model, fix_inputs, unchain
from converters.formats.onnx.file import OnnxFile
from converters.formats.onnx.functions import add_functions, parsed_functions
from converters.formats.onnx.loading import count_operators, load_model, stored_tensors
from converters.formats.onnx.noise import take_noise
from converters.formats.onnx.ordering import main_order, names_read_by, node_names
from converters.formats.onnx.tensors import WeightFiles, external_sizes
from converters.importers.onnx.cuts import apply_cut
from converters.importers.onnx.interface import declared_inputs
from converters.importers.onnx.schemas import type_proto
from converters.importers.onnx.walker import import_model, role_of
from converters.importers.source import Cut, FileSource, LayeredSource, SourceNode, bfloat16_notice, computed_name
from converters.ir import Array, Graph, TensorType, Value, parameter
from converters.ir.rewrite import in_every_region
from converters.ir.types import F16
from converters.passes.half_statistics import widen_half_statistics
from converters.report import QuantizationForm

# How the names of each form's operators start.
_FORMS: dict[QuantizationForm, tuple[str, ...]] = {
    "qdq": ("QuantizeLinear",),
    "qoperator": ("QLinear", "QGemm"),
    "dynamic": ("DynamicQuantize",),
    "integer": ("ConvInteger", "MatMulInteger"),
    "weights": ("DequantizeLinear", "MatMulNBits", "GatherBlockQuantized"),
}


class OnnxSource(LayeredSource, FileSource):
    suffix = ".onnx"
    onnx_file: OnnxFile

    def __init__(self, file: OnnxFile, cut: Cut | None = None) -> None:
        self._weights = WeightFiles(file.path)
        self._model = model = load_model(self._weights)
        for edit in file.edits:
            edit(model)
        self.onnx_file = file.edited(partial(cut_model, cut=apply_cut(model, cut))) if cut else file
        self._values: Mapping[str, Value] = {}
        self.operators = count_operators(model)
        self.inputs = declared_inputs(model)
        self.outputs = [output.name for output in model.graph.output]
        self.has_bfloat16 = uses_bfloat16(model)
        edges = *model.graph.input, *model.graph.output
        self.bfloat16_edges = {x.name for x in edges if x.type.tensor_type.elem_type == TensorProto.BFLOAT16}
        self.references = references_for(self.onnx_file, model, self.has_bfloat16)

    @cached_property
    def nodes(self) -> Sequence[SourceNode]:
        found, names = [], node_names(self._model.graph.node)
        for index in main_order(self._model.graph):
            node = self._model.graph.node[index]
            gives = [name for name in node.output if name]
            found.append(SourceNode(names[index], node.op_type, names_read_by(node), gives, role_of(node)))
        return found

    @property
    def values(self) -> Mapping[str, Value]:
        return self._values

    def part(self, cut: Cut) -> "OnnxSource":
        return OnnxSource(self.onnx_file, cut)

    def unchained(self, names: Sequence[str]) -> "OnnxSource":
        inputs = [helper.make_value_info(name, type_proto(self._values[name].type)) for name in names]
        renamed = {name: computed_name(name) for name in names}
        return OnnxSource(self.onnx_file.edited(partial(unchain, inputs=inputs, renamed=renamed)))

    def with_fixed_inputs(self, values: Mapping[str, Array]) -> "OnnxSource":
        return OnnxSource(self.onnx_file.edited(partial(fix_inputs, values=values)))

    def with_whole_caches(self) -> "OnnxSource":
        return OnnxSource(self.onnx_file.edited(keep_whole_caches)) if has_windowed_caches(self._model) else self

    def references_with_noise(self, inputs: Mapping[str, str]) -> Sequence[Reference]:
        results = {node.name: self._values[node.gives[0]] for node in self.nodes if node.name in inputs}
        if hidden := [name for name in inputs if name not in results]:
            refusal = NodeError(
                "its result is random, which is not supported inside a function", "Inline the function."
            )
            raise ConversionError(*(refusal.at(name, "Node") for name in hidden))
        draws = {name: (inputs[name], helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in results.items()}
        return references_for(self.onnx_file.edited(partial(take_noise, draws=draws)), self._model, self.has_bfloat16)

    def may_be_empty(self, input: str) -> bool:
        def appends(node: NodeProto) -> bool:
            if node.op_type == "Concat":
                return input != node.input[-1]
            return node.op_type.endswith("Attention") and input not in node.input[:3]

        readers = [x for x in self._model.graph.node if input in names_read_by(x) and x.op_type != "Shape"]
        return bool(readers) and all(map(appends, readers))

    def quantization_forms(self) -> list[QuantizationForm]:
        names = [name.removeprefix("com.microsoft.") for name in self.operators]
        return [form for form, stems in _FORMS.items() if any(name.startswith(stems) for name in names)]

    def release_pages(self) -> None:
        self._weights.release_pages()

    def save(self, path: Path) -> bool:
        if sum(external_sizes(stored_tensors(self._model))) + self._model.ByteSize() >= 2**31:
            return False
        data = self.onnx_file.load(weights=True).SerializeToString()
        path.write_bytes(data)
        return True

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        earlier, imported = self._values, self.import_from({name: parameter(type) for name, type in types.items()})
        self._values = earlier or self._values  # The quantizer's export imports again, with other dimensions open.
        return imported

    def import_from(self, inputs: Mapping[str, Value], prefix: str = "") -> tuple[Graph | None, list[Diagnostic]]:
        graph, found, self._values = import_model(self._model, self._weights, inputs, prefix)
        if graph is not None and any(op.dtype == F16 for op in graph.all_ops):
            graph = in_every_region(widen_half_statistics, graph)
        if self.has_bfloat16:
            found.append(bfloat16_notice())
        return graph, found


def _functions_in(path: Path) -> list[bytes]:
    try:
        return auxiliary_process(parsed_functions, path.read_text(encoding="utf-8-sig"))
    except (EngineError, UnicodeDecodeError) as failure:
        hint = 'Write each as <domain: "NAME", opset_import: ["": 18]> Operator (X) => (Y) { Y = Relu(X) }.'
        message = f"{path.name} can't be used: {str(failure)[:400].rstrip('.')}."
        raise ConversionError(error(Code.SYNTAX_ERROR, message, hint)) from None


def open_onnx(path: Path, cut: Cut | None = None) -> OnnxSource:
    file = OnnxFile(path.absolute())
    if (functions := path.parent / OPERATOR_FUNCTIONS).is_file():
        file = file.edited(partial(add_functions, functions=_functions_in(functions)))
    return OnnxSource(file, cut)
