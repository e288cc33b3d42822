"""The worker process."""

import logging
import os
import socket
import threading
import warnings
from contextlib import closing

from celery import signals
from celery.exceptions import SecurityWarning

from workers.admission import why_not_to_serve
from workers.confinement import gaps
from workers.launcher import JobLauncher, without_secrets
from workers.queue import WAKE_TASK, broker_queue, make_celery
from workers.runner import Runner
from workers.settings import Settings
from workers.store import Store
from workers.upkeep import Upkeep

logger = logging.getLogger(__name__)


class MustNotServe(Exception):
    pass


def run_worker(settings: Settings) -> int:
    """Runs until a signal. SIGTERM lets running jobs finish first; SIGINT puts them back in the queue."""
    os.chdir(settings.folder("."))  # Celery imports from the current folder, which may hold a user's own modules.
    for gap in gaps() if settings.confine_jobs else ():
        logger.warning(gap)
    # The jobs' processes get no secrets, because they run code generated from an upload.
    with closing(JobLauncher(without_secrets(settings.pass_environment), warm_for=settings.targets)) as launcher:
        if reason := why_not_to_serve(settings, store := Store(settings)):
            raise MustNotServe(reason)
        _serve(Runner(settings, store, launcher))
    return 0


def _serve(runner: Runner) -> None:
    settings, celery = runner.settings, make_celery(runner.settings)
    upkeep = Upkeep(runner, celery)
    # Under root, Celery recommends a flag that only the `celery` command has.
    warnings.filterwarnings("ignore", category=SecurityWarning)

    @celery.task(name=WAKE_TASK)  # type: ignore[untyped-decorator]
    def convert_queued_jobs() -> None:
        runner.run_queued_jobs()

    def on_signal(sig: str, **_: object) -> None:
        patience = settings.drain_seconds if sig == "SIGTERM" and not runner.draining.is_set() else 0
        runner.draining.set()
        timer = threading.Timer(patience, runner.stopping.set)
        timer.daemon = True
        timer.start()

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(on_signal, weak=False)
    # Threads are enough, since every conversion has a process of its own.
    worker = celery.Worker(
        hostname=f"lowerdeck-{os.getpid()}@{socket.gethostname()}",
        pool_cls="threads",
        concurrency=settings.workers,
        queues=[broker_queue(queue) for queue in runner.queues],
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    upkeep.start()
    logger.info("Worker started, for %d job(s) at a time: %s", settings.workers, ", ".join(settings.targets))
    try:
        worker.start()
        while runner.running and not runner.stopping.wait(0.05):  # Celery doesn't wait if its broker is down.
            pass
    finally:
        runner.draining.set()
        runner.stopping.set()
        upkeep.withdraw()
