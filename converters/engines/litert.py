"""Runs a TFLite model on LiteRT's interpreter, whose reference kernels define what the model computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from converters.engines.isolation import EngineError, engine_process
from converters.engines.reference import Arrays, Reference, RuntimeFault
from converters.formats.tflite import editing
from converters.formats.tflite.loading import (
    DETECTION,
    Model,
    Operator,
    Subgraph,
    custom_options,
    operator_name,
    text_of,
)
from converters.formats.tflite.tensors import blocks_of
from converters.ir import Array

Places = Mapping[str, int]  # Tensor indices in the main subgraph, by name.

_PLAIN, _OPTIMIZED = "BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
_QUANTIZED = (TensorType.INT8, TensorType.UINT8, TensorType.INT16)


@dataclass(frozen=True)
class Litert:
    """Runs a model's main subgraph. A variable is among both its inputs and its outputs."""

    model: Model
    inputs: Places
    outputs: Places
    path: Path | None  # A file with the same main subgraph, if there is one.

    def references(self) -> list[Reference]:
        name, mended = f"LiteRT {version('ai-edge-litert')}", ", with DIV in float" if self._divides_badly else ""
        plain = Reference(f"{name}, reference kernels{mended}", partial(self._run, _PLAIN), self._faults())
        optimized = Reference(f"{name}, optimized kernels{mended}", partial(self._run, _OPTIMIZED))
        return [optimized] if self._lacks_reference_kernels else [plain, optimized]

    def why_refused(self) -> str | None:
        try:
            engine_process(_run, self._file()[0], _OPTIMIZED if self._lacks_reference_kernels else _PLAIN, {}, {}, [])
        except EngineError as failure:
            return str(failure)[:300]
        return None

    @property
    def runs_as_it_is(self) -> bool:
        """True if the reference kernels run the model's operators, and their results need no mending."""
        has_detection = any(operator_name(self.model, x) == DETECTION for x in self.model.subgraphs[0].operators)
        return not (self._lacks_reference_kernels or self._divides_badly or has_detection)

    @property
    def _lacks_reference_kernels(self) -> bool:
        """True if the model has block-quantized weights, for whose dense layers LiteRT has no reference kernel."""
        return any(blocks_of(tensor) is not None for graph in self.model.subgraphs for tensor in graph.tensors)

    def _faults(self) -> list[RuntimeFault]:
        main = self.model.subgraphs[0]
        what, source = "its window lacks the last channel", "LocalResponseNormalization in reference_ops.h"
        nodes = (x for x in main.operators if operator_name(self.model, x) == "LOCAL_RESPONSE_NORMALIZATION")
        return [RuntimeFault(text_of(main.tensors[x].name), what, source) for node in nodes for x in node.outputs]

    def _is_quantized_division(self, subgraph: Subgraph, operator: Operator) -> bool:
        """True for a quantized DIV. For a small dividend, all of LiteRT's kernels shift an int32 by over 31 bits, and
        give garbage.
        """
        is_quantized = any(subgraph.tensors[x].type in _QUANTIZED for x in operator.outputs)
        return is_quantized and operator_name(self.model, operator) == "DIV"

    @property
    def _divides_badly(self) -> bool:
        return any(self._is_quantized_division(graph, x) for graph in self.model.subgraphs for x in graph.operators)

    def _file(self) -> tuple[Path | bytes, Places]:
        """Returns the file to run, and the index of each of its tensors by name."""
        if self.path and not self._divides_badly:
            return self.path, _places(self.model)
        model = editing.pruned(editing.through_float(self.model, self._is_quantized_division))
        if (content := editing.serialized(model)) is None:
            raise EngineError("a part of a TFLite model can be run only if it is under 2 GB.")
        return content, _places(model)

    def _run(self, kernels: str, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        (file, places), tensors = self._file(), self.model.subgraphs[0].tensors
        inputs, outputs = (
            {name: places[text_of(tensors[index].name)] for name, index in side.items()}
            for side in (self.inputs, self.outputs)
        )
        results = engine_process(_run, file, kernels, inputs, outputs, samples)
        for arrays in results:
            self._clear_unused_detections(arrays)
        return results

    def _clear_unused_detections(self, arrays: dict[str, Array]) -> None:
        """Zeroes the rows past the number of detections, where LiteRT leaves whatever its memory held."""
        names = {index: name for name, index in self.outputs.items()}
        for node in self.model.subgraphs[0].operators:
            if operator_name(self.model, node) == DETECTION and node.outputs[-1] in names:
                options = custom_options(node)
                each = 1 if options.get("use_regular_nms") else options["max_classes_per_detection"]
                used = int(arrays[names[node.outputs[-1]]].item()) * each
                for index in names.keys() & node.outputs[:-1]:
                    arrays[names[index]][:, used:] = 0


def _places(model: Model) -> Places:
    return {text_of(tensor.name): index for index, tensor in enumerate(model.subgraphs[0].tensors)}


def _run(
    file: Path | bytes, kernels: str, inputs: Places, outputs: Places, samples: Sequence[Arrays]
) -> list[dict[str, Array]]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = file.read_bytes() if isinstance(file, Path) else file
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType[kernels])
    if not samples:  # The caller only asks whether LiteRT accepts the model.
        interpreter.allocate_tensors()
    return [_invoke(interpreter, inputs, outputs, sample) for sample in samples]


def _invoke(
    interpreter: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], sample: Arrays
) -> dict[str, Array]:
    for name, index in inputs.items():
        if shape := sample[name].shape:
            interpreter.resize_tensor_input(index, shape)
    interpreter.allocate_tensors()
    for name, index in inputs.items():
        interpreter.set_tensor(index, np.array(sample[name], order="C"))
    interpreter.invoke()
    return {name: np.asarray(interpreter.get_tensor(index)) for name, index in outputs.items()}


@dataclass(frozen=True)
class Signature:
    """One signature of a file. Its tensors are by our names, each with its name there or, without a key, its index."""

    path: Path
    key: str | None
    inputs: Mapping[str, str | int]
    outputs: Mapping[str, str | int]


def run_in_order(calls: Sequence[tuple[Signature, Arrays]]) -> list[dict[str, Array]]:
    """Makes the calls on one interpreter, which keeps the file's resource variables. Raises EngineError."""
    return engine_process(_run_in_order, calls)


def _run_in_order(calls: Sequence[tuple[Signature, Arrays]]) -> list[dict[str, Array]]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = calls[0][0].path.read_bytes()
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType[_PLAIN])
    results = []
    for signature, sample in calls:
        if signature.key is None:
            results.append(_invoke(interpreter, signature.inputs, signature.outputs, sample))
        else:
            arrays = {str(own): np.array(sample[name], order="C") for name, own in signature.inputs.items()}
            given = interpreter.get_signature_runner(signature.key)(**arrays)
            results.append({name: np.array(given[own]) for name, own in signature.outputs.items()})
    return results
