"""Opens a folder that a conversion wrote."""

from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.bundle import Bundle
from converters.report import REPORT_NAME, Report
from converters.targets import find_target

_HINT = "Give the folder that `lowerdeck convert` wrote, or an unpacked bundle.zip."


def read_report(folder: Path) -> Report:
    try:
        report = Report.load(folder)
    except (OSError, ValueError):
        raise ConversionError(error(Code.UNREADABLE_FILE, f"{folder} has no readable {REPORT_NAME}.", _HINT)) from None
    if report.status == "failed" and "verify" not in [stage.name for stage in report.stages]:
        raise ConversionError(error(Code.UNREADABLE_FILE, f"The conversion in {folder} made no artifact.", _HINT))
    return report


def open_bundle(folder: Path) -> Bundle:
    report = read_report(folder)
    target = find_target(report.target)
    return target.compiler(target.stored_options(report.options)).bundle(folder, report)
