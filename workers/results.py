"""Ends jobs, and stores what they made."""

import io
from pathlib import Path

from converters.diagnostics import Diagnostic
from converters.report import REPORT_NAME, Artifact, Report, Stage, inside
from workers.store import Store
from workers.store.tables import Job, Status


def publish(store: Store, job: Job, report: Report, out: Path, status: Status | None = None) -> bool:
    """False when someone else ended the job first."""
    text = report.to_json().encode()
    with store.blobs.adding() as put:
        artifacts = [Artifact(name=REPORT_NAME, bytes=len(text), sha256=put(io.BytesIO(text)))]
        for artifact in report.artifacts:
            with inside(out, artifact.name).open("rb") as file:
                artifacts.append(Artifact(name=artifact.name, sha256=put(file), bytes=file.tell()))
        ended = store.jobs.finish(job, status or Status(report.status), report, artifacts)
    if not ended:
        store.blobs.discard([artifact.sha256 for artifact in artifacts], in_use=store.jobs.uses_blob)
    return ended


def end_without_result(store: Store, job: Job, status: Status, reason: Diagnostic) -> bool:
    report = Report(target=job.target, options=job.options, stages=[Stage(name=name) for name in job.stages])
    return publish(store, job, report.fail(reason), Path(), status)
