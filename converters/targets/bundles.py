"""Opens a folder that a conversion wrote."""

from contextlib import suppress
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.bundle import Bundle
from converters.manifest import MANIFEST_NAME, Manifest
from converters.report import REPORT_NAME, Report
from converters.targets import find_target
from converters.targets.released import manifest_from, with_cost

_HINT = "Give the folder that `lowerdeck convert` wrote, or an unpacked bundle.zip."


def read_report(folder: Path) -> Report:
    try:
        report = Report.load(folder)
    except (OSError, ValueError):
        raise ConversionError(error(Code.UNREADABLE_FILE, f"{folder} has no readable {REPORT_NAME}.", _HINT)) from None
    if report.status == "failed" and "verify" not in [stage.name for stage in report.stages]:
        raise ConversionError(error(Code.UNREADABLE_FILE, f"The conversion in {folder} made no artifact.", _HINT))
    return with_cost(report)


def read_manifest(folder: Path) -> Manifest:
    with suppress(OSError, ValueError):
        return Manifest.model_validate_json((folder / MANIFEST_NAME).read_bytes())
    return manifest_from(read_report(folder))


def open_bundle(folder: Path) -> Bundle:
    manifest = read_manifest(folder)
    target = find_target(manifest.target)
    return target.compiler(target.parse_options(manifest.options)).bundle(folder, manifest)
