"""Ends jobs, and stores what they made."""

import errno
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from converters.diagnostics import Code, Diagnostic, error
from converters.report import REPORT_NAME, Artifact, Report, Stage, inside
from workers.store import Store
from workers.store.blobs import Content
from workers.store.tables import ACTIVE, Job, Status


def publish(store: Store, jobs: Sequence[Job], report: Report, out: Path, status: Status | None = None) -> bool:
    """False when someone else ended the jobs first."""
    contents = {REPORT_NAME: Content.of(report.to_json())}
    for artifact in report.artifacts:
        contents[artifact.name] = content = Content.of(inside(out, artifact.name))
        if content.sha256 != artifact.sha256:
            raise OSError(errno.EIO, f"{artifact.name} changed after it was written")
    artifacts = [Artifact(name=name, bytes=x.bytes, sha256=x.sha256) for name, x in contents.items()]
    with store.blobs.storing(list(contents.values())):
        return store.leases.finish(jobs, status or Status(report.status), report, artifacts)


def _without_result(job: Job, reason: Diagnostic) -> Report:
    return Report(target=job.target, options=job.options, stages=[Stage(name=x) for x in job.stages]).fail(reason)


def fail(store: Store, job: Job, reason: Diagnostic) -> bool:
    return publish(store, [job], _without_result(job, reason), Path())


def cancel(store: Store, jobs: Iterable[Job]) -> None:
    """A batch's thousands of jobs have only a few different reports, and end in as many steps."""
    reason, alike = error(Code.CANCELLED, "The job was cancelled."), defaultdict(list)
    for job in jobs:
        if job.status in ACTIVE:
            alike[_without_result(job, reason).to_json()].append(job)
    # Queued ones first, or a worker whose job is cancelled would start the next.
    for group in sorted(alike.values(), key=lambda group: bool(group[0].stages)):
        for start in range(0, len(group), 10_000):
            publish(store, group[start : start + 10_000], _without_result(group[0], reason), Path(), Status.CANCELLED)
