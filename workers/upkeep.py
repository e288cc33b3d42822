"""A worker's background chores: heartbeats, recovering lost jobs and messages, and freeing space."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from celery import Celery

from workers.queue import wake_workers
from workers.recovery import recover_abandoned_jobs
from workers.references import forget_references
from workers.runner import Runner
from workers.store.blobs import LONGEST_WRITE
from workers.store.database import UNAVAILABLE
from workers.store.reserve import reserve_released
from workers.store.retention import delete_some_older_than
from workers.store.tables import new_id, now

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 1
_CLEANING_SECONDS = 600
_FORGETTING_SECONDS = 5


class Upkeep:
    def __init__(self, runner: Runner, celery: Celery) -> None:
        self._runner, self._celery = runner, celery
        self._settings, self._store = runner.settings, runner.store
        self._id = new_id()
        self._announced_at = self._database_away_at = -float("inf")

    def start(self) -> None:
        retention_seconds = (self._settings.retention_days or 1) * 86400
        chores = [
            (self._sweep, _SWEEP_SECONDS),
            (self._clean, max(min(_CLEANING_SECONDS, retention_seconds / 2), 0.5)),
            (lambda: forget_references(self._settings, self._store), _FORGETTING_SECONDS),
        ]
        for chore in chores:
            threading.Thread(target=self._repeat, args=chore, daemon=True).start()

    def withdraw(self) -> None:
        self._attempt(lambda: self._store.activity.withdraw_worker(self._id))

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        while not self._runner.draining.is_set():
            self._attempt(chore)
            self._runner.draining.wait(seconds)

    def _attempt(self, chore: Callable[[], None]) -> None:
        try:
            chore()
        except UNAVAILABLE as failure:
            if time.monotonic() - self._database_away_at > 10 * _SWEEP_SECONDS:
                logger.warning("The database can't be used: %s", getattr(failure, "orig", failure))
            self._database_away_at = time.monotonic()
        except Exception:
            logger.exception("A chore of the worker failed")

    def _sweep(self) -> None:
        settings, runner = self._settings, self._runner
        if not runner.may_serve():
            self._store.activity.withdraw_worker(self._id)
            return
        if time.monotonic() - self._announced_at > settings.lease_seconds / 4:
            lasts = settings.lease_seconds + 2 * _SWEEP_SECONDS
            self._store.activity.announce_worker(self._id, settings.targets, settings.workers, lasts)
            self._announced_at = time.monotonic()
        waiting = self._store.leases.waiting(runner.queues)
        if waiting and len(runner.running) < settings.workers and runner.storage_works():
            wake_workers(self._celery, waiting)
        # No lease could be renewed during a database outage, so live workers first get time to renew theirs.
        # The outage may have lasted until just before this sweep, a sweep's interval after it was last seen.
        if time.monotonic() - self._database_away_at > settings.lease_seconds + _SWEEP_SECONDS:
            recover_abandoned_jobs(settings, self._store)

    def _clean(self) -> None:
        """Removes the files after each step, so that a full disk has room again early."""
        days, total = self._settings.retention_days, 0
        with reserve_released(self._settings.data_dir):
            while not self._runner.draining.is_set():
                deleted = delete_some_older_than(self._store.database, now() - timedelta(days=days)) if days else 0
                total += deleted
                if not (self._store.blobs.collect() or deleted):
                    break
        if total:
            logger.info("Retention deleted %d jobs, batches and uploads", total)
        self._store.blobs.backend.tidy((now() - LONGEST_WRITE).timestamp())
