"""Deletes what has not been used since a given time. `Blobs.collect` then frees the space."""

from datetime import datetime

from sqlalchemy import exists, or_, select

from workers.store.batches import delete_batch_step
from workers.store.database import Database, Lock
from workers.store.jobs import delete_jobs
from workers.store.tables import IS_CONVERSION, Batch, Job, Upload
from workers.store.uploads import delete_upload

_STEP = 500  # Submissions wait while a step runs.


def delete_some_older_than(database: Database, cutoff: datetime) -> int:
    """Deletes some expired rows, and returns their number. A batch expires with its last job."""
    in_bulk = database.has_room_for_bulk_deletion()
    step = _STEP if in_bulk else 1
    with database.transaction(Lock.SUBMISSION) as session:
        single = select(Job.id).where(Job.finished_at < cutoff, Job.batch_id.is_(None)).limit(step)
        deleted = delete_jobs(session, Job.id.in_(session.scalars(single).all()))

        is_recent = exists().where(Job.batch_id == Batch.id, or_(Job.finished_at.is_(None), Job.finished_at >= cutoff))
        if batch_id := session.scalar(select(Batch.id).where(Batch.created_at < cutoff, ~is_recent).limit(1)):
            deleted += delete_batch_step(session, batch_id, in_bulk)

        uses = [
            exists().where(column == Upload.sha256, Job.owner == Upload.owner, IS_CONVERSION)
            for column in (Job.model_sha256, Job.inputs_sha256)
        ]
        for upload in session.scalars(select(Upload).where(Upload.used_at < cutoff, ~or_(*uses)).limit(step)).all():
            delete_upload(session, upload)
            deleted += 1
    return deleted
