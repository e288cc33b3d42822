"""Accepts jobs and batches: handles idempotency keys, the cache, the queue's limit and the order of turns."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from workers.request import JobKind
from workers.store import cache
from workers.store.activity import count_ended
from workers.store.database import Database, Lock
from workers.store.tables import INSPECTION_QUEUE, Batch, Job, Status, Upload, UploadKind, new_id, now


class QueueFull(Exception):
    pass


class KeyReused(Exception):
    """An idempotency key was reused with a different request."""


class NotStored(Exception):
    def __init__(self, kind: UploadKind, digest: str) -> None:
        self.kind, self.digest = kind, digest


@dataclass(frozen=True)
class NewJob:
    """A requested job that is not in the table yet."""

    owner: str
    target: str
    options: dict[str, Any]
    model_name: str
    model_sha256: str
    inputs_sha256: str | None = None
    use_cache: bool = True
    idempotency_key: str | None = None
    batch_id: str | None = None
    option_set: str | None = None
    folder: str | None = None
    kind: JobKind = JobKind.CONVERSION
    inputs_name: str | None = None
    retry: int = 0

    @property
    def queue(self) -> str:
        return INSPECTION_QUEUE if self.kind == JobKind.INSPECTION else self.target

    def as_job(self) -> Job:
        start = {"status": Status.QUEUED, "stages": [], "attempts": 0, "turn": 0, "cached": False, "superseded": False}
        unset = dict.fromkeys(("report", "verification", "started_at", "finished_at"))
        return Job(id=new_id(), created_at=now(), queue=self.queue, **asdict(self), **start, **unset)

    @classmethod
    def repeating(cls, job: Job) -> "NewJob":
        same = cls(**{field.name: getattr(job, field.name) for field in fields(cls)})
        return replace(same, use_cache=False, retry=job.retry + 1)


Stored = Sequence[tuple[UploadKind, str]]  # The uploads that a request names by id.


class Submission:
    def __init__(self, database: Database, max_queued: int) -> None:
        self._database, self._max_queued = database, max_queued

    def answer_at_once(self, new_job: NewJob, stored: Stored = ()) -> Job | None:
        """Returns the job of a repeated request, or a new one from the cache. The upload then need not be stored.

        Returns None if there is neither, or raises QueueFull if the queue has no room.
        """
        with self._database.transaction(Lock.SUBMISSION) as session:
            job = self._answer(session, new_job, stored)
            if job is None:
                self._check_room(session, new_job.owner, 1, in_batch=False)
            return job

    def add_job(self, new_job: NewJob, stored: Stored = ()) -> Job:
        with self._database.transaction(Lock.SUBMISSION) as session:
            if (job := self._answer(session, new_job, stored)) is None:
                self._check_room(session, new_job.owner, 1, in_batch=False)
                session.add(job := new_job.as_job())
            return job

    def add_batch(self, batch: Batch, new_jobs: Sequence[NewJob], stored: Stored) -> Batch:
        with self._database.transaction(Lock.SUBMISSION) as session:
            same_key = select(Batch).filter_by(idempotency_key=batch.idempotency_key, owner=batch.owner)
            if batch.idempotency_key and (earlier := session.scalar(same_key)):
                if earlier.request_sha256 != batch.request_sha256:
                    raise KeyReused
                return earlier
            _use(session, batch.owner, stored)
            session.add(batch)
            self._queue_in_turns(session, new_jobs)
            return batch

    def retry(self, batch_id: str, statuses: Sequence[Status]) -> list[NewJob]:
        """Supersedes a batch's jobs that have these statuses with new jobs, since a job ends only once."""
        again = update(Job).where(Job.batch_id == batch_id, ~Job.superseded, Job.status.in_(statuses))
        with self._database.transaction(Lock.SUBMISSION) as session:
            replaced = session.scalars(again.values(superseded=True).returning(Job))
            new_jobs = [NewJob.repeating(job) for job in sorted(replaced, key=lambda job: job.turn)]
            self._queue_in_turns(session, new_jobs)
            return new_jobs

    def _answer(self, session: Session, new_job: NewJob, stored: Stored) -> Job | None:
        same_key = select(Job).filter_by(idempotency_key=new_job.idempotency_key, owner=new_job.owner)
        if new_job.idempotency_key and (earlier := session.scalar(same_key)):
            if any(
                getattr(earlier, x) != getattr(new_job, x)
                for x in ("target", "options", "model_sha256", "inputs_sha256")
            ):
                raise KeyReused
            return earlier
        _use(session, new_job.owner, stored)
        if (earlier := cache.find(session, job := new_job.as_job())) is None:
            return None
        for name, value in cache.result_of(earlier).items():
            setattr(job, name, value)
        session.add(job)
        session.flush()
        cache.copy_artifacts(session, earlier, job)
        count_ended(self._database, session, [job])
        return job

    def _check_room(self, session: Session, owner: str, wanted: int, in_batch: bool) -> None:
        """Raises QueueFull at the owner's limit. Batch jobs count separately, so a batch can't block single jobs."""
        of_its_kind = Job.turn > 0 if in_batch else Job.turn == 0
        theirs = select(func.count()).where(Job.status == Status.QUEUED, Job.owner == owner, of_its_kind)
        queued = session.scalars(theirs).one()
        if queued and queued + wanted > self._max_queued:
            kind = "batch jobs" if in_batch else "jobs"
            raise QueueFull(f"{queued:,} of your {kind} are waiting, and the limit is {self._max_queued:,}.")

    def _queue_in_turns(self, session: Session, new_jobs: Sequence[NewJob]) -> None:
        """Queues a batch from the turn that the owner's other batches have reached, so that they alternate."""
        if not new_jobs:
            return
        owner = new_jobs[0].owner
        self._check_room(session, owner, len(new_jobs), in_batch=True)
        heads = select(func.min(Job.turn)).where(Job.status == Status.QUEUED, Job.owner == owner, Job.turn > 0)
        turns = {x: session.scalar(heads.where(Job.queue == x)) or 1 for x in {new_job.queue for new_job in new_jobs}}
        for new_job in new_jobs:
            session.add(job := new_job.as_job())
            job.turn = turns[job.queue]
            turns[job.queue] += 1


def _use(session: Session, owner: str, stored: Stored) -> None:
    """Marks uploads as used, and locks their rows so that the blobs stay until the new jobs refer to them."""
    for kind, digest in sorted(set(stored)):
        touch = update(Upload).filter_by(sha256=digest, owner=owner, kind=kind).values(used_at=now())
        if session.scalar(touch.returning(Upload.sha256)) is None:
            raise NotStored(kind, digest)
