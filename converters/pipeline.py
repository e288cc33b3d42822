"""The whole conversion."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from converters.conversion.recording import recording
from converters.conversion.steps import Conversion
from converters.diagnostics import ConversionError
from converters.explain.stage import explain
from converters.formats.npz import load_arrays
from converters.importers.formats import open_source, unpacked
from converters.importers.source import Cut
from converters.ir import Array
from converters.options import Options
from converters.report import Report
from converters.targets import find_target
from converters.targets.recorder import Progress, Recorder

Samples = Path | Mapping[str, Array] | None


def run_pipeline(
    model: Path,
    target: str,
    out: Path,
    options: Mapping[str, Any],
    inputs: Samples = None,
    progress: Progress | None = None,
    references: Path | None = None,
) -> Report:
    """With `references`, what the source's runtime computes is kept in files whose paths start so."""
    report = Report(target=target)
    with recording(report, model, out, progress) as recorder:
        parsed = find_target(target).parse_options(options)
        report.options = parsed.model_dump(mode="json")
        with unpacked(model, parsed.archive_member) as path:
            _convert(path, parsed, inputs, recorder, references)
    return report


def _arrays(inputs: Samples) -> Mapping[str, Array] | None:
    return load_arrays(inputs) if isinstance(inputs, Path) else inputs


def _convert(path: Path, options: Options, inputs: Samples, recorder: Recorder, references: Path | None) -> None:
    compiler = find_target(recorder.report.target).compiler(options)
    compiler.warm_up()
    cut = Cut(options.cut_inputs, options.cut_outputs)

    samples: Mapping[str, Array] | None
    if options.quantize:
        from converters.quantize.calibration import quantize_source

        with recorder.stage("quantize"):
            source, samples = quantize_source(open_source(path, cut), _arrays(inputs), options, recorder)
    with recorder.stage("import"):
        if not options.quantize:
            source, samples = open_source(path, cut), _arrays(inputs)
            if references:
                source.references[0].keep_results(references, [options.archive_member, cut.inputs, cut.outputs])
        conversion = Conversion(source, compiler, recorder, samples)
        conversion.read()
    try:
        conversion.compile()
        conversion.verify()
    except ConversionError as failure:
        recorder.report.fail(*failure.diagnostics)
    explain(conversion)
    recorder.stop_on_errors()
