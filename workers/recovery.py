"""Requeues the jobs of a lost worker, up to a limit of attempts, and deletes their work folders."""

import logging
import shutil

from converters.diagnostics import Code, error
from workers.job_files import work_folder
from workers.results import fail
from workers.settings import Settings
from workers.store import Store
from workers.store.tables import now

logger = logging.getLogger(__name__)


def recover_abandoned_jobs(settings: Settings, store: Store) -> None:
    folders = set(settings.folder("work").iterdir())  # Listed first: a job is claimed before its folder is made.
    running = store.leases.running()
    for folder in folders - {work_folder(settings, job) for job in running}:
        shutil.rmtree(folder, ignore_errors=True)
    for job in running:
        if job.lease_expires_at and job.lease_expires_at < now():
            logger.warning("Job %s lost its worker on attempt %d", job.id, job.attempts, extra={"job_id": job.id})
            if job.attempts < settings.max_attempts:
                store.leases.requeue(job, counts_as_attempt=True, only_if_expired=True)
            else:
                message = f"The job's worker was lost on each of {job.attempts} attempts."
                hint = "The model may exhaust the machine's memory. See the worker's log."
                fail(store, job, error(Code.WORKER_LOST, message, hint))
