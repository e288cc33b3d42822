"""Ends jobs, and stores what they made."""

import errno
from collections.abc import Iterable
from pathlib import Path

from converters.diagnostics import Code, Diagnostic, error
from converters.manifest import Artifact
from converters.report import REPORT_NAME, Report, Stage, inside
from workers.store import Store
from workers.store.blobs import NewBlob
from workers.store.tables import ACTIVE, Job, Status

_CANCEL_STEP = 250  # Submissions wait while a step runs.


def publish(store: Store, job: Job, report: Report, out: Path) -> bool:
    """Stores the report and the artifacts, and ends the job. Returns False if someone else ended it first."""
    blobs = {REPORT_NAME: NewBlob.of(report.to_json())}
    for artifact in report.artifacts:
        blobs[artifact.name] = blob = NewBlob.of(inside(out, artifact.name))
        if blob.sha256 != artifact.sha256:
            raise OSError(errno.EIO, f"{artifact.name} changed after it was written")
    blobs |= {name: NewBlob.of(inside(out, name)) for name in report.pictures}
    artifacts = [Artifact(name=name, bytes=x.bytes, sha256=x.sha256) for name, x in blobs.items()]
    with store.blobs.storing(list(blobs.values())):
        return store.leases.finish(job, report, artifacts)


def _without_result(job: Job, reason: Diagnostic) -> Report:
    return Report(target=job.target, options=job.options, stages=[Stage(name=x) for x in job.stages]).fail(reason)


def fail(store: Store, job: Job, reason: Diagnostic) -> bool:
    return publish(store, job, _without_result(job, reason), Path())


def cancel(store: Store, jobs: Iterable[Job]) -> None:
    reason = error(Code.CANCELLED, "The job was cancelled.")
    # Queued jobs are cancelled first, or a worker whose job is cancelled would start the next.
    active = sorted((job for job in jobs if job.status in ACTIVE), key=lambda job: job.status == Status.RUNNING)
    for start in range(0, len(active), _CANCEL_STEP):
        reports = [(job, _without_result(job, reason)) for job in active[start : start + _CANCEL_STEP]]
        blobs = [NewBlob.of(report.to_json()) for _, report in reports]
        artifacts = [Artifact(name=REPORT_NAME, bytes=x.bytes, sha256=x.sha256) for x in blobs]
        with store.blobs.storing(blobs):
            store.leases.cancel([(*pair, artifact) for pair, artifact in zip(reports, artifacts, strict=True)])
