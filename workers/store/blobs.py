"""Stores files by SHA-256. The database serializes writes and removals, so a blob in use is never removed."""

import hashlib
import io
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, Self

from sqlalchemy import ColumnElement, delete, exists, or_, select, update
from sqlalchemy.orm import Session

from workers.store.blob_backends import BlobBackend
from workers.store.database import UNAVAILABLE, Database, Lock
from workers.store.tables import BlobHold, Job, JobArtifact, Upload, new_id, now

LONGEST_WRITE = timedelta(hours=24)
_LONGEST_REMOVAL = timedelta(minutes=5)  # Longer than S3's timeouts and retries together.
_REMOVER = "removing"  # This holder marks a blob that is being removed.


@dataclass(frozen=True)
class NewBlob:
    """Bytes that are about to be stored."""

    sha256: str
    bytes: int
    open: Callable[[], AbstractContextManager[BinaryIO]]

    @classmethod
    def of(cls, source: Path | BinaryIO | str) -> Self:
        def opened() -> AbstractContextManager[BinaryIO]:
            if isinstance(source, Path):
                return source.open("rb")
            if isinstance(source, str):
                return io.BytesIO(source.encode())
            source.seek(0)
            return nullcontext(source)

        with opened() as file:
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            return cls(digest.hexdigest(), file.seek(0, io.SEEK_END), opened)


def release_blobs(session: Session, digests: Iterable[str | None]) -> None:
    """Marks blobs for `Blobs.collect`, which removes the unused ones. Call it in the transaction that drops a use."""
    holder = new_id()
    session.add_all(BlobHold(sha256=digest, holder=holder, expires_at=now()) for digest in set(digests) if digest)


class Blobs:
    def __init__(self, database: Database, backend: BlobBackend) -> None:
        self._database, self.backend = database, backend

    @contextmanager
    def storing(self, blobs: Sequence[NewBlob]) -> Iterator[None]:
        """Stores blobs. The block must add the rows that use them: any blob that is unused at its end is removed."""
        distinct, holder = {blob.sha256: blob for blob in blobs}, new_id()
        with self._database.transaction(Lock.BLOBS) as session:
            session.add_all(BlobHold(sha256=x, holder=holder, expires_at=now() + LONGEST_WRITE) for x in distinct)
        try:
            while self._is_being_removed(list(distinct)):  # A removal may predate our holds, but can't start now.
                time.sleep(0.1)
            for digest, blob in distinct.items():
                if not self.backend.has(digest):
                    with blob.open() as source:
                        self.backend.put(digest, source)
            yield
        finally:
            with suppress(OSError, *UNAVAILABLE):  # The holds expire by themselves.
                self._release_holds(list(distinct), holder)

    def _release_holds(self, digests: list[str], holder: str) -> None:
        ours = BlobHold.sha256.in_(digests), BlobHold.holder == holder
        with self._database.transaction(Lock.BLOBS) as session:
            session.execute(delete(BlobHold).where(*ours, _is_used()), execution_options={"synchronize_session": False})
            unused = session.scalars(update(BlobHold).where(*ours).values(expires_at=now()).returning(BlobHold.sha256))
            leftovers = unused.all()
        for digest in leftovers:
            self._remove_if_unused(digest)

    def collect(self, most: int = 1000) -> int:
        """Removes the unused blobs among those with an expired hold. Returns how many it examined."""
        with self._database.transaction() as session:
            expired = select(BlobHold.sha256).where(BlobHold.expires_at <= now()).distinct().limit(most)
            digests = session.scalars(expired).all()
        for digest in digests:
            self._remove_if_unused(digest)
        return len(digests)

    def _is_being_removed(self, digests: list[str]) -> bool:
        removal = exists().where(BlobHold.sha256.in_(digests), BlobHold.holder == _REMOVER, BlobHold.expires_at > now())
        with self._database.transaction() as session:
            return bool(session.scalar(select(removal)))

    def _remove_if_unused(self, digest: str) -> None:
        """Removes an unused blob outside the lock, since a slow backend would block every lease renewal."""
        if not self._claim_for_removal(digest):
            return
        ours = BlobHold.sha256 == digest, BlobHold.holder == _REMOVER
        try:
            self.backend.remove(digest)
        except OSError:
            with self._database.transaction() as session:
                session.execute(update(BlobHold).where(*ours).values(expires_at=now()))
            raise
        with self._database.transaction() as session:
            session.execute(delete(BlobHold).where(*ours))

    def _claim_for_removal(self, digest: str) -> bool:
        with self._database.transaction(Lock.BLOBS) as session:
            holds = session.execute(select(BlobHold, _is_used()).filter_by(sha256=digest)).all()
            expired = [hold for hold, _ in holds if hold.expires_at <= now()]
            is_unused = bool(holds) and len(expired) == len(holds) and not holds[0][1]
            for hold in expired:
                session.delete(hold)
            session.flush()
            if is_unused:
                session.add(BlobHold(sha256=digest, holder=_REMOVER, expires_at=now() + _LONGEST_REMOVAL))
            return is_unused


def _is_used() -> ColumnElement[bool]:
    """Returns the SQL condition that a job, an artifact or an upload uses the blob of a BlobHold row."""
    columns = Job.model_sha256, Job.inputs_sha256, JobArtifact.sha256, Upload.sha256
    return or_(*(exists().where(column == BlobHold.sha256).correlate(BlobHold) for column in columns))
