"""Models and sample inputs that are stored for later jobs, by content."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from workers.request import JobKind
from workers.store.blobs import NewBlob, release_blobs
from workers.store.database import Database, Lock
from workers.store.jobs import delete_jobs, is_id
from workers.store.paging import Page, PageRequest, named_like, read_page
from workers.store.tables import Job, Status, Upload, UploadKind, now


def _new_upload(owner: str, kind: UploadKind, name: str, digest: str, size: int) -> Upload:
    return Upload(sha256=digest, owner=owner, kind=kind, name=name, bytes=size, created_at=now(), used_at=now())


def _inspections_of(model: Upload) -> list[ColumnElement[bool]]:
    return [Job.model_sha256 == model.sha256, Job.owner == model.owner, Job.kind == JobKind.INSPECTION]


def delete_upload(session: Session, upload: Upload) -> None:
    session.execute(delete(Upload).filter_by(sha256=upload.sha256, owner=upload.owner, kind=upload.kind))
    release_blobs(session, [upload.sha256])
    delete_jobs(session, *_inspections_of(upload))


class Uploads:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def add(self, owner: str, kind: UploadKind, name: str, blob: NewBlob, renames: bool = True) -> tuple[Upload, bool]:
        """Returns the upload and whether it is new. A known one loses its failed inspections, and may be renamed."""
        with self._transaction(Lock.SUBMISSION) as session:
            if known := session.get(Upload, (blob.sha256, owner, kind)):
                known.name, known.used_at = name if renames else known.name, now()
                delete_jobs(session, *_inspections_of(known), Job.status == Status.FAILED)
                return known, False
            session.add(new := _new_upload(owner, kind, name, blob.sha256, blob.bytes))
            return new, True

    def add_from_job(self, job: Job, kind: UploadKind, name: str, digest: str, size: int) -> Upload | None:
        """Makes a job's file a stored upload. Returns None if the job, and so perhaps the blob, was deleted."""
        with self._transaction(Lock.SUBMISSION) as session:
            if session.get(Job, job.id) is None:
                return None
            if (upload := session.get(Upload, (digest, job.owner, kind))) is None:
                session.add(upload := _new_upload(job.owner, kind, name, digest, size))
            upload.used_at = now()
            return upload

    def get(self, owner: str, kind: UploadKind, digest: str) -> Upload | None:
        with self._transaction() as session:
            return session.get(Upload, (digest, owner, kind)) if is_id(digest) else None

    def page(self, owner: str, kind: UploadKind, name: str | None, wanted: PageRequest) -> Page[Upload]:
        theirs = select(Upload).where(Upload.owner == owner, Upload.kind == kind, *named_like(Upload, name))
        with self._transaction() as session:
            return read_page(session, theirs, Upload.sha256, wanted)

    def inspections(self, model: Upload) -> Sequence[Job]:
        """Returns the model's inspection jobs, newest first."""
        query = select(Job).where(*_inspections_of(model))
        with self._transaction() as session:
            return session.scalars(query.order_by(Job.created_at.desc())).all()

    def delete(self, upload: Upload) -> None:
        with self._transaction(Lock.SUBMISSION) as session:
            delete_upload(session, upload)
