"""Turns whatever ends a job into its report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Origin
from converters.ir.symbols import NeedsStaticShape
from converters.report import Report
from converters.targets.recorder import Progress, Recorder


@contextmanager
def failures_of(report: Report) -> Iterator[None]:
    """Ends the block at a refusal, and puts that into the report."""
    try:
        yield
    except ConversionError as refusal:
        report.fail(*refusal.diagnostics)
    except NeedsStaticShape as refusal:
        report.fail((refusal.origin or Origin("?", "Node")).blame(refusal))


@contextmanager
def recording(report: Report, out: Path, progress: Progress | None = None) -> Iterator[Recorder]:
    """Yields a recorder, puts any exception of the block into the report, and saves the report."""
    out.mkdir(parents=True, exist_ok=True)
    recorder = Recorder(report, out, progress)
    try:
        with failures_of(report):
            yield recorder
            report.status = "succeeded"
    except MemoryError as exhausted:
        message = f"The conversion ran out of memory. {exhausted}"
        report.fail(error(Code.MEMORY_LIMIT, message, "Bind smaller dimensions, or use a larger machine."))
    except Exception as bug:
        logging.getLogger(__name__).debug("conversion failed", exc_info=True)
        stage = report.stages[-1].name if report.stages else "setup"
        message = f'Stage "{stage}" failed unexpectedly: {type(bug).__name__}: {bug}'
        report.fail(error(Code.INTERNAL_ERROR, message, "Please report this, with the ir/ folder."))
    recorder.update_report()
    report.save(out)
