"""The worker process: Celery, and a thread that looks after lost jobs and lost messages."""

import logging
import os
import socket
import threading
import warnings

from celery import Celery, signals
from celery.exceptions import SecurityWarning

from workers.queue import WAKE_TASK, make_celery, wake_a_worker
from workers.recovery import recover_abandoned_jobs
from workers.runner import Runner
from workers.settings import Settings
from workers.store import Store

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 1


def _sweep(runner: Runner, celery: Celery) -> None:
    while not runner.stopping.wait(_SWEEP_SECONDS):
        try:
            recover_abandoned_jobs(runner.settings, runner.store)
            if len(runner.running) < runner.settings.workers and runner.store.jobs.has_queued():
                wake_a_worker(celery)
        except Exception as failure:
            logger.warning("Can't look for waiting jobs: %s", failure)


def run_worker(settings: Settings) -> int:
    """Runs until SIGINT or SIGTERM. Jobs in progress go back to the queue."""
    runner, celery = Runner(settings, Store.open(settings)), make_celery(settings)
    os.chdir(settings.data_dir)  # Celery imports from the current folder, which may hold a user's own modules.
    warnings.filterwarnings(
        "ignore", category=SecurityWarning
    )  # Under root it advises a flag that only its own command has.

    @celery.task(name=WAKE_TASK)  # type: ignore[untyped-decorator]
    def convert_queued_jobs() -> None:
        runner.run_queued_jobs()

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(lambda **_: runner.stopping.set(), weak=False)
    threading.Thread(target=_sweep, args=(runner, celery), daemon=True).start()
    logger.info("Worker started, for %d job(s) at a time", settings.workers)
    # Threads are enough, since every conversion has a process of its own.
    worker = celery.Worker(
        hostname=f"lowerdeck-{os.getpid()}@{socket.gethostname()}",
        pool_cls="threads",
        concurrency=settings.workers,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    try:
        worker.start()
    finally:
        runner.stopping.set()
    return 0
