"""Prometheus metrics. Job and worker figures come from the database, so all API processes report the same."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from converters.targets import TARGETS
from workers.store import Store
from workers.store.database import UNAVAILABLE
from workers.store.tables import ACTIVE, INSPECTION_QUEUE, Status, now


def worker_slots(store: Store) -> dict[str, int]:
    workers = store.activity.workers()
    return {target: sum(worker.slots for worker in workers if target in worker.targets) for target in TARGETS}


class _FromDatabase(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        try:
            found = [*self._queue(), *self._totals()]
        except UNAVAILABLE:
            found = []
        yield GaugeMetricFamily("lowerdeck_database_up", "Whether the database answered.", bool(found))
        yield from found

    def _queue(self) -> Iterator[Metric]:
        active = self._store.activity.active_jobs()
        jobs = GaugeMetricFamily("lowerdeck_jobs", "Jobs that have not ended.", labels=["target", "status"])
        age = GaugeMetricFamily("lowerdeck_oldest_queued_seconds", "Age of the oldest queued job.", labels=["target"])
        slots = GaugeMetricFamily("lowerdeck_worker_slots", "Jobs that can run at a time.", labels=["target"])
        for queue in (*TARGETS, INSPECTION_QUEUE):
            for status in ACTIVE:
                jobs.add_metric([queue, status], active.get((queue, status), (0,))[0])
            waiting = active.get((queue, Status.QUEUED))
            age.add_metric([queue], (now() - waiting[1]).total_seconds() if waiting else 0)
        for target, count in worker_slots(self._store).items():
            slots.add_metric([target], count)
        yield from (jobs, age, slots)

    def _totals(self) -> Iterator[Metric]:
        labels, totals = ["target", "status"], self._store.activity.totals()
        for name, text, column in (
            ("lowerdeck_jobs_ended", "Jobs that have ended.", "jobs"),
            ("lowerdeck_cache_hits", "Jobs that were answered from the cache.", "cached"),
            ("lowerdeck_job_seconds", "Time that ended jobs ran.", "seconds"),
        ):
            family = CounterMetricFamily(name, text, labels=labels)
            for total in totals:
                family.add_metric([total.queue, total.status], getattr(total, column))
            yield family


def make_registry(store: Store) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_FromDatabase(store))
    ProcessCollector(registry=registry)
    return registry


class TimeRequests:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app, text = app, "Time until this process began to answer."
        self._seconds = Histogram("lowerdeck_http_request_seconds", text, ["route", "status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "other")  # A path would let users add labels.
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, timed)
