"""Models and sample inputs that are stored for later jobs, by content."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from workers.request import JobKind
from workers.store.blobs import NewBlob, release_blobs
from workers.store.database import Database, Lock
from workers.store.jobs import delete_jobs, is_id
from workers.store.paging import newest_first
from workers.store.tables import Job, Upload, UploadKind, now


def delete_upload(session: Session, upload: Upload) -> None:
    session.execute(delete(Upload).filter_by(sha256=upload.sha256, owner=upload.owner, kind=upload.kind))
    release_blobs(session, [upload.sha256])
    delete_jobs(session, Job.model_sha256 == upload.sha256, Job.owner == upload.owner, Job.kind == JobKind.INSPECTION)


class Uploads:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def add(self, owner: str, kind: UploadKind, name: str, blob: NewBlob) -> tuple[Upload, bool]:
        """Also says whether it is new."""
        with self._transaction(Lock.SUBMISSION) as session:
            if known := session.get(Upload, (blob.sha256, owner, kind)):
                known.used_at = now()
                return known, False
            times = {"created_at": now(), "used_at": now()}
            session.add(new := Upload(sha256=blob.sha256, owner=owner, kind=kind, name=name, bytes=blob.bytes, **times))
            return new, True

    def get(self, owner: str, kind: UploadKind, digest: str) -> Upload | None:
        with self._transaction() as session:
            return session.get(Upload, (digest, owner, kind)) if is_id(digest) else None

    def page(self, owner: str, kind: UploadKind, limit: int, after: Upload | None) -> Sequence[Upload]:
        query = newest_first(select(Upload).filter_by(owner=owner, kind=kind), Upload.sha256, limit, after)
        with self._transaction() as session:
            return session.scalars(query).all()

    def inspections(self, model: Upload) -> Sequence[Job]:
        """Newest first."""
        query = select(Job).filter_by(model_sha256=model.sha256, owner=model.owner, kind=JobKind.INSPECTION)
        with self._transaction() as session:
            return session.scalars(query.order_by(Job.created_at.desc())).all()

    def delete(self, upload: Upload) -> None:
        with self._transaction(Lock.SUBMISSION) as session:
            delete_upload(session, upload)
