"""Reads and deletes batches. A batch's state is derived from its jobs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session, defer

from converters.manifest import Artifact
from workers.store.database import Database, Lock
from workers.store.jobs import delete_job, delete_jobs, is_id
from workers.store.paging import Page, PageRequest, named_like, read_page
from workers.store.tables import Batch, Job, JobArtifact


def delete_batch_step(session: Session, batch_id: str, in_bulk: bool) -> int:
    """Deletes a whole batch, or without `in_bulk` one of its jobs while it has any. Returns the number of rows."""
    if not in_bulk and (job_id := session.scalar(select(Job.id).filter_by(batch_id=batch_id).limit(1))):
        return delete_job(session, job_id)
    jobs = delete_jobs(session, Job.batch_id == batch_id)
    return jobs + len(session.scalars(delete(Batch).filter_by(id=batch_id).returning(Batch.id)).all())


class Batches:
    def __init__(self, database: Database) -> None:
        self._database, self._transaction = database, database.transaction

    def get(self, owner: str, batch_id: str) -> Batch | None:
        with self._transaction() as session:
            batch = session.get(Batch, batch_id) if is_id(batch_id) else None
        return batch if batch and batch.owner == owner else None

    def page(self, owner: str, name: str | None, wanted: PageRequest) -> Page[Batch]:
        theirs = select(Batch).where(Batch.owner == owner, *named_like(Batch, name))
        with self._transaction() as session:
            return read_page(session, theirs, Batch.id, wanted)

    def names(self, batch_ids: Collection[str]) -> dict[str, str]:
        with self._transaction() as session:
            return dict(session.execute(select(Batch.id, Batch.name).where(Batch.id.in_(batch_ids))).all())

    def counts(self, batch_id: str) -> Counter[str]:
        query = select(Job.status, func.count()).filter_by(batch_id=batch_id, superseded=False).group_by(Job.status)
        with self._transaction() as session:
            return Counter(dict(session.execute(query).all()))

    def jobs(self, batch_id: str) -> Sequence[Job]:
        """Returns a batch's current jobs, without loading their reports."""
        query = select(Job).filter_by(batch_id=batch_id, superseded=False).options(defer(Job.report, raiseload=True))
        with self._transaction() as session:
            return session.scalars(query.order_by(Job.folder)).all()

    def artifacts(self, batch_id: str) -> dict[str, list[Artifact]]:
        """Returns the artifacts of a batch's current jobs, by job id."""
        columns = JobArtifact.job_id, JobArtifact.name, JobArtifact.bytes, JobArtifact.sha256
        query = select(*columns).join(Job).filter_by(batch_id=batch_id, superseded=False).order_by(JobArtifact.name)
        found = defaultdict(list)
        with self._transaction() as session:
            for job_id, name, size, digest in session.execute(query):
                found[job_id].append(Artifact(name=name, bytes=size, sha256=digest))
        return found

    def delete(self, batch_id: str) -> None:
        while True:
            with self._transaction(Lock.SUBMISSION) as session:
                if not delete_batch_step(session, batch_id, self._database.has_room_for_bulk_deletion()):
                    return
