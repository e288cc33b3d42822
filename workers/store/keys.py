"""API keys. A key is 256 random bits, so a fast hash is enough: there is nothing to guess."""

import hashlib
import secrets
from collections.abc import Sequence

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session, aliased

from workers.store.database import Database, Lock
from workers.store.tables import NOBODY, ApiKey, Batch, Job, Upload, new_id, now


class KeyNameError(Exception):
    pass


def _hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _new_secret() -> str:
    return f"ld_{secrets.token_urlsafe(32)}"


def _named(session: Session, name: str) -> ApiKey:
    if (key := session.scalar(select(ApiKey).filter_by(name=name))) is None:
        raise KeyNameError(f'there is no key "{name}"; `lowerdeck keys list` shows them')
    return key


class Keys:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def create(self, name: str) -> str:
        with self._transaction(Lock.SUBMISSION) as session:
            if session.scalar(select(exists().where(ApiKey.name == name))):
                raise KeyNameError(f'there is a key "{name}" already; `lowerdeck keys rotate` gives it a new secret')
            session.add(ApiKey(id=new_id(), name=name, sha256=_hashed(secret := _new_secret()), created_at=now()))
        return secret

    def rotate(self, name: str) -> str:
        """Returns a new secret for a key, which keeps its jobs, and works again if it was revoked."""
        with self._transaction() as session:
            key = _named(session, name)
            key.sha256, key.revoked_at = _hashed(secret := _new_secret()), None
        return secret

    def revoke(self, name: str) -> None:
        with self._transaction() as session:
            key = _named(session, name)
            key.revoked_at = key.revoked_at or now()

    def adopt(self, name: str) -> None:
        """Makes the key the owner of the jobs, batches and uploads from before the first key."""
        with self._transaction(Lock.SUBMISSION) as session:
            owner, twin = _named(session, name).id, aliased(Upload)
            has_twin = exists().where(twin.owner == owner, twin.sha256 == Upload.sha256, twin.kind == Upload.kind)
            session.execute(delete(Upload).where(Upload.owner == NOBODY, has_twin))
            session.execute(update(Upload).filter_by(owner=NOBODY).values(owner=owner))
            for table in (Job, Batch):
                session.execute(update(table).filter_by(owner=NOBODY).values(owner=owner, idempotency_key=None))

    def all(self) -> Sequence[ApiKey]:
        with self._transaction() as session:
            return session.scalars(select(ApiKey).order_by(ApiKey.name)).all()

    def exist(self) -> bool:
        """True if any key exists. Revoked keys count, so that revoking the last one doesn't open the service."""
        with self._transaction() as session:
            return bool(session.scalar(select(exists().select_from(ApiKey))))

    def find(self, secret: str) -> ApiKey | None:
        with self._transaction() as session:
            return session.scalar(select(ApiKey).filter_by(sha256=_hashed(secret), revoked_at=None))
