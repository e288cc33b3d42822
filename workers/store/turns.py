"""Chooses the next queued job.

Keys take turns. Within a key's turn single jobs go first, but every fourth comes from a waiting batch. Each worker
keeps its own count, which is fair enough and needs no lock.
"""

from collections import Counter
from collections.abc import Collection

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from workers.store.tables import Job, Status

_SINGLE_JOBS_IN_A_ROW = 3


def _next_owner(session: Session, queues: Collection[str], after: str | None) -> str | None:
    first = select(func.min(Job.owner)).where(Job.status == Status.QUEUED)
    if after is not None:
        first = first.where(Job.owner > after)
    owners = [session.scalar(first.where(Job.queue == queue)) for queue in queues]
    return min((owner for owner in owners if owner is not None), default=None)


def _oldest(session: Session, queues: Collection[str], *conditions: ColumnElement[bool]) -> str | None:
    """Returns the id of the first matching job. Each queue has its own query, which reads one row of the index."""
    order = Job.turn, Job.created_at
    first = select(*order, Job.id).where(Job.status == Status.QUEUED, *conditions).order_by(*order).limit(1)
    heads = [tuple(row) for queue in queues for row in session.execute(first.where(Job.queue == queue))]
    return str(min(heads)[-1]) if heads else None


class Turns:
    def __init__(self) -> None:
        self._last_owner: str | None = None
        self._single_jobs: Counter[str] = Counter()  # Each owner's single jobs since its last batch job.

    def next_job(self, session: Session, queues: Collection[str]) -> str | None:
        """Returns the next job's id, or None if no job is queued."""
        while True:
            owner = _next_owner(session, queues, self._last_owner)
            if owner is None and (owner := _next_owner(session, queues, None)) is None:
                return None
            job_id = None
            if self._single_jobs[owner] >= _SINGLE_JOBS_IN_A_ROW:
                job_id = _oldest(session, queues, Job.owner == owner, Job.turn > 0)
            if job_id := job_id or _oldest(session, queues, Job.owner == owner):  # Another worker may have won.
                return job_id

    def count(self, claimed: Job) -> None:
        self._last_owner = claimed.owner
        self._single_jobs[claimed.owner] = 0 if claimed.turn else self._single_jobs[claimed.owner] + 1
