"""Reads and deletes batches. A batch's state is derived from its jobs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import delete, func, select
from sqlalchemy.orm import defer

from converters.manifest import Artifact
from workers.store.database import Database, Lock
from workers.store.jobs import delete_jobs, is_id
from workers.store.paging import Page, PageRequest, named_like, read_page
from workers.store.tables import Batch, Job, JobArtifact


class Batches:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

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
        with self._transaction(Lock.SUBMISSION) as session:
            delete_jobs(session, Job.batch_id == batch_id)
            session.execute(delete(Batch).filter_by(id=batch_id))
