"""The whole conversion."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from converters.diagnostics import ConversionError
from converters.engines.reference import Arrays
from converters.explain.stage import explain
from converters.importers.formats import unpacked
from converters.options import Options
from converters.pipeline.opening import Samples, conversion_of, open_model, open_quantized, samples_in
from converters.pipeline.recording import recording
from converters.report import Artifact, Report
from converters.targets import find_target
from converters.targets.compiler import Compiler
from converters.targets.recorder import Progress, Recorder
from converters.version import build_digest

_CHOOSE_THE_MODEL = {"archive_member", "signature", "cut_inputs", "cut_outputs", "fixed_inputs"}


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
    report = Report(target=target, converter_build=build_digest())
    with recording(report, out, progress) as recorder:
        parsed = find_target(target).parse_options(options)
        report.options = parsed.model_dump(mode="json")
        with unpacked(model, parsed.archive_member) as path:
            _convert(path, parsed, inputs, recorder, references)
    return report


def _convert(path: Path, options: Options, inputs: Samples, recorder: Recorder, references: Path | None) -> None:
    compiler = find_target(recorder.report.target).compiler(options)
    compiler.warm_up()

    samples: Sequence[Arrays] | None
    if options.quantize:
        with recorder.stage("quantize"):
            recorder.report.quantized_from = Artifact.of(path.parent, path.name).sha256
            samples = _quantize(path, options, inputs, compiler, recorder)
    with recorder.stage("import"):
        if options.quantize:
            source, options = open_quantized(recorder.out, options)
            compiler = find_target(recorder.report.target).compiler(options)
        else:
            source, arrays = open_model(path, options, inputs)
            samples = samples_in(arrays, source, options)
            if references:
                choice = options.model_dump(include=_CHOOSE_THE_MODEL)
                source.references[0].keep_results(references, choice)
        conversion = conversion_of(source, path.parent, compiler, recorder, samples)
        conversion.read()
    try:
        conversion.compile()
        compiler.complete(recorder)
        conversion.verify()
    except ConversionError as failure:
        recorder.report.fail(*failure.diagnostics)
    explain(conversion)
    recorder.stop_on_errors()


def _quantize(
    path: Path, options: Options, inputs: Samples, compiler: Compiler[Any], recorder: Recorder
) -> Sequence[Arrays] | None:
    if options.quantize == "w4":
        from converters.quantizer.four_bits.stage import quantize_weights

        return quantize_weights(*open_model(path, options, inputs), path.parent, compiler, recorder)
    from converters.quantizer.stage import quantize_source

    return quantize_source(*open_model(path, options, inputs), compiler, recorder)
