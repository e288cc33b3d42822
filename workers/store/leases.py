"""Moves jobs from queued to ended. The table is the source of truth, and each change is one conditional update."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, exists, insert, select, update
from sqlalchemy.orm import Session

from converters.manifest import Artifact
from converters.report import Report
from workers.store import cache
from workers.store.activity import count_ended
from workers.store.database import Database, Lock
from workers.store.tables import ACTIVE, Job, JobArtifact, Status, new_id, now
from workers.store.turns import Turns

_NO_LEASE = {"lease": None, "lease_expires_at": None}


def _update(session: Session, *conditions: ColumnElement[bool], **values: Any) -> Sequence[Job]:
    statement = update(Job).where(*conditions).values(**values).returning(Job)
    return session.scalars(statement, execution_options={"synchronize_session": False}).all()


def _holds(job: Job) -> tuple[ColumnElement[bool], ...]:
    """Returns the SQL conditions that the job's status and lease are still those of `job`."""
    return Job.id == job.id, Job.status == job.status, Job.lease == job.lease


def _store_results(session: Session, endings: Sequence[tuple[Job, Report, Sequence[Artifact]]]) -> None:
    """Stores the results of jobs. Call it in the transaction that sets their status, so that all shows together."""
    results = [
        {
            "id": job.id,
            "report": report.model_dump(mode="json"),
            "verification": report.verification.status,
            "stages": [stage.name for stage in report.stages],
        }
        for job, report, _ in endings
    ]
    files = [{"job_id": job.id, **artifact.model_dump()} for job, _, artifacts in endings for artifact in artifacts]
    if endings:
        session.execute(update(Job), results, execution_options={"synchronize_session": False})
        session.execute(insert(JobArtifact), files)


class Leases:
    def __init__(self, database: Database) -> None:
        self._database, self._transaction = database, database.transaction
        self._turns = Turns()

    def waiting(self, queues: Collection[str]) -> list[str]:
        """Returns the queues that have a queued job."""
        with self._transaction() as session:
            queued = [exists().where(Job.status == Status.QUEUED, Job.queue == queue) for queue in queues]
            return [queue for queue, has in zip(queues, session.execute(select(*queued)).one(), strict=True) if has]

    def claim_next(self, queues: Collection[str], lease_seconds: float) -> Job | None:
        while True:
            with self._transaction() as session:
                if (job_id := self._turns.next_job(session, queues)) is None:
                    return None
                claimed = _update(
                    session,
                    Job.id == job_id,
                    Job.status == Status.QUEUED,  # Another worker may have claimed it first.
                    status=Status.RUNNING,
                    attempts=Job.attempts + 1,
                    stages=[],
                    started_at=now(),
                    lease=new_id(),
                    lease_expires_at=now() + timedelta(seconds=lease_seconds),
                )
            if claimed:
                self._turns.count(claimed[0])
                return claimed[0]

    def renew(self, job: Job, lease_seconds: float, stages: list[str]) -> bool:
        """Extends the lease. Returns False if the job was cancelled, deleted, or given to another worker."""
        expiry = now() + timedelta(seconds=lease_seconds)
        with self._transaction() as session:
            return bool(_update(session, *_holds(job), lease_expires_at=expiry, stages=stages))

    def requeue(self, job: Job, counts_as_attempt: bool, only_if_expired: bool = False) -> None:
        conditions = list(_holds(job))
        if only_if_expired:
            conditions.append(Job.lease_expires_at < now())
        attempts = job.attempts if counts_as_attempt else job.attempts - 1
        with self._transaction() as session:
            _update(session, *conditions, status=Status.QUEUED, attempts=attempts, stages=[], **_NO_LEASE)

    def running(self) -> Sequence[Job]:
        with self._transaction() as session:
            return session.scalars(select(Job).filter_by(status=Status.RUNNING)).all()

    def finish(self, job: Job, report: Report, artifacts: Sequence[Artifact]) -> bool:
        with self._transaction() as session:
            cache_key = cache.key_of(job) if cache.is_repeatable(report) else None
            ended = _update(
                session, *_holds(job), status=report.status, cache_key=cache_key, finished_at=now(), **_NO_LEASE
            )
            _store_results(session, [(one, report, artifacts) for one in ended])
            count_ended(self._database, session, ended)
            return bool(ended)

    def cancel(self, endings: Sequence[tuple[Job, Report, Artifact]]) -> None:
        """Cancels jobs without their leases. The lock keeps two requests from locking rows in different orders."""
        results = {job.id: (report, [artifact]) for job, report, artifact in endings}
        are_active = Job.id.in_(results), Job.status.in_(ACTIVE)
        with self._transaction(Lock.SUBMISSION) as session:
            ended = _update(session, *are_active, status=Status.CANCELLED, finished_at=now(), **_NO_LEASE)
            _store_results(session, [(job, *results[job.id]) for job in ended])
            count_ended(self._database, session, ended)

    def finish_from_cache(self, job: Job) -> bool:
        """Ends a job with the result of an identical one that ended while it was queued. False if there is none."""
        with self._transaction(Lock.SUBMISSION) as session:
            if (earlier := cache.find(session, job)) is None:
                return False
            for ended in _update(session, *_holds(job), **cache.result_of(earlier), **_NO_LEASE):
                cache.copy_artifacts(session, earlier, ended)
                count_ended(self._database, session, [ended])
            return True
