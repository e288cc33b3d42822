"""Gives jobs whose worker was lost another try, up to a limit."""

import logging
import shutil

from converters.diagnostics import Code, error
from workers.results import end_without_result
from workers.runner import work_folder
from workers.settings import Settings
from workers.store import Store
from workers.store.tables import Status

logger = logging.getLogger(__name__)


def recover_abandoned_jobs(settings: Settings, store: Store) -> None:
    for job in store.jobs.abandoned():
        logger.warning("Job %s lost its worker on attempt %d", job.id, job.attempts)
        if job.attempts < settings.max_attempts:
            store.jobs.requeue(job, counts_as_attempt=True)
        else:
            message = f"The job's worker was lost on each of {job.attempts} attempts."
            hint = "The model may exhaust the machine's memory. See the worker's log."
            end_without_result(store, job, Status.FAILED, error(Code.WORKER_LOST, message, hint))
        shutil.rmtree(work_folder(settings, job), ignore_errors=True)
