"""Takes jobs from the table under a lease, and runs them."""

import logging
import shutil
import threading
import time
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError

from converters.diagnostics import Code, Diagnostic, error
from workers.results import end_without_result, publish
from workers.sandbox import Request, convert_in_child
from workers.settings import Settings
from workers.store import Store
from workers.store.tables import Job, Status

logger = logging.getLogger(__name__)

_RENEW_SECONDS = 0.5  # Also how soon a cancelled job stops.
_INTERRUPTED = error(Code.CANCELLED, "The job was taken from this worker.")


class Runner:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.stopping = threading.Event()
        self.running: set[str] = set()

    def run_queued_jobs(self) -> None:
        while not self.stopping.is_set() and (job := self.store.jobs.claim_next(self.settings.lease_seconds)):
            assert job.lease
            self.running.add(job.lease)
            started, folder = time.monotonic(), work_folder(self.settings, job)
            try:
                outcome = self._run(job, folder)
                logger.info("Job %s (%s) %s after %.1f s", job.id, job.target, outcome, time.monotonic() - started)
            except OSError as failure:
                logger.exception("Job %s failed", job.id)
                shutil.rmtree(folder, ignore_errors=True)
                reason = error(
                    Code.SERVER_ERROR, f"The worker's storage failed: {failure.strerror}.", "Check its disk."
                )
                end_without_result(self.store, job, Status.FAILED, reason)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                self.running.discard(job.lease)

    def _run(self, job: Job, folder: Path) -> str:
        blobs = self.store.blobs
        # Alone in its folder, so that external data can't name another upload.
        (folder / "source").mkdir(parents=True)
        (model := folder / "source" / "model").symlink_to(blobs.path(job.model_sha256))
        inputs = blobs.path(job.inputs_sha256) if job.inputs_sha256 else None
        request = Request(model=model, target=job.target, out=folder / "out", options=job.options, inputs=inputs)
        with _Lease(self, job) as lease:
            report = convert_in_child(request, self.settings, lease.watch)
            if _INTERRUPTED in report.diagnostics:
                self.store.jobs.requeue(job, counts_as_attempt=False)  # Does nothing if it is no longer ours.
                return "was interrupted"
            return report.status if publish(self.store, job, report, request.out) else "was interrupted"


def work_folder(settings: Settings, job: Job) -> Path:
    return settings.folder("work") / f"{job.id}-{job.lease}"


class _Lease:
    """Renews a job's lease from a thread of its own, since storing large results takes a while too."""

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
        seconds = self._runner.settings.lease_seconds
        while not self._lost and not self._done.wait(min(_RENEW_SECONDS, seconds / 4)):
            try:
                self._lost = not self._runner.store.jobs.renew(self._job, seconds, self._stages)
            except SQLAlchemyError as failure:
                logger.warning("Can't renew the lease of job %s: %s", self._job.id, failure)
