"""Opens a TFLite file."""

import mmap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError, error
from converters.engines.litert import Litert, Signature
from converters.formats.tflite import editing, metadata
from converters.formats.tflite.file import TfliteFile
from converters.formats.tflite.loading import (
    OMITTED,
    Model,
    Subgraph,
    damaged,
    load_model,
    map_file,
    operator_name,
    text_of,
)
from converters.formats.tflite.tensors import dtype_of, grid_of
from converters.formats.tflite.variables import with_explicit_variables
from converters.importers.signature import DeclaredInput
from converters.importers.source import Cut, FileSource, LayeredSource, SourceNode, computed_name, require_tensors
from converters.importers.tflite.walker import SubgraphWalker, origin_of
from converters.ir import Array, Graph, TensorType, Value
from converters.ir.types import TypeRuleError
from converters.options import ALL_SIGNATURES, suggestion
from converters.passes.state import StatePair
from converters.report import QuantizationForm

# The keys are custom operators.
_COMPILERS = {"ethos-u": "Vela", "DISPATCH_OP": "LiteRT", "edgetpu-custom-op": "The Edge TPU compiler"}


class TfliteSource(LayeredSource, FileSource):
    """A TFLite model.

    A resource variable, or a recurrent layer's state, is one more input, and its next value one more output.
    """

    suffix = ".tflite"
    tflite_file: TfliteFile
    # Reads the metadata's mean and deviation by input. Only `preprocess` calls it, so damage there harms no other job.
    read_normalizations: Callable[[], dict[str, tuple[list[float], list[float]]]] = dict

    def __init__(self, model: Model, data: mmap.mmap, path: Path | None = None) -> None:
        """Wraps a model. `path` is its file, if that has the same main subgraph."""
        self._model, self._data = model, data
        self._main = main = model.subgraphs[0]
        self._names = [text_of(tensor.name) for tensor in main.tensors]
        state = {self._names[x]: x for one in main.operators for x in editing.variables_of(main, one)}
        next_state = {editing.next_state_name(name): x for name, x in state.items()}
        self._places = {name: index for index, name in enumerate(self._names)} | next_state
        self._inputs = {self._names[x]: x for x in main.inputs} | state
        self._outputs = {self._names[x]: x for x in main.outputs} | next_state
        self._values: Mapping[str, Value] = {}
        self._forms: list[QuantizationForm] = []
        self.inputs, self.outputs = self._declared_inputs(), list(self._outputs)
        self.operators = Counter(operator_name(model, one) for graph in model.subgraphs for one in graph.operators)
        self._litert = Litert(model, self._inputs, self._outputs, path)
        self.references = self._litert.references()
        self.tflite_file = TfliteFile(model, [origin_of(model, main, one) for one in main.operators])

    def _declared_inputs(self) -> list[DeclaredInput]:
        declared, refused = [], []
        for name, index in self._inputs.items():
            tensor = self._main.tensors[index]
            dims = tuple(None if size < 0 else size for size in tensor.shapeSignature or tensor.shape)
            try:
                declared.append(DeclaredInput(name, dtype_of(tensor.type), dims))
            except NodeError as refusal:
                refused.append(refusal.at(name, "Input"))
        if refused:
            raise ConversionError(*refused)
        return declared

    @cached_property
    def _litert_refusal(self) -> str | None:
        reason = self._litert.why_refused()
        return reason and f"LiteRT refuses the model: {reason}"

    @cached_property
    def nodes(self) -> Sequence[SourceNode]:
        found = []
        for operator, (name, op, role) in zip(self._main.operators, self.tflite_file.origins, strict=True):
            state = [editing.next_state_name(self._names[x]) for x in editing.variables_of(self._main, operator)]
            reads = [self._names[x] for x in operator.inputs if x != OMITTED]
            found.append(SourceNode(name, op, reads, [*(self._names[x] for x in operator.outputs), *state], role))
        return found

    @property
    def values(self) -> Mapping[str, Value]:
        return self._values

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        return self._import(types, is_exact=True)

    def import_with_grids(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        return self._import(types, is_exact=False)

    def _import(self, types: Mapping[str, TensorType], is_exact: bool) -> tuple[Graph | None, list[Diagnostic]]:
        if not self._outputs:
            raise damaged("it has no output")
        walker = SubgraphWalker(self._model, lambda: self._litert_refusal, is_exact, self.quick_forms)
        graph, found, values = walker.graph({name: types[name] for name in self._inputs}, self._inputs, self._outputs)
        self._values, self._forms = self._values or values, sorted(walker.forms)
        return graph, found

    def stated_preprocessing(self, input: str) -> dict[str, Any]:
        mean, std = self.read_normalizations().get(input, (None, None))
        return {"mean": [x / 255 for x in mean], "std": [x / 255 for x in std]} if mean and std else {}

    def input_grid(self, input: str) -> tuple[float, int] | None:
        with suppress(NodeError, TypeRuleError):  # The import names the fault.
            if grid := grid_of(self._main.tensors[self._inputs[input]]):
                return grid.scale, grid.zero
        return None

    def quantization_forms(self) -> list[QuantizationForm]:
        return self._forms

    def part(self, cut: Cut) -> "TfliteSource":
        require_tensors(cut, self._places)
        shapes = {self._places[x]: _signature_of(cut.types[x]) if x in cut.types else None for x in cut.inputs}
        outputs = [self._places[name] for name in cut.outputs or self._outputs]
        part = self._edited(editing.cut_model(self._model, shapes, outputs))
        cut.require_all_read([one.name for one in part.inputs])
        return part

    def unchained(self, names: Sequence[str]) -> "TfliteSource":
        shapes = {self._places[name]: _signature_of(self._values[name].type) for name in names}
        new_names = {self._places[name]: computed_name(name) for name in names}
        return self._edited(editing.unchain(self._model, shapes, new_names))

    def with_fixed_inputs(self, values: Mapping[str, Array]) -> "TfliteSource":
        for name in (name for name in values if self._main.tensors[self._inputs[name]].isVariable):
            message = f'Option "fixed_inputs": "{name}" is state, which its layer changes.'
            raise ConversionError(error(Code.INVALID_OPTION, message, "Pass it in each call."))
        return self._edited(editing.fix_inputs(self._model, {self._inputs[k]: x for k, x in values.items()}))

    def _edited(self, model: Model) -> "TfliteSource":
        source = TfliteSource(model, self._data)
        source.quick_forms, source.read_normalizations = self.quick_forms, self.read_normalizations
        source.class_names, source.variables = self.class_names, self.variables
        return source

    def as_signature(self, path: Path, subgraph: Subgraph, signature: Any) -> Signature | None:
        """Describes the file's own subgraph, unless LiteRT would keep a recurrent layer's state in it too."""
        if any(editing.variables_of(subgraph, one) for one in subgraph.operators) or not self._litert.runs_as_it_is:
            return None

        def side(indices: Sequence[int], listed: Sequence[Any] | None) -> dict[str, str | int]:
            names = {x: x for x in indices} if listed is None else {x.tensorIndex: text_of(x.name) for x in listed}
            return {self._names[x]: names[x] for x in indices if x in names}

        inputs = side(subgraph.inputs, signature and signature.inputs)
        outputs = side(subgraph.outputs, signature and signature.outputs)
        return Signature(path, signature and text_of(signature.signatureKey), inputs, outputs)

    def release_pages(self) -> None:
        self._data.madvise(mmap.MADV_DONTNEED)

    def save(self, path: Path) -> bool:
        return self.tflite_file.save(path)


def _signature_of(type: TensorType) -> list[int]:
    """Returns the shape with -1 for each open dimension."""
    return [size if isinstance(size, int) else -1 for size in type.shape]


def _signature(model: Model, wanted: str | None) -> Any:
    """Finds a signature by its key. The default is that of the main subgraph, if it has one."""
    by_key = {text_of(one.signatureKey): one for one in model.signatureDefs}
    if wanted == ALL_SIGNATURES and len(by_key) <= 1:
        return next(iter(by_key.values()), None)
    if wanted is None:
        return next((one for one in by_key.values() if one.subgraphIndex == 0), None)
    if wanted not in by_key:
        message = f'Option "signature": the model has no signature "{wanted}".'
        raise ConversionError(error(Code.INVALID_OPTION, message, suggestion(wanted, by_key)))
    return by_key[wanted]


def open_tflite(path: Path, cut: Cut | None = None) -> TfliteSource:
    cut, model = cut or Cut(), load_model(data := map_file(path))
    for code in model.operatorCodes:
        if compiler := _COMPILERS.get(text_of(code.customCode)):
            message = f"{compiler} has compiled this TFLite model: its layers are now NPU commands."
            raise ConversionError(
                error(Code.UNSUPPORTED_FORMAT, message, "Send the .tflite file from before that step.")
            )
    signature = _signature(model, cut.signature)
    is_main = (index := signature.subgraphIndex if signature else 0) == 0
    edited, variables = with_explicit_variables(editing.with_builtin_transposed_convolutions(model), index)
    source = TfliteSource(
        editing.entered_at(edited, signature), data, path.absolute() if is_main and edited is model else None
    )
    source.variables = [StatePair(editing.next_state_name(name), name, x) for name, x in variables.items()]
    source.signature = source.as_signature(path.absolute(), model.subgraphs[index], signature)
    source.signature_keys = [text_of(one.signatureKey) for one in model.signatureDefs]
    if is_main:
        source.read_normalizations = partial(metadata.normalizations, model, [one.name for one in source.inputs])
        source.class_names = metadata.class_names(model, path)
    return source.part(cut) if cut.inputs or cut.outputs else source
