"""Names how a job ended."""

from collections.abc import Sequence
from enum import StrEnum

from converters.diagnostics import Code, Diagnostic, first_few
from converters.report import Report


class Verdict(StrEnum):
    """From the best to the worst."""

    VERIFIED = "verified"
    UNVERIFIED = "unverified"  # The user said verify=false.
    NOT_VERIFIED = "not verified"
    REFUSED = "refused"
    MISMATCH = "mismatch"
    ERROR = "error"

    @property
    def severity(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_success(self) -> bool:
        return self in (Verdict.VERIFIED, Verdict.UNVERIFIED)


_NOT_THE_MODELS_FAULT = {
    *(Code.CANCELLED, Code.CONVERTER_CRASHED, Code.INTERNAL_ERROR, Code.SERVER_ERROR, Code.WORKER_LOST),
    *(Code.DEVICE_UNAVAILABLE, Code.MEMORY_LIMIT, Code.TIME_LIMIT),
}


def verdict_of(report: Report) -> Verdict:
    if report.status == "succeeded":
        return Verdict.VERIFIED if report.verification.status == "passed" else Verdict.UNVERIFIED
    if report.is_unverified:
        return Verdict.NOT_VERIFIED
    if report.verification.status == "failed" or any(found.code == Code.EXPORT_MISMATCH for found in report.errors):
        return Verdict.MISMATCH
    return Verdict.ERROR if any(found.code in _NOT_THE_MODELS_FAULT for found in report.errors) else Verdict.REFUSED


def merged(group: Sequence[Diagnostic]) -> Diagnostic:
    """Summarizes diagnostics that have the same cause."""
    if len(group) == 1 or not (first := group[0]).node:
        return group[0]
    names = first_few([f'"{found.node}"' for found in group])
    return first.model_copy(update={"message": f"{len(group):,} × {first.op} ({names}): {first.reason}"})
