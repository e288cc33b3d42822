"""The runtimes that say what an ONNX model computes."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np

from converters.importers.source import Reference
from converters.ir import Array
from converters.isolation import isolated


def references_for(path: Path) -> list[Reference]:
    return [
        Reference(f"ONNX Runtime {version('onnxruntime')}", lambda inputs: isolated(_run_onnx_runtime, path, inputs)),
        Reference(f"ONNX reference evaluator {version('onnx')}", lambda inputs: isolated(_run_evaluator, path, inputs)),
    ]


def _run_onnx_runtime(path: Path, inputs: Mapping[str, Array]) -> dict[str, Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its graph optimizations change the results of quantized models.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without this, its uint8 by int8 kernels saturate on x86 processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def _run_evaluator(path: Path, inputs: Mapping[str, Array]) -> dict[str, Array]:
    import onnx
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(path, format="protobuf"))
    results = evaluator.run(None, dict(inputs))
    return {name: np.asarray(result) for name, result in zip(evaluator.output_names, results, strict=True)}
