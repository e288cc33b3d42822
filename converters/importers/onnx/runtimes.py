"""The runtimes that say what an ONNX model computes."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from converters.importers.onnx.saturation import INTEGER_PRODUCTS, with_unsigned_weights
from converters.importers.source import Reference
from converters.ir import Array
from converters.isolation import isolated


def references_for(path: Path, model: onnx.ModelProto) -> list[Reference]:
    has_integer_products = any(node.op_type in INTEGER_PRODUCTS for node in model.graph.node)
    return [
        Reference(
            f"ONNX Runtime {version('onnxruntime')}",
            lambda inputs: isolated(_run_onnx_runtime, path, has_integer_products, inputs),
        ),
        Reference(f"ONNX reference evaluator {version('onnx')}", lambda inputs: isolated(_run_evaluator, path, inputs)),
    ]


def _run_onnx_runtime(path: Path, has_integer_products: bool, inputs: Mapping[str, Array]) -> dict[str, Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its graph optimizations change the results of quantized models.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    source: str | bytes = str(path)
    if has_integer_products:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if with_unsigned_weights(model):
            source = model.SerializeToString()
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def _run_evaluator(path: Path, inputs: Mapping[str, Array]) -> dict[str, Array]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(path, format="protobuf"))
    results = evaluator.run(None, dict(inputs))
    return {name: np.asarray(result) for name, result in zip(evaluator.output_names, results, strict=True)}
