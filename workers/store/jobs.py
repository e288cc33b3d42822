"""The job table, which is the truth about every job. Each change is one conditional update."""

import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Engine, delete, exists, or_, select, tuple_, update
from sqlalchemy.orm import Session, sessionmaker

from converters.report import Artifact, Report
from workers.store.tables import ACTIVE, Job, JobArtifact, Status

_NO_LEASE = {"lease": None, "lease_expires_at": None}


def _now() -> datetime:
    return datetime.now(UTC)


def _update(session: Session, *conditions: ColumnElement[bool], **values: Any) -> Job | None:
    statement = update(Job).where(*conditions).values(**values).returning(Job)
    return session.scalars(statement, execution_options={"synchronize_session": False}).first()


def _holds(job: Job) -> tuple[ColumnElement[bool], ...]:
    """The job is still in the state that its holder saw."""
    return Job.id == job.id, Job.status == job.status, Job.lease == job.lease


class Jobs:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._transaction = sessionmaker(engine, expire_on_commit=False).begin

    def create(
        self,
        target: str,
        options: dict[str, Any],
        model_name: str,
        model_sha256: str,
        inputs_sha256: str | None,
    ) -> Job:
        job = Job(
            id=uuid.uuid4().hex,
            target=target,
            status=Status.QUEUED,
            options=options,
            model_name=model_name,
            model_sha256=model_sha256,
            inputs_sha256=inputs_sha256,
            stages=[],
            attempts=0,
            created_at=_now(),
        )
        with self._transaction() as session:
            session.add(job)
        return job

    def get(self, job_id: str) -> Job | None:
        with self._transaction() as session:
            return session.get(Job, job_id) if job_id.isalnum() else None

    def page(self, limit: int, status: str | None, target: str | None, after: Job | None) -> Sequence[Job]:
        """Newest first."""
        query = select(Job).order_by(Job.created_at.desc(), Job.id.desc()).limit(limit)
        query = query.filter_by(**{key: value for key, value in (("status", status), ("target", target)) if value})
        if after:
            query = query.where(tuple_(Job.created_at, Job.id) < (after.created_at, after.id))
        with self._transaction() as session:
            return session.scalars(query).all()

    def artifacts(self, job_id: str) -> list[Artifact]:
        with self._transaction() as session:
            rows = session.scalars(select(JobArtifact).filter_by(job_id=job_id).order_by(JobArtifact.name))
            return [Artifact(name=row.name, bytes=row.bytes, sha256=row.sha256) for row in rows]

    def has_queued(self) -> bool:
        with self._transaction() as session:
            return bool(session.scalar(select(exists().where(Job.status == Status.QUEUED))))

    def claim_next(self, lease_seconds: float) -> Job | None:
        oldest = select(Job.id).filter_by(status=Status.QUEUED).order_by(Job.created_at).limit(1)
        with self._transaction() as session:
            return _update(
                session,
                Job.id == oldest.with_for_update(skip_locked=True).scalar_subquery(),
                Job.status == Status.QUEUED,
                status=Status.RUNNING,
                attempts=Job.attempts + 1,
                stages=[],
                started_at=_now(),
                lease=uuid.uuid4().hex,
                lease_expires_at=_now() + timedelta(seconds=lease_seconds),
            )

    def renew(self, job: Job, lease_seconds: float, stages: list[str]) -> bool:
        """False when the job is no longer ours: it was cancelled, deleted, or given to another worker."""
        expiry = _now() + timedelta(seconds=lease_seconds)
        with self._transaction() as session:
            return _update(session, *_holds(job), lease_expires_at=expiry, stages=stages) is not None

    def requeue(self, job: Job, counts_as_attempt: bool) -> None:
        attempts = job.attempts - (not counts_as_attempt)
        with self._transaction() as session:
            _update(session, *_holds(job), status=Status.QUEUED, attempts=attempts, stages=[], **_NO_LEASE)

    def abandoned(self) -> Sequence[Job]:
        with self._transaction() as session:
            return session.scalars(
                select(Job).filter_by(status=Status.RUNNING).where(Job.lease_expires_at < _now())
            ).all()

    def finish(self, job: Job, status: Status, report: Report, artifacts: Sequence[Artifact]) -> bool:
        """Ends a job once: the status, the report and the artifacts become visible together."""
        conditions = (Job.id == job.id, Job.status.in_(ACTIVE)) if status is Status.CANCELLED else _holds(job)
        result = {"report": report.model_dump(mode="json"), "stages": [stage.name for stage in report.stages]}
        with self._transaction() as session:
            if _update(session, *conditions, status=status, finished_at=_now(), **result, **_NO_LEASE) is None:
                return False
            session.add_all(JobArtifact(job_id=job.id, **artifact.model_dump()) for artifact in artifacts)
            return True

    def delete(self, job_id: str) -> set[str]:
        """Returns the blobs that the job used."""
        with self._transaction() as session:
            job = _update(session, Job.id == job_id, **_NO_LEASE)  # Locks the row against a worker that finishes.
            if job is None:
                return set()
            made = session.scalars(delete(JobArtifact).filter_by(job_id=job_id).returning(JobArtifact.sha256)).all()
            session.delete(job)
            return {*made, *filter(None, (job.model_sha256, job.inputs_sha256))}

    def uses_blob(self, digest: str) -> bool:
        uploaded = exists().where(or_(Job.model_sha256 == digest, Job.inputs_sha256 == digest))
        with self._transaction() as session:
            return bool(session.scalar(select(uploaded | exists().where(JobArtifact.sha256 == digest))))
