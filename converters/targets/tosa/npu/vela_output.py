"""Compiles the TOSA module with Vela, and delivers the result."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from converters.diagnostics import Code, ConversionError, warning
from converters.engines import vela
from converters.engines.isolation import EngineError
from converters.formats.artifacts import TOSA_FLATBUFFER, VELA_MODEL
from converters.formats.tflite.edges import Label, interface_of, labelled
from converters.formats.tflite.file import TfliteFile
from converters.ir import Graph
from converters.targets.recorder import Recorder
from converters.targets.tosa.emitter import TosaModule
from converters.targets.tosa.npu.estimates import cost_of, unplaced_nodes

_LEAST_GAIN = 1.02  # Below this factor, the two schedules differ by chance.


def _deliver(content: bytes, recorder: Recorder) -> None:
    (recorder.out / VELA_MODEL).write_bytes(content)
    recorder.keep_files(VELA_MODEL)


def _label(scales: Mapping[str, tuple[float, int]], recorder: Recorder) -> None:
    """Applications read shapes and scales from the file. TOSA has no scales, and Vela drops reshapes at the edges."""
    labels = {
        info.name: Label(info.shape, (info.scale, info.zero_point or 0) if info.scale else scales.get(info.name))
        for info in (*recorder.manifest.inputs, *recorder.manifest.outputs)
    }
    _deliver(labelled((recorder.out / VELA_MODEL).read_bytes(), labels), recorder)


def estimate_cost(written: TosaModule, accelerator: str, recorder: Recorder) -> None:
    """Delivers nothing, so a module that Vela refuses only gets a warning."""
    try:
        estimate = vela.compile_for(accelerator, recorder.out / TOSA_FLATBUFFER)
    except EngineError:
        hint = f'The option "accelerator={accelerator}" names the nodes at fault.'
        recorder.diagnostics.append(warning(Code.NO_ESTIMATE, f"Vela can't compile this for an {accelerator}.", hint))
    else:
        recorder.report.cost = cost_of(estimate, [op.origins for op in written.ops])


def compile_module(graph: Graph, written: TosaModule, accelerator: str, recorder: Recorder) -> None:
    try:
        estimate = vela.compile_for(accelerator, recorder.out / TOSA_FLATBUFFER, recorder.out / VELA_MODEL)
    except EngineError as failure:
        raise ConversionError(*unplaced_nodes(graph, accelerator, failure)) from None
    recorder.report.cost = cost_of(estimate, [op.origins for op in written.ops])
    _label({}, recorder)


def _compiled_as_written(file: TfliteFile, accelerator: str) -> tuple[vela.Estimate, bytes] | None:
    """Returns None unless Vela places all of the file on the NPU."""
    with tempfile.TemporaryDirectory() as folder:
        source, compiled = Path(folder, "source.tflite"), Path(folder, VELA_MODEL)
        try:
            estimate = vela.compile_for(accelerator, source, compiled) if file.save(source) else None
        except EngineError:
            return None
        return (estimate, compiled.read_bytes()) if estimate and estimate.is_all_placed else None


def keep_the_cheaper(file: TfliteFile, accelerator: str, recorder: Recorder) -> None:
    """Vela has forms for TFLite operators that TOSA can't express, so the source itself is one more candidate."""
    ours, cost = (recorder.out / VELA_MODEL).read_bytes(), recorder.report.cost
    assert cost
    match _compiled_as_written(file, accelerator):
        case (estimate, theirs) if estimate.cycles * _LEAST_GAIN < cost.value and interface_of(theirs) == interface_of(
            ours
        ):
            message = (
                f"{VELA_MODEL} is compiled from the source itself, which takes {estimate.cycles:,} cycles, and not "
                f"from {TOSA_FLATBUFFER}, which takes {cost.value:,}."
            )
            hint = f"The cost is that of {VELA_MODEL}. Deploy that file."
            recorder.diagnostics.append(warning(Code.COMPILED_AS_WRITTEN, message, hint))
            recorder.report.cost = cost_of(estimate, [[origin] for origin in file.origins])
            _deliver(theirs, recorder)
        case _:
            _label(file.edge_scales, recorder)
