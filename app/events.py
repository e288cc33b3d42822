"""Streams the progress of a job or a batch as server-sent events."""

import json
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from fastapi.responses import StreamingResponse

from app import schemas
from app.access import Caller
from app.problems import ProblemError
from app.waiting import State, follow
from workers.store.database import UNAVAILABLE
from workers.store.tables import ACTIVE, Job

Event = tuple[str, dict[str, Any]]

_KEEP_ALIVE_SECONDS = 15


def job_changes(before: Job | None, job: Job) -> list[Event]:
    stages: list[Event] = [("stage", {"name": name}) for name in job.stages[len(before.stages) if before else 0 :]]
    change: list[Event] = (
        [] if before and before.status == job.status else [("status", {"id": job.id, "status": job.status})]
    )
    return change + stages if job.status in ACTIVE else stages + change


def batch_changes(before: schemas.Batch | None, batch: schemas.Batch) -> list[Event]:
    return [] if batch == before else [("progress", batch.model_dump(mode="json"))]


def event_stream(
    caller: Caller,
    read: Callable[[], State],
    has_ended: Callable[[State], bool],
    changes: Callable[[State | None, State], list[Event]],
) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        before, last_keep_alive = None, time.monotonic()
        # The stream ends if the job is deleted, the key is revoked, or the database is down. The client may reconnect.
        with suppress(ProblemError, *UNAVAILABLE):
            async for state in follow(caller, read, has_ended, math.inf):
                for event, data in changes(before, state):
                    yield f"event: {event}\ndata: {json.dumps(data)}\n\n"
                before = state
                if time.monotonic() - last_keep_alive > _KEEP_ALIVE_SECONDS:
                    last_keep_alive = time.monotonic()
                    yield ": waiting\n\n"

    read()  # Makes an unknown id a 404, before the stream starts.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)
