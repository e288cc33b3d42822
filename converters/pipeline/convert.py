"""Converts an upload into a bundle, and verifies it."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from converters.explain.stage import explain
from converters.formats.tokenizer import tokenizer_files
from converters.importers.formats import unpacked
from converters.importers.samples.reading import Samples
from converters.manifest import Artifact
from converters.options import Options, Scope
from converters.pipeline.accuracy import measure_accuracy
from converters.pipeline.conversion import Conversion
from converters.pipeline.entries import JointConversion, has_several_entries
from converters.pipeline.opening import open_model, samples_in
from converters.pipeline.recording import failures_of, recording
from converters.report import Report
from converters.targets import find_target
from converters.targets.recorder import Progress, Recorder
from converters.version import build_digest


def run_pipeline(
    model: Path,
    target: str,
    out: Path,
    options: Mapping[str, Any],
    inputs: Samples = None,
    progress: Progress | None = None,
    references: Path | None = None,
    keeps_pictures: bool = False,
) -> Report:
    """Converts a model into `out`. With `references`, the source's results are cached in files with that prefix.

    `keeps_pictures` also writes the thumbnails that a job's page shows. They are never among a bundle's files.
    """
    report = Report(target=target, converter_build=build_digest())
    with recording(report, out, progress) as recorder:
        parsed = find_target(target).parse_options(options)
        report.options = recorder.manifest.options = parsed.model_dump(mode="json")
        with unpacked(model, parsed.archive_member, parsed.llm) as paths, tempfile.TemporaryDirectory() as scratch:
            if has_several_entries(paths, parsed):
                _convert_jointly(paths, parsed, inputs, recorder, Path(scratch))
            else:
                _convert(paths[0], parsed, inputs, recorder, references, Path(scratch), keeps_pictures)
    return report


def _convert_jointly(
    paths: Sequence[Path], options: Options, inputs: Samples, recorder: Recorder, scratch: Path
) -> None:
    compiler = find_target(recorder.report.target).compiler(options)
    compiler.warm_up()
    with recorder.stage("import"):
        conversion = JointConversion.of(paths, compiler, recorder, inputs, scratch)
        conversion.read()
    conversion.compile()
    conversion.verify()


def _convert(
    path: Path,
    options: Options,
    inputs: Samples,
    recorder: Recorder,
    references: Path | None,
    scratch: Path,
    keeps_pictures: bool,
) -> None:
    compiler = find_target(recorder.report.target).compiler(options)
    compiler.warm_up()
    conversion = None
    with failures_of(recorder.report):
        with recorder.stage("import"):
            opened = open_model(path, options, compiler.keeps_dimensions_open)
            source, given = opened.source, opened.read_samples(inputs, options, scratch)
            samples = samples_in(given, source, options, opened.state)
            recorder.manifest.preprocess = {**source.preprocess, **given.preprocess}
            recorder.diagnostics += given.notes
            if options.quantize:
                recorder.report.quantized_from = Artifact.of(path.parent, path.name).sha256
            if options.quantizes_activations:
                from converters.quantizer.activations import require_calibration

                require_calibration(samples, compiler)
            if references and not options.quantize:
                completed = options.model_copy(update={"preprocess": source.preprocess})
                choice = completed.model_dump(include=options.names_in(Scope.SELECTS_MODEL))
                source.references[0].keep_results(references, choice)
            conversion = Conversion(source, compiler, recorder, samples, path.parent, scratch, state=opened.state)
            conversion.read()
        samples = conversion.samples  # These have the inputs' types, and are still in the user's order.
        conversion.compile()
        if given.are_texts and not options.llm:
            recorder.copy_files(tokenizer_files(path.parent, with_configs=False))  # `run` then takes texts too.
        conversion.verify()
        if samples and options.verify:
            measure_accuracy(conversion, samples, given, keeps_pictures)
    if conversion:
        explain(conversion)
    recorder.stop_on_errors()
