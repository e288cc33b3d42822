"""The whole conversion."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from converters.calibration import quantize_source
from converters.diagnostics import Code, ConversionError, error
from converters.execution import describe_interface, describe_source
from converters.importers.archives import model_in
from converters.importers.formats import open_source
from converters.importers.open_inputs import open_inputs
from converters.importers.signature import bind_inputs
from converters.importers.source import Cut
from converters.ir import Array
from converters.ir.symbols import NeedsStaticShape, Symbols
from converters.options import Options
from converters.recorder import Progress, Recorder
from converters.report import Report, clear_previous
from converters.samples import load_arrays, matched_to
from converters.targets import find_target
from converters.verify.sizes import verify_at_sizes
from converters.verify.verification import verify

Samples = Path | Mapping[str, Array] | None


def run_pipeline(
    model: Path,
    target: str,
    out: Path,
    options: Mapping[str, Any],
    inputs: Samples = None,
    progress: Progress | None = None,
) -> Report:
    report = Report(target=target)
    with recording(report, model, out, progress) as recorder:
        parsed = find_target(target).parse_options(options)
        report.options = parsed.model_dump(mode="json")
        with unpacked(recorder, parsed.archive_member):
            _convert(parsed, inputs, recorder)
    return report


@contextmanager
def recording(report: Report, model: Path, out: Path, progress: Progress | None = None) -> Iterator[Recorder]:
    """Whatever the block raises ends up in the report, which is then saved."""
    clear_previous(out, model)
    try:
        yield Recorder(report, model, out, progress)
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
def unpacked(recorder: Recorder, member: str | None) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        recorder.source = model_in(recorder.source, Path(folder), member)
        yield


def _arrays(inputs: Samples) -> Mapping[str, Array] | None:
    return load_arrays(inputs) if isinstance(inputs, Path) else inputs


def _convert(options: Options, inputs: Samples, recorder: Recorder) -> None:
    report = recorder.report
    backend = find_target(report.target).backend(options)
    cut, symbols = Cut(options.cut_inputs, options.cut_outputs), Symbols()

    samples: Mapping[str, Array] | None
    if options.quantize:
        with recorder.stage("quantize"):
            source, samples = quantize_source(open_source(recorder.source, cut), _arrays(inputs), options, recorder)
    with recorder.stage("import"):
        if not options.quantize:
            source, samples = open_source(recorder.source, cut), _arrays(inputs)
        shapes = {name: x.shape for name, x in (samples or {}).items()}
        if backend.keeps_dimensions_open:
            types, notes = open_inputs(source, options, shapes, symbols)
        else:
            types, notes = bind_inputs(source.inputs, options, shapes)
        report.diagnostics += notes
        samples = None if samples is None else matched_to(types, samples, source.bfloat16_edges)
        report.upgrades = list(source.upgrades)
        imported, refusals = source.import_graph(types)
        report.diagnostics += refusals
        if imported is None:
            raise ConversionError
        recorder.keep_graph(imported)
        describe_source(report, imported, source)

    # Refused nodes are opaque ops by now. Going on lets one report name every node at fault.
    graph = imported
    for name, transform in backend.stages(imported):
        graph = recorder.run_pass(name, transform, graph)
    recorder.stop_on_errors()

    describe_interface(report, graph, backend)
    backend.emit(graph, recorder)
    report.constraints = list(map(str, symbols.constraints))

    if options.verify:
        with recorder.stage("verify"):
            check = partial(verify_at_sizes, symbols=symbols) if symbols.examples else verify
            check(report, recorder.out, backend, source, imported, samples)
        recorder.stop_on_errors()
