"""The runtimes that say what an ONNX model computes. They get the file itself wherever they take it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper

from converters.engines.isolation import EngineError, engine_process
from converters.engines.onnx.known_faults import faults_of_evaluator, faults_of_onnx_runtime
from converters.engines.onnx.saturation import INTEGER_PRODUCTS, with_unsigned_weights, without_wrapping_sums
from converters.engines.reference import Arrays, Call, Reference, Result
from converters.engines.sessions import Remote, kept_open
from converters.formats.onnx.bfloat16 import as_float32
from converters.formats.onnx.file import OnnxFile
from converters.formats.onnx.functions import expand_group_norms, is_group_norm
from converters.formats.onnx.loading import OLDEST_OPSET, all_graphs, all_nodes, domain_of
from converters.formats.onnx.mixtures import is_restated_mixture, restate_mixtures
from converters.formats.onnx.ordering import main_order
from converters.ir import Array

if TYPE_CHECKING:
    import onnxruntime


def references_for(file: OnnxFile, model: onnx.ModelProto, has_bfloat16: bool) -> list[Reference]:
    has_integer_products = any(node.op_type in INTEGER_PRODUCTS for node in model.graph.node)
    takes_shortcuts = bool(_accuracy_levels(model))
    has_group_norms = any(map(is_group_norm, all_nodes(model)))
    has_mixtures = any(map(is_restated_mixture, all_nodes(model)))
    lacks_kernels = has_group_norms or has_mixtures or has_bfloat16
    as_it_is = not (file.edits or lacks_kernels or has_integer_products or takes_shortcuts)
    name = f"ONNX Runtime {version('onnxruntime')}"
    if has_bfloat16:
        name += ", in float32 with the model's casts to bfloat16: it has no kernels for that type"
    if has_group_norms:
        name += ", with GroupNorm in standard operators: it has that kernel only for GPUs"
    if has_mixtures:
        name += ", with mixtures of experts in the form that its CPU kernels compute exactly"
    if takes_shortcuts:
        name += ", with MatMulNBits at full accuracy"

    def runtime(samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return engine_process(_run_onnx_runtime, file, as_it_is, has_bfloat16, samples)

    def evaluator(samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        return engine_process(_run_evaluator, file, samples)

    return [
        Reference(name, runtime, faults_of_onnx_runtime(model), partial(_session, file, as_it_is, has_bfloat16)),
        Reference(f"ONNX reference evaluator {version('onnx')}", evaluator, faults_of_evaluator(model)),
    ]


def reference_for_export(written: Callable[[], Path]) -> Reference:
    """Returns ONNX Runtime on one of our exports. `written` gives its path, and is called only when it is run."""
    return Reference(
        f"ONNX Runtime {version('onnxruntime')}",
        lambda samples: run_file(written(), samples),
        session=lambda: _session(OnnxFile(written()), as_it_is=True, has_bfloat16=False),
    )


@dataclass(frozen=True)
class _Session:
    remote: Remote["onnxruntime.InferenceSession"]

    def __call__(self, inputs: Arrays, /) -> dict[str, Array]:
        return self.remote(_run_once, inputs)

    def host(self, caller: Callable[[Call], Result]) -> Result:
        return self.remote(_run_caller, caller)


@contextmanager
def _session(file: OnnxFile, as_it_is: bool, has_bfloat16: bool) -> Iterator[_Session]:
    with kept_open(engine_process, _loaded, file, as_it_is, has_bfloat16) as remote:
        yield _Session(remote)


def _run_caller(session: "onnxruntime.InferenceSession", caller: Callable[[Call], Result]) -> Result:
    return caller(partial(_run_once, session))


def _accuracy_levels(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    """Returns the attributes that let MatMulNBits and QMoE round their activations, though they mean exact products."""
    products = (node for node in all_nodes(model) if node.op_type in ("MatMulNBits", "QMoE"))
    return [x for node in products for x in node.attribute if x.name == "accuracy_level" and x.i > 1]


def why_node_is_invalid(node: onnx.NodeProto, inputs: Mapping[str, Array], opsets: Mapping[str, int]) -> str | None:
    """Runs a node alone, and returns ONNX Runtime's error, or None if it runs or only lacks a kernel."""
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = helper.make_model(helper.make_graph([node], "node", infos, outputs), opset_imports=imports)
    try:
        engine_process(_run_session, model.SerializeToString(), [inputs])
    except EngineError as failure:
        return None if "NOT_IMPLEMENTED" in str(failure) else str(failure)[-300:]
    return None


class _RawPath:
    """Wraps a path, since ONNX Runtime refuses a str that is not UTF-8, and takes plain bytes for the model itself."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return os.fsencode(self._path)


def open_session(model: Path | bytes, weights: Path | None = None) -> "onnxruntime.InferenceSession":
    """Opens a session, in a helper process. `model` is a path, or bytes whose external data is in `weights`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its graph optimizations change the results of quantized models.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if weights:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.fsencode(weights))
    source = _RawPath(model) if isinstance(model, Path) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _run_session(model: Path | bytes, samples: Sequence[Arrays], weights: Path | None = None) -> list[dict[str, Array]]:
    session = open_session(model, weights)
    return [_run_once(session, inputs) for inputs in samples]


def _run_once(session: "onnxruntime.InferenceSession", inputs: Arrays) -> dict[str, Array]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def run_file(model: Path, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
    """Runs a model file on ONNX Runtime, unchanged."""
    return engine_process(_run_session, model, samples)


def _run_onnx_runtime(
    file: OnnxFile, as_it_is: bool, has_bfloat16: bool, samples: Sequence[Arrays]
) -> list[dict[str, Array]]:
    refusal = None
    if as_it_is:
        try:
            return _run_session(file.path, samples)
        except Exception as failure:  # Perhaps only over what the file says of its shapes.
            refusal = failure
    try:
        return _run_session(_mended(file, has_bfloat16), samples, file.path.parent)
    except Exception as failure:
        raise refusal or failure from None


def _loaded(
    file: OnnxFile, as_it_is: bool, has_bfloat16: bool
) -> AbstractContextManager["onnxruntime.InferenceSession"]:
    if as_it_is:
        with suppress(Exception):  # Perhaps only over what the file says of its shapes.
            return nullcontext(open_session(file.path))
    return nullcontext(open_session(_mended(file, has_bfloat16), file.path.parent))


def _mended(file: OnnxFile, has_bfloat16: bool) -> bytes:
    """Returns the model in a form that the runtime accepts, and computes as the standard says."""
    model = _tidied(file.load(weights=False))
    if has_bfloat16:
        as_float32(model)
    without_wrapping_sums(model, file.path.parent)
    with_unsigned_weights(model)
    restate_mixtures(model)
    for level in _accuracy_levels(model):
        level.i = 0
    return bytes(model.SerializeToString())


def _tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """Expands GroupNorm, sorts the nodes, and drops the shape annotations that old files get wrong."""
    expand_group_norms(model)
    for graph in all_graphs(model):
        for info in (*graph.value_info, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    graph = model.graph
    ordered = [graph.node[index] for index in main_order(graph)]
    graph.node.extend(ordered)
    del graph.node[: len(graph.node) - len(ordered)]
    for entry in model.opset_import:
        if not domain_of(entry.domain):
            # Its kernels start there. `load_model` takes older opsets only if they mean the same.
            entry.version = max(entry.version, OLDEST_OPSET)
    return model


def _run_evaluator(file: OnnxFile, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(_tidied(file.load(weights=True)))
    runs = (map(np.asarray, evaluator.run(None, dict(inputs))) for inputs in samples)
    return [dict(zip(evaluator.output_names, results, strict=True)) for results in runs]
