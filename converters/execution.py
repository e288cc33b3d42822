"""The boundary of an artifact: how the source's inputs and outputs map to its own, and running it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.importers.source import Source
from converters.ir import Array, Graph, TensorType, Value, constant, ops
from converters.ir.symbols import Size, example_of, is_symbolic
from converters.ir.types import BF16, F32
from converters.report import REPORT_NAME, Report, TensorInfo
from converters.samples import converted, matched_to
from converters.targets import find_target
from converters.targets.backend import Backend, artifact_type


def describe_source(report: Report, graph: Graph, source: Source) -> None:
    def described(name: str, value: Value) -> TensorInfo:
        dtype = BF16 if name in source.bfloat16_edges else value.dtype
        info = TensorInfo(name=name, shape=list(map(example_of, value.shape)), dtype=dtype.name)
        if is_symbolic(value.shape):
            info.symbolic_shape = [str(size) if isinstance(size, Size) else size for size in value.shape]
        return info

    report.inputs = [described(name, value) for name, value in graph.inputs.items()]
    wanted = set(source.outputs)
    report.outputs = [described(name, value) for name, value in graph.outputs.items() if name in wanted]


def describe_interface(report: Report, legal: Graph, backend: Backend[Any]) -> None:
    for infos, values in ((report.inputs, legal.inputs), (report.outputs, legal.outputs)):
        for info in infos:
            info.artifact_dtype = backend.storage_type(values[info.name].dtype).name


def _value_type(info: TensorInfo) -> np.dtype[Any]:
    """A target without unsigned types holds their bits in a signed one."""
    stored = artifact_type(info).dtype
    return np.dtype(f"u{stored.itemsize}") if np.dtype(info.dtype).kind == "u" else stored


def to_artifact(info: TensorInfo, array: Array) -> Array:
    if info.scale is not None:
        grid = constant(info.scale, array.dtype), constant(info.zero_point or 0, artifact_type(info).dtype)
        return np.array(ops.quantize(constant(array), *grid).array, order="C")
    narrowed = converted(array, _value_type(info))
    if narrowed is None:
        message = f'Input "{info.name}" has values that do not fit {_value_type(info)}, its type in the artifact.'
        raise ConversionError(error(Code.INVALID_INPUTS, message, "Use a target that keeps 64-bit types."))
    return np.asarray(narrowed.view(info.artifact_dtype), order="C")


def from_artifact(info: TensorInfo, array: Array) -> Array:
    if info.scale is not None:
        return np.asarray((array.astype(np.float32) - (info.zero_point or 0)) * np.float32(info.scale), info.dtype)
    with np.errstate(over="ignore"):  # A float16 result that was computed in float32.
        return array.view(_value_type(info)).astype(info.dtype)


def execute(backend: Backend[Any], out: Path, report: Report, inputs: Mapping[str, Array]) -> dict[str, Array]:
    arguments = [to_artifact(info, inputs[info.name]) for info in report.inputs]
    results = backend.run(out, report, arguments)
    return {info.name: from_artifact(info, result) for info, result in zip(report.outputs, results, strict=True)}


def run_delivered(out: Path, inputs: Mapping[str, Array]) -> dict[str, Array]:
    hint = "Give the folder that `lowerdeck convert` wrote, or an unpacked bundle.zip."
    try:
        report = Report.load(out)
    except (OSError, ValueError):
        raise ConversionError(error(Code.UNREADABLE_FILE, f"{out} has no readable {REPORT_NAME}.", hint)) from None
    if report.status == "failed" and "verify" not in [stage.name for stage in report.stages]:
        raise ConversionError(error(Code.UNREADABLE_FILE, f"The conversion in {out} made no artifact.", hint))
    target = find_target(report.target)
    narrow = {info.name for info in report.inputs if info.dtype == BF16.name}
    types = {
        x.name: TensorType(F32 if x.name in narrow else np.dtype(x.dtype), tuple(x.symbolic_shape or x.shape))  # type: ignore[arg-type]
        for x in report.inputs
    }
    return execute(target.backend(target.parse_options(report.options)), out, report, matched_to(types, inputs, narrow))
