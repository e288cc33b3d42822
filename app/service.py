"""What the routes do, apart from HTTP."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Any, BinaryIO

from celery import Celery
from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from app.problems import ProblemError
from converters.diagnostics import Code, ConversionError, error
from converters.report import Artifact
from converters.targets import find_target
from workers.queue import wake_a_worker
from workers.results import end_without_result
from workers.store import Store
from workers.store.tables import ACTIVE, Job, Status

_POLL_SECONDS = 0.05


@dataclass
class Service:
    store: Store
    celery: Celery
    closing: bool = field(default=False, init=False)  # Ends long waits, so that the server can stop.

    def submit(self, target: str, options_text: str | None, name: str, model: BinaryIO, inputs: BinaryIO | None) -> Job:
        options = _json_object(options_text)
        find_target(target).parse_options(options)
        shown_name = "".join(c for c in name.replace("\\", "/").rpartition("/")[2] if c.isprintable())[:255]
        with self.store.blobs.adding() as put:
            job = self.store.jobs.create(target, options, shown_name, put(model), put(inputs) if inputs else None)
        wake_a_worker(self.celery)
        return job

    def job(self, job_id: str) -> Job:
        if (job := self.store.jobs.get(job_id)) is None:
            raise ProblemError(404, "job_not_found", "There is no job with this id.")
        return job

    async def follow(self, job_id: str, seconds: float) -> AsyncIterator[Job]:
        """The job, again and again, until it has ended or the time is up. Holds no thread in between."""
        deadline = time.monotonic() + seconds
        while True:
            yield (job := await run_in_threadpool(self.job, job_id))
            if job.status not in ACTIVE or time.monotonic() >= deadline or self.closing:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for(self, job_id: str, seconds: float) -> Job:
        async for job in self.follow(job_id, seconds):
            latest = job
        return latest

    def cancel(self, job_id: str) -> Job:
        end_without_result(
            self.store, self.job(job_id), Status.CANCELLED, error(Code.CANCELLED, "The job was cancelled.")
        )
        if (job := self.job(job_id)).status != Status.CANCELLED:
            raise ProblemError(409, "job_already_ended", f"The job has already {job.status}.")
        return job

    def artifacts(self, job_id: str) -> list[Artifact]:
        """Those of a job that has ended."""
        if (status := self.job(job_id).status) in ACTIVE:
            raise ProblemError(409, "job_not_ended", f"The job is still {status}. Wait for it with ?wait=SECONDS.")
        return self.store.jobs.artifacts(job_id)


def _json_object(text: str | None) -> dict[str, Any]:
    hint = 'Send an object, such as {"dims": {"batch_size": 1}}.'
    try:
        options = json.loads((text or "").removeprefix("\ufeff").strip() or "{}")  # Windows saves JSON with a BOM.
        json.dumps(options, ensure_ascii=False, allow_nan=False).encode()  # Refuses NaN and lone surrogates.
    except (ValueError, RecursionError) as invalid:
        raise ConversionError(error(Code.INVALID_OPTION, f"`options` is not valid JSON: {invalid}.", hint)) from None
    if not isinstance(options, dict):
        raise ConversionError(error(Code.INVALID_OPTION, "`options` is not a JSON object.", hint))
    return options


async def _service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_service_of)]
