"""The folder that a conversion delivers into."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from converters.delivery.output_folder import Digests, FileConflict, OutputFolder
from converters.diagnostics import ConversionError
from converters.formats.artifacts import IR_LISTINGS, NODES, QUANTIZED_MODEL
from converters.formats.tokenizer import TOKENIZER_FILES, tokenizer_files
from converters.manifest import MANIFEST_NAME, Artifact
from converters.report import REPORT_NAME, Report, inside
from converters.targets import find_target
from converters.targets.released import with_cost

FAILED = "failed"  # The subfolder for a failed run's files, when the folder itself holds a better bundle.


def _rank(report: Report) -> int:
    """Ranks a result: 2 for a success, 1 for a bundle that could not be verified, and 0 for any other failure."""
    return 2 if report.status == "succeeded" else int(report.is_unverified)


class BundleFolder(OutputFolder):
    def __init__(self, path: Path, model: Path | None = None, inputs: Path | None = None) -> None:
        super().__init__(path, "bundle", filter(None, (model, inputs)))
        self._model = model

    def files_without_a_ledger(self) -> Digests:
        """Returns the files that an unpacked bundle.zip's report lists, except a tokenizer, which may be the user's."""
        report = self._stored_report()
        if report is None:
            return {}
        listed = {x.name: x.sha256 for x in report.artifacts if x.name not in TOKENIZER_FILES}
        return listed | {REPORT_NAME: self.digest_of(REPORT_NAME) or ""}

    def _stored_report(self) -> Report | None:
        with suppress(OSError, ValueError):
            report = Report.load(self.path)
            is_ours = {"format_version", "converter_version", "artifacts"} <= report.model_fields_set
            if is_ours and all(inside(self.path, artifact.name) for artifact in report.artifacts):
                return with_cost(report)
        return None

    def require_room_for(self, target: str, options: Mapping[str, Any], *further: str) -> None:
        """Raises FileConflict if a file is in the way of the bundle that these options would make."""
        names, copies = [REPORT_NAME, MANIFEST_NAME, NODES, IR_LISTINGS, *further], {}
        with suppress(ConversionError):  # The conversion itself reports a wrong target or option.
            parsed = find_target(target).parse_options(options)
            names += [*parsed.artifact_names(), *([QUANTIZED_MODEL] if parsed.quantize else [])]
            if parsed.llm and (model := self._model) and (model.is_dir() or model.suffix.lower() == ".onnx"):
                files = tokenizer_files(model if model.is_dir() else model.parent)
                copies = {x.name: Artifact.of(x.parent, x.name).sha256 for x in files}
        self.require_free(names, copies)

    def deliver(self, build: Callable[[Path], Report]) -> tuple[Report, Path]:
        """Calls `build` on a staging folder and swaps its files in. Returns the report and the folder it is in."""
        with self.staging() as staging:
            (report := build(staging)).save(staging)
            staged = {x.name: x.sha256 for x in (*report.artifacts, Artifact.of(staging, REPORT_NAME))}
            with self.locked():
                earlier = self._stored_report()
                if earlier is None or _rank(report) >= _rank(earlier):
                    try:
                        self.swap_in(staging, staged)
                        return report, self.path
                    except FileConflict:
                        if report.status == "succeeded":
                            raise
                self.swap_in(staging, staged, FAILED)
                return report, self.path / FAILED

    def holds(self, report: Report) -> bool:
        return self._stored_report() == report and all(self.digest_of(x.name) == x.sha256 for x in report.artifacts)
