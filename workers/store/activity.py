"""The figures for monitoring: live workers, the queue, and totals of ended jobs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from workers.store.database import Database
from workers.store.tables import ACTIVE, Job, JobCount, Worker, now


def count_ended(database: Database, session: Session, jobs: Iterable[Job]) -> None:
    """Adds jobs to the totals. Call it in the transaction that ends them, so that each counts once."""
    groups: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.queue, job.status].append(job)
    for (queue, status), group in sorted(groups.items()):  # A fixed order prevents deadlocks.
        seconds = sum((x.finished_at - x.started_at).total_seconds() for x in group if x.started_at and x.finished_at)
        added = {"jobs": len(group), "cached": sum(job.cached for job in group), "seconds": seconds}
        sums = {name: getattr(JobCount, name) + amount for name, amount in added.items()}
        first = database.insert(JobCount).values(queue=queue, status=status, **added)
        session.execute(first.on_conflict_do_update(index_elements=["target", "status"], set_=sums))


class Activity:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def announce_worker(self, worker_id: str, targets: list[str], slots: int, seconds: float) -> None:
        with self._transaction() as session:
            session.execute(delete(Worker).where(Worker.expires_at < now()))
            session.merge(Worker(id=worker_id, targets=targets, slots=slots, expires_at=now() + timedelta(0, seconds)))

    def withdraw_worker(self, worker_id: str) -> None:
        with self._transaction() as session:
            session.execute(delete(Worker).filter_by(id=worker_id))

    def workers(self) -> Sequence[Worker]:
        with self._transaction() as session:
            return session.scalars(select(Worker).where(Worker.expires_at >= now())).all()

    def active_jobs(self) -> dict[tuple[str, str], tuple[int, datetime]]:
        """Returns the number of jobs and the creation time of the oldest, by queue and status."""
        query = select(Job.queue, Job.status, func.count(), func.min(Job.created_at)).where(Job.status.in_(ACTIVE))
        with self._transaction() as session:
            rows = session.execute(query.group_by(Job.queue, Job.status))
            return {(queue, status): (count, oldest) for queue, status, count, oldest in rows}

    def totals(self) -> Sequence[JobCount]:
        with self._transaction() as session:
            return session.scalars(select(JobCount)).all()
