"""Offers a source file to Qualcomm's compiler unchanged: if we can't rewrite it, or in case that is cheaper."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from converters.diagnostics import Code, ConversionError, first_few, warning
from converters.engines.hexagon.qnn import installed_version
from converters.formats.onnx.file import OnnxFile
from converters.ir import Graph, Trait, Value, ops
from converters.ir.ops import Quantization
from converters.ir.types import compact, is_float
from converters.manifest import TensorInfo
from converters.passes.fuse_normalizations import fuse_normalizations
from converters.passes.overflow_guards import at_risk_of_overflow
from converters.report import Report
from converters.targets.hexagon.chips import Chip
from converters.targets.qnn.binaries import ChipGraphs, deliver, describe_graph
from converters.targets.qnn.context import origins_in
from converters.targets.qnn.halves import LARGEST_HALF, scale_statistics, sharpen_scores
from converters.targets.qnn.range_guards import keep_whole_results, needs_guards
from converters.targets.recorder import Recorder

_LEAST_GAIN = 1.02  # Below this factor, two schedules differ by chance.


def _has_tensor_with_two_scales(graph: Graph) -> bool:
    """QNN keeps one scale and zero point for each tensor, and silently uses them for every reader."""
    first: dict[Value, Quantization] = {}
    for op in graph.ops:
        if grid := Quantization.of(op):
            stored = op if op.prim is ops.quantize else op.operands[0]
            if not first.setdefault(stored, grid).same_grid(grid):
                return True
    return False


def is_safe_as_written(imported: Graph) -> bool:
    """False if the model needs a guard that only our rewrites add, since no sample need show what that prevents."""
    is_at_risk = needs_guards(imported) or at_risk_of_overflow(imported, wraps=False)
    return not (is_at_risk or _has_tensor_with_two_scales(imported))


def bound_dimensions(model: onnx.ModelProto, inputs: Sequence[TensorInfo]) -> dict[str, int]:
    """Returns the size that the job gives each named dimension of the file's inputs."""
    declared = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input}
    pairs = (pair for one in inputs for pair in zip(declared[one.name], one.shape, strict=False))
    return {dim.dim_param: size for dim, size in pairs if dim.dim_param and isinstance(size, int)}


def _loses_no_remedy(imported: Graph) -> bool:
    """True if none of our rewrites mends a fault that depends on the data. Verification finds the other faults."""

    def is_plain(op: Value) -> bool:
        if op.is_constant:
            return not is_float(op.dtype) or bool(np.abs(compact(op.array)).max(initial=0) <= LARGEST_HALF)
        return (
            is_float(op.dtype)
            or op.prim is ops.quantize
            or (Trait.MOVEMENT in op.prim.traits and op.dtype.itemsize <= 2)
        )

    if imported.has_regions or not all(map(is_plain, imported.ops)):
        return False
    fused = fuse_normalizations(imported)
    remedied = keep_whole_results(sharpen_scores(scale_statistics(fused)))
    return remedied.op_counts() == fused.op_counts() and is_safe_as_written(fused)


def _compile(file: OnnxFile, imported: Graph, chips: Sequence[Chip], recorder: Recorder) -> bool:
    model, manifest = file.load(weights=True), recorder.manifest
    dims, labels = bound_dimensions(model, manifest.inputs), ["", *(chip.name for chip in chips[1:])]
    graphs = [
        ChipGraphs(x, [(describe_graph(label), model)], True, dims=dims) for x, label in zip(chips, labels, strict=True)
    ]
    try:
        with tempfile.TemporaryDirectory() as folder:
            deliver(graphs, origins_in(imported), Path(folder), recorder)
    except ConversionError:
        return False
    manifest.quantized_ops = []
    for info in (*manifest.inputs, *manifest.outputs):
        info.artifact_dtype = info.dtype
    return True


def emit_as_written(
    file: OnnxFile, imported: Graph, chips: Sequence[Chip], failure: ConversionError, recorder: Recorder
) -> bool:
    """Tries the file after our own graph failed, since QNN runs some fused operators only in their original form."""
    causes = [*recorder.context.errors, *failure.diagnostics]
    if installed_version() is None or any(x.code in (Code.FLOAT16_RANGE, Code.NO_FLOAT16) for x in causes):
        return False
    can_run = all(chip.has_float16 for chip in chips) or ops.is_quantized(imported)
    if not (can_run and is_safe_as_written(imported) and _compile(file, imported, chips, recorder)):
        return False
    refused = list(dict.fromkeys(f'"{found.node}"' for found in causes if found.node))
    message = f"The model was compiled as it is written, since {first_few(refused) or 'it'} could not be rewritten."
    message += "".join(f" {found.message}" for found in causes[:1])
    hint = "It lacks the rewrites that avoid float16 overflow and the HTP's faults. Verify it with real samples."
    recorder.diagnostics[:] = [found for found in recorder.diagnostics if found.severity != "error"]
    recorder.diagnostics.append(warning(Code.COMPILED_AS_WRITTEN, message, hint))
    return True


def compile_if_cheaper(
    file: OnnxFile, imported: Graph, chips: Sequence[Chip], folder: Path, ours: Recorder
) -> Recorder | None:
    """Compiles the file into `folder`. Returns its record if it costs less than our graph, and no more DRAM traffic."""
    own, is_ours = ours.report.cost, all(x.code != Code.COMPILED_AS_WRITTEN for x in ours.diagnostics)
    if not (own and own.dram_bytes and is_ours and len(chips) == 1 and chips[0].has_float16):
        return None
    theirs = Recorder(Report(target=ours.report.target), folder, is_delivered=False)
    theirs.manifest = ours.manifest.model_copy(deep=True)
    if not (_loses_no_remedy(imported) and _compile(file, imported, chips, theirs) and (cost := theirs.report.cost)):
        return None
    return theirs if cost.value * _LEAST_GAIN < own.value and (cost.dram_bytes or 0) <= own.dram_bytes else None


def adopt(theirs: Recorder, ours: Recorder) -> None:
    """Replaces our graph and its binary with the file's own. The DLC stays that of our graph."""
    assert ours.report.cost and theirs.report.cost
    message = (
        f"The context binary is compiled from the source itself, whose schedule touches {theirs.report.cost.value:,} "
        f"bytes, and not from our rewritten graph, whose schedule touches {ours.report.cost.value:,}."
    )
    ours.diagnostics[:] = [*(found for found in ours.diagnostics if found.code != Code.SPILLS), *theirs.diagnostics]
    ours.diagnostics.append(warning(Code.COMPILED_AS_WRITTEN, message, "Both were verified. The cost is the file's."))
    for artifact in theirs.report.artifacts:
        shutil.copyfile(theirs.out / artifact.name, ours.out / artifact.name)
        ours.keep_files(artifact.name)
    ours.manifest, ours.report.cost = theirs.manifest, theirs.report.cost
    ours.write_manifest()
