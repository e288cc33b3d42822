"""Reads and deletes jobs. `submission` adds them, and `leases` runs them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session, defer

from converters.manifest import Artifact
from workers.store.blobs import release_blobs
from workers.store.database import Database, Lock
from workers.store.paging import Page, PageRequest, named_like, read_page
from workers.store.tables import ACTIVE, IS_CONVERSION, Batch, DeviceCheck, Job, JobArtifact, Status

_IDS_PER_QUERY = 500


@dataclass(frozen=True)
class JobFilter:
    status: str | None = None
    target: str | None = None
    batch_id: str | None = None
    model_sha256: str | None = None
    created_after: datetime | None = None
    created_before: datetime | None = None
    name: str | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        names = "status", "target", "batch_id", "model_sha256"
        found = [getattr(Job, name) == value for name in names if (value := getattr(self, name))]
        if self.batch_id:
            found.append(~Job.superseded)
        if self.created_after:
            found.append(Job.created_at > self.created_after)
        if self.created_before:
            found.append(Job.created_at < self.created_before)
        return found + named_like(Job, self.name)


def is_id(text: str) -> bool:
    """True if `text` could be an id. Other text must not be queried: PostgreSQL raises an error on a zero byte."""
    return text.isascii() and text.isalnum()


def delete_jobs(session: Session, *conditions: ColumnElement[bool]) -> int:
    plain = {"synchronize_session": False}
    # Locks the rows first, against a worker that finishes and a request that copies a cached result.
    locking = update(Job).where(*conditions).values(lease=None).returning(Job.model_sha256, Job.inputs_sha256)
    uploaded = session.execute(locking, execution_options=plain).all()
    theirs = JobArtifact.job_id.in_(select(Job.id).where(*conditions))
    made = session.scalars(delete(JobArtifact).where(theirs).returning(JobArtifact.sha256), execution_options=plain)
    release_blobs(session, [*made, *(digest for pair in uploaded for digest in pair)])
    checks = DeviceCheck.job_id.in_(select(Job.id).where(*conditions))
    session.execute(delete(DeviceCheck).where(checks), execution_options=plain)
    session.execute(delete(Job).where(*conditions), execution_options=plain)
    return len(uploaded)


def delete_job(session: Session, job_id: str) -> int:
    """Deletes a job. Its batch keeps counting its status, or deleting a failure would make the batch a success."""
    in_batch = select(Batch, Job.status).join(Job, Job.batch_id == Batch.id)
    for batch, status in session.execute(in_batch.where(Job.id == job_id, ~Job.superseded).with_for_update()):
        ending = Status.CANCELLED if status in ACTIVE else status
        batch.deleted = dict(Counter(batch.deleted) + Counter([ending]))
    return delete_jobs(session, Job.id == job_id)


class Jobs:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def get(self, owner: str, job_id: str) -> Job | None:
        if not is_id(job_id):
            return None
        with self._transaction() as session:
            return session.scalar(select(Job).where(Job.id == job_id, Job.owner == owner, IS_CONVERSION))

    def page(self, owner: str, only: JobFilter, wanted: PageRequest, reports: bool = True) -> Page[Job]:
        theirs = select(Job).where(Job.owner == owner, IS_CONVERSION, *only.conditions())
        query = theirs if reports else theirs.options(defer(Job.report, raiseload=True))
        with self._transaction() as session:
            return read_page(session, query, Job.id, wanted)

    def existing(self, job_ids: Iterable[str]) -> set[str]:
        """Returns the ids whose jobs still exist."""
        ids, found = list(filter(is_id, job_ids)), set[str]()
        for start in range(0, len(ids), _IDS_PER_QUERY):
            with self._transaction() as session:
                found.update(session.scalars(select(Job.id).where(Job.id.in_(ids[start : start + _IDS_PER_QUERY]))))
        return found

    def artifacts(self, job_id: str) -> list[Artifact]:
        with self._transaction() as session:
            rows = session.scalars(select(JobArtifact).filter_by(job_id=job_id).order_by(JobArtifact.name))
            return [Artifact(name=row.name, bytes=row.bytes, sha256=row.sha256) for row in rows]

    def delete(self, job_id: str) -> None:
        with self._transaction(Lock.SUBMISSION) as session:
            delete_job(session, job_id)
