"""The tables. A change here needs a migration in migrations/versions."""

import unicodedata
import uuid
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, ForeignKey, Index, String, Text, TypeDecorator, false, true
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, validates

from workers.request import JobKind


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE = (Status.QUEUED, Status.RUNNING)
INSPECTION_QUEUE = "inspect"  # The other queues are named after their targets.
NOBODY = ""  # The owner of what is stored while there are no API keys.


class UploadKind(StrEnum):
    MODEL = "model"
    INPUTS = "inputs"


def now() -> datetime:
    return datetime.now(UTC)


def new_id() -> str:
    return uuid.uuid4().hex


class UtcTime(TypeDecorator[datetime]):
    """A datetime column in UTC. SQLite drops the time zone, so it is restored on reading."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Base(DeclarativeBase):
    pass


def folded(name: str) -> str:
    """Returns the form in which names are compared: without case, and with one encoding for each letter."""
    return unicodedata.normalize("NFKC", name).casefold()


class Searchable:
    """Keeps a folded copy of a row's name. SQLite, and PostgreSQL in the C locale, fold only ASCII letters."""

    folded_name: Mapped[str] = mapped_column(Text, server_default="")

    @validates("name", "model_name")
    def _keep_folded(self, _: str, name: str) -> str:
        self.folded_name = folded(name)
        return name


class Job(Searchable, Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index("ix_jobs_queue", "status", "queue", "owner", "turn", "created_at"),
        Index("ix_jobs_list", "owner", "created_at", "id"),
        Index("ix_jobs_list_by_status", "owner", "status", "created_at", "id"),
        Index("ix_jobs_list_by_target", "owner", "target", "created_at", "id"),
        Index("ix_jobs_list_by_model", "owner", "model_sha256", "created_at", "id"),
        Index("ix_jobs_batch", "batch_id", "superseded", "status"),
        Index("ix_jobs_cache", "cache_key", "owner", "created_at"),
        Index("ix_jobs_idempotency", "idempotency_key", "owner", unique=True),
    )

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    kind: Mapped[str] = mapped_column(String(16), server_default=JobKind.CONVERSION)
    target: Mapped[str] = mapped_column(String(32))  # Empty for an inspection.
    queue: Mapped[str] = mapped_column(String(32), server_default="")  # A worker takes jobs from some of the queues.
    status: Mapped[str] = mapped_column(String(16))
    options: Mapped[dict[str, Any]] = mapped_column(JSON)
    model_name: Mapped[str] = mapped_column(Text)
    model_sha256: Mapped[str] = mapped_column(String(64), index=True)
    inputs_sha256: Mapped[str | None] = mapped_column(String(64), index=True)
    stages: Mapped[list[str]] = mapped_column(JSON)
    report: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    attempts: Mapped[int]
    lease: Mapped[str | None] = mapped_column(String(32))
    lease_expires_at: Mapped[datetime | None] = mapped_column(UtcTime)
    created_at: Mapped[datetime] = mapped_column(UtcTime, index=True)
    started_at: Mapped[datetime | None] = mapped_column(UtcTime)
    finished_at: Mapped[datetime | None] = mapped_column(UtcTime, index=True)
    owner: Mapped[str] = mapped_column(String(32), server_default=NOBODY)
    turn: Mapped[int] = mapped_column(BigInteger, server_default="0")  # The lowest runs first. A single job has 0.
    idempotency_key: Mapped[str | None] = mapped_column(String(255))
    use_cache: Mapped[bool] = mapped_column(server_default=true())
    cache_key: Mapped[str | None] = mapped_column(String(64))  # It is set if the result may be reused.
    cached: Mapped[bool] = mapped_column(server_default=false())
    batch_id: Mapped[str | None] = mapped_column(String(32))
    option_set: Mapped[str | None] = mapped_column(Text)
    folder: Mapped[str | None] = mapped_column(Text)  # The job's folder in its batch's archive.
    superseded: Mapped[bool] = mapped_column(server_default=false())  # True if a retry replaced the job.
    retry: Mapped[int] = mapped_column(server_default="0")  # 1 for the first retry of a batch's job, and so on.
    inputs_name: Mapped[str | None] = mapped_column(Text)
    verification: Mapped[str | None] = mapped_column(String(16))  # The report's verdict, copied for lists.


IS_CONVERSION = Job.kind == JobKind.CONVERSION  # Users see no other job.


class JobArtifact(Base):
    __tablename__ = "artifacts"

    job_id: Mapped[str] = mapped_column(String(32), ForeignKey("jobs.id"), primary_key=True)
    name: Mapped[str] = mapped_column(String(255), primary_key=True)
    bytes: Mapped[int] = mapped_column(BigInteger)
    sha256: Mapped[str] = mapped_column(String(64), index=True)


class DeviceCheck(Base):
    """The latest run of a job's bundle on one of its owner's devices."""

    __tablename__ = "device_checks"

    job_id: Mapped[str] = mapped_column(String(32), ForeignKey("jobs.id"), primary_key=True)
    device: Mapped[str] = mapped_column(String(200), primary_key=True)
    checked_at: Mapped[datetime] = mapped_column(UtcTime)
    verification: Mapped[dict[str, Any]] = mapped_column(JSON)


class Batch(Searchable, Base):
    __tablename__ = "batches"
    __table_args__ = (
        Index("ix_batches_list", "owner", "created_at", "id"),
        Index("ix_batches_idempotency", "idempotency_key", "owner", unique=True),
    )

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    owner: Mapped[str] = mapped_column(String(32))
    name: Mapped[str] = mapped_column(Text)
    request_sha256: Mapped[str] = mapped_column(String(64))
    idempotency_key: Mapped[str | None] = mapped_column(String(255))
    created_at: Mapped[datetime] = mapped_column(UtcTime)
    deleted: Mapped[dict[str, int] | None] = mapped_column(JSON(none_as_null=True))  # Job counts by last status.


class Upload(Searchable, Base):
    """A model or a set of sample inputs, stored for later jobs."""

    __tablename__ = "uploads"

    sha256: Mapped[str] = mapped_column(String(64), primary_key=True)
    owner: Mapped[str] = mapped_column(String(32), primary_key=True)
    kind: Mapped[str] = mapped_column(String(16), primary_key=True)
    name: Mapped[str] = mapped_column(Text)
    bytes: Mapped[int] = mapped_column(BigInteger)
    created_at: Mapped[datetime] = mapped_column(UtcTime)
    used_at: Mapped[datetime] = mapped_column(UtcTime)


class BlobHold(Base):
    """A claim on a blob that is being stored or removed. An expired hold marks the blob as possibly unused."""

    __tablename__ = "blob_holds"

    sha256: Mapped[str] = mapped_column(String(64), primary_key=True)
    holder: Mapped[str] = mapped_column(String(32), primary_key=True)
    expires_at: Mapped[datetime] = mapped_column(UtcTime, index=True)


class ApiKey(Base):
    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(String(32), primary_key=True)  # The `owner` of other rows.
    name: Mapped[str] = mapped_column(String(255), unique=True)
    sha256: Mapped[str] = mapped_column(String(64), unique=True)
    created_at: Mapped[datetime] = mapped_column(UtcTime)
    revoked_at: Mapped[datetime | None] = mapped_column(UtcTime)


class Worker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    targets: Mapped[list[str]] = mapped_column(JSON)
    slots: Mapped[int]
    expires_at: Mapped[datetime] = mapped_column(UtcTime)


class JobCount(Base):
    """Counts of ended jobs. They outlive the jobs, and are the same for all API processes."""

    __tablename__ = "totals"

    queue: Mapped[str] = mapped_column("target", String(32), primary_key=True)
    status: Mapped[str] = mapped_column(String(16), primary_key=True)
    jobs: Mapped[int] = mapped_column(BigInteger)
    cached: Mapped[int] = mapped_column(BigInteger)
    seconds: Mapped[float]
