"""The runtimes that say what an ONNX model computes. They get the file itself wherever they take it."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from converters.importers.onnx.bfloat16 import as_float32
from converters.importers.onnx.cutting import cut_model
from converters.importers.onnx.loading import OLDEST_OPSET, all_graphs, domain_of
from converters.importers.onnx.ordering import main_order
from converters.importers.onnx.saturation import INTEGER_PRODUCTS, with_unsigned_weights
from converters.importers.reference import Reference
from converters.importers.source import Cut
from converters.ir import Array
from converters.isolation import isolated


@dataclass(frozen=True)
class ModelFile:
    path: Path
    cuts: tuple[Cut, ...]  # One after the other.

    def load(self, weights: bool) -> onnx.ModelProto:
        model = onnx.load(self.path, format="protobuf", load_external_data=False)
        for cut in self.cuts:
            cut_model(model, cut)
        if weights:
            onnx.load_external_data_for_model(model, str(self.path.parent))
        return model


def references_for(file: ModelFile, model: onnx.ModelProto, has_bfloat16: bool) -> list[Reference]:
    as_it_is = not (file.cuts or has_bfloat16 or any(node.op_type in INTEGER_PRODUCTS for node in model.graph.node))
    caveat = ", in float32 with the model's casts to bfloat16: it has no kernels for that type" * has_bfloat16
    return [
        Reference(
            f"ONNX Runtime {version('onnxruntime')}{caveat}",
            lambda inputs: isolated(_run_onnx_runtime, file, as_it_is, has_bfloat16, inputs),
        ),
        Reference(f"ONNX reference evaluator {version('onnx')}", lambda inputs: isolated(_run_evaluator, file, inputs)),
    ]


def _run_onnx_runtime(
    file: ModelFile, as_it_is: bool, has_bfloat16: bool, inputs: Mapping[str, Array]
) -> dict[str, Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its graph optimizations change the results of quantized models.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4

    def run(source: str | bytes) -> dict[str, Array]:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))

    refusal = None
    if as_it_is:
        try:
            return run(str(file.path))
        except Exception as failure:  # Perhaps only over what the file says of its shapes.
            refusal = failure
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.path.parent))
    try:
        model = _tidied(file.load(weights=False))
        if has_bfloat16:
            as_float32(model)
        with_unsigned_weights(model)
        return run(model.SerializeToString())
    except Exception as failure:
        raise refusal or failure from None


def _tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same computation, with its nodes in order, and without the shape annotations that old files get wrong."""
    for graph in all_graphs(model):
        for info in (*graph.value_info, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    graph = model.graph
    ordered = [graph.node[index] for index in main_order(graph)]
    graph.node.extend(ordered)
    del graph.node[: len(graph.node) - len(ordered)]
    for entry in model.opset_import:
        if not domain_of(
            entry.domain
        ):  # Its kernels start there. `load_model` takes older ones only if they mean the same.
            entry.version = max(entry.version, OLDEST_OPSET)
    return model


def _run_evaluator(file: ModelFile, inputs: Mapping[str, Array]) -> dict[str, Array]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(_tidied(file.load(weights=True)))
    results = evaluator.run(None, dict(inputs))
    return {name: np.asarray(result) for name, result in zip(evaluator.output_names, results, strict=True)}
