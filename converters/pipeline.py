"""The whole conversion."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from converters.conversion import Conversion
from converters.diagnostics import Code, ConversionError, error
from converters.explain.stage import explain
from converters.importers.archives import model_in
from converters.importers.formats import open_source
from converters.importers.source import Cut
from converters.ir import Array
from converters.ir.symbols import NeedsStaticShape
from converters.options import Options
from converters.recorder import Progress, Recorder
from converters.report import Report, clear_previous
from converters.samples import load_arrays
from converters.targets import find_target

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


@contextmanager
def recording(report: Report, model: Path, out: Path, progress: Progress | None = None) -> Iterator[Recorder]:
    """Whatever the block raises ends up in the report, which is then saved."""
    clear_previous(out, model)
    try:
        yield Recorder(report, out, progress)
        report.status = "succeeded"
    except ConversionError as refusal:
        report.fail(*refusal.diagnostics)
    except NeedsStaticShape as refusal:
        report.fail(refusal.at(*refusal.origin))
    except MemoryError as exhausted:
        message = f"The conversion ran out of memory. {exhausted}"
        report.fail(error(Code.MEMORY_LIMIT, message, "Bind smaller dimensions, or use a larger machine."))
    except Exception as bug:
        logging.getLogger(__name__).debug("conversion failed", exc_info=True)
        stage = report.stages[-1].name if report.stages else "setup"
        message = f'Stage "{stage}" failed unexpectedly: {type(bug).__name__}: {bug}'
        report.fail(error(Code.INTERNAL_ERROR, message, "Please report this, with the ir/ folder."))
    report.save(out)


@contextmanager
def unpacked(model: Path, member: str | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield model_in(model, Path(folder), member)


def _arrays(inputs: Samples) -> Mapping[str, Array] | None:
    return load_arrays(inputs) if isinstance(inputs, Path) else inputs


def _convert(path: Path, options: Options, inputs: Samples, recorder: Recorder, references: Path | None) -> None:
    backend = find_target(recorder.report.target).backend(options)
    backend.warm_up()
    cut = Cut(options.cut_inputs, options.cut_outputs)

    samples: Mapping[str, Array] | None
    if options.quantize:
        from converters.calibration import quantize_source

        with recorder.stage("quantize"):
            source, samples = quantize_source(open_source(path, cut), _arrays(inputs), options, recorder)
    with recorder.stage("import"):
        if not options.quantize:
            source, samples = open_source(path, cut), _arrays(inputs)
            if references:
                source.references[0].keep_results(references, [options.archive_member, cut.inputs, cut.outputs])
        conversion = Conversion(source, backend, recorder, samples)
        conversion.read()
    try:
        conversion.finish()
    except ConversionError as failure:
        recorder.report.fail(*failure.diagnostics)
    explain(conversion)
    recorder.stop_on_errors()
