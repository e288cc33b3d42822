"""Stores the results of `lowerdeck verify --device` beside their job."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import delete, select

from workers.store.database import Database, Lock
from workers.store.tables import DeviceCheck, Job, now

MOST_DEVICES = 100  # A job keeps this many results, and drops the oldest beyond them.


class DeviceChecks:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def of(self, job_id: str) -> Sequence[DeviceCheck]:
        with self._transaction() as session:
            return session.scalars(select(DeviceCheck).filter_by(job_id=job_id).order_by(DeviceCheck.device)).all()

    def put(self, job_id: str, device: str, verification: dict[str, Any]) -> DeviceCheck | None:
        """Stores a result in place of the device's earlier one. Returns None if the job was deleted."""
        with self._transaction(Lock.SUBMISSION) as session:  # Deleting a job takes the same lock.
            if session.scalar(select(Job.id).filter_by(id=job_id)) is None:
                return None
            check = session.merge(
                DeviceCheck(job_id=job_id, device=device, checked_at=now(), verification=verification)
            )
            newest_first = select(DeviceCheck.device).filter_by(job_id=job_id).order_by(DeviceCheck.checked_at.desc())
            surplus = session.scalars(newest_first.offset(MOST_DEVICES)).all()
            session.execute(delete(DeviceCheck).filter_by(job_id=job_id).where(DeviceCheck.device.in_(surplus)))
            return check
