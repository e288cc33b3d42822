"""Takes jobs from the table under a lease, and runs them."""

import errno
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from converters.diagnostics import Code, Diagnostic, error
from converters.report import Report
from workers.admission import why_not_to_serve
from workers.job_files import prepare, work_folder
from workers.launcher import JobLauncher
from workers.results import fail, publish
from workers.sandbox import convert_in_child
from workers.settings import Settings
from workers.store import Store
from workers.store.blob_backends.folder import check_room
from workers.store.database import UNAVAILABLE
from workers.store.tables import INSPECTION_QUEUE, Job

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_RENEW_SECONDS = 0.5  # This is also how soon a cancelled job stops.
_INTERRUPTED = error(Code.CANCELLED, "The job was taken from this worker.")
_DISK_FULL = os.strerror(errno.ENOSPC)


class Runner:
    def __init__(self, settings: Settings, store: Store, launcher: JobLauncher) -> None:
        self.settings, self.store, self._launcher = settings, store, launcher
        self.queues = [INSPECTION_QUEUE, *settings.targets]
        self.draining = threading.Event()  # No more jobs are taken.
        self.stopping = threading.Event()  # Running jobs go back to the queue.
        self.running: set[Job] = set()
        self._storage_failed = self._was_refused = False

    def run_queued_jobs(self) -> None:
        try:
            while not self.draining.is_set() and self.may_serve() and self.storage_works():
                if (job := self.store.leases.claim_next(self.queues, self.settings.lease_seconds)) is None:
                    return
                self._attempt(job)
        except (OSError, *UNAVAILABLE) as failure:  # A job that was claimed comes back when its lease expires.
            logger.warning("Jobs wait for the storage or the database: %s", getattr(failure, "orig", failure))

    def may_serve(self) -> bool:
        """True if the worker may still take jobs. The first API key may be created while the worker runs."""
        if not self._was_refused and (reason := why_not_to_serve(self.settings, self.store)):
            logger.error("Taking no more jobs. %s", reason)
            self._was_refused = True
        return not self._was_refused

    def storage_works(self) -> bool:
        """True if the disk and the blob store work. Otherwise jobs stay queued instead of using up their attempts."""
        try:
            check_room(self.settings.folder("work"), self.settings.min_free_mb)
            self.store.blobs.backend.check()
        except OSError as failure:
            if not self._storage_failed:
                logger.warning("Taking no jobs until the storage works again: %s", failure.strerror)
            self._storage_failed = True
        else:
            self._storage_failed = False
        return not self._storage_failed

    def _attempt(self, job: Job) -> None:
        about: dict[str, object] = {
            "job_id": job.id,
            "batch_id": job.batch_id,
            "target": job.queue,
            "attempt": job.attempts,
        }
        logger.info("Job %s (%s) started", job.id, job.queue, extra=about)
        started, folder = time.monotonic(), work_folder(self.settings, job)
        self.running.add(job)
        try:
            with _Lease(self, job) as lease:
                try:
                    outcome = self._run(job, folder, lease)
                except OSError as failure:
                    shutil.rmtree(folder, ignore_errors=True)
                    outcome = self._after_storage_failure(job, failure)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            self.running.discard(job)
        about |= {"outcome": outcome, "seconds": (seconds := round(time.monotonic() - started, 3))}
        logger.info("Job %s (%s) %s after %.1f s", job.id, job.queue, outcome, seconds, extra=about)

    def _run(self, job: Job, folder: Path, lease: "_Lease") -> str:
        if job.use_cache and self._despite_outages(lambda: self.store.leases.finish_from_cache(job)):
            return "came from the cache"
        request = prepare(self.settings, self.store.blobs.backend, job)
        report = convert_in_child(self._launcher, request, self.settings, lease.watch, scratch=folder)
        if _INTERRUPTED in report.diagnostics:
            self.store.leases.requeue(job, counts_as_attempt=False)  # Does nothing if it is no longer ours.
            return "was interrupted"
        if _ran_out_of_room(report):
            raise OSError(errno.ENOSPC, _DISK_FULL)
        if report.status == "failed":
            check_room(folder, self.settings.min_free_mb)  # Tools report a full disk as other errors.
        ended = self._despite_outages(lambda: publish(self.store, job, report, request.out))
        return report.status if ended else "was interrupted"

    def _after_storage_failure(self, job: Job, failure: OSError) -> str:
        cause = failure.strerror or str(failure)
        if job.attempts < self.settings.max_attempts:
            self.store.leases.requeue(job, counts_as_attempt=True)
            return f"was queued again ({cause})"
        message = f"The worker's storage failed on attempt {job.attempts}: {cause}."
        fail(self.store, job, error(Code.SERVER_ERROR, message, "Check its disk and the blob store."))
        return "failed"

    def _despite_outages(self, action: Callable[[], Result]) -> Result:
        """Retries `action` while the database is unavailable, so that a finished result is not lost."""
        while True:
            try:
                return action()
            except UNAVAILABLE:
                if self.stopping.wait(0.5):
                    raise


def _ran_out_of_room(report: Report) -> bool:
    machine = Code.INTERNAL_ERROR, Code.CONVERTER_CRASHED, Code.ARTIFACT_REJECTED, Code.NOT_VERIFIED
    return any(found.code in machine and _DISK_FULL in found.message for found in report.diagnostics)


class _Lease:
    """Renews a job's lease from a thread of its own, since fetching and storing large files takes a while too."""

    def __init__(self, runner: Runner, job: Job) -> None:
        self._runner, self._job = runner, job
        self._stages: list[str] = []
        self._lost = False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "_Lease":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def watch(self, stages: list[str]) -> Diagnostic | None:
        self._stages = stages
        return _INTERRUPTED if self._lost or self._runner.stopping.is_set() else None

    def _renew(self) -> None:
        seconds, failing = self._runner.settings.lease_seconds, False
        while not self._lost and not self._done.wait(min(_RENEW_SECONDS, seconds / 4)):
            try:
                self._lost, failing = not self._runner.store.leases.renew(self._job, seconds, self._stages), False
            except UNAVAILABLE:
                if not failing:
                    logger.warning("Can't renew the lease of job %s", self._job.id, extra={"job_id": self._job.id})
                failing = True
