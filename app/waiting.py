"""Long polling: holds a request open until a job or a batch has ended, without holding a thread."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from fastapi.concurrency import run_in_threadpool

from app.access import Caller

State = TypeVar("State")

_QUICKEST_POLL, _SLOWEST_POLL = 0.02, 0.25
_POLLS_PER_SECOND = 50  # All open waits share this rate.


async def follow(
    caller: Caller, read: Callable[[], State], has_ended: Callable[[State], bool], seconds: float
) -> AsyncIterator[State]:
    """Polls and yields the state until it has ended, the time is up or the client has gone.

    Raises ProblemError once the caller's key no longer works.
    """

    def read_again() -> State:
        caller.confirm()
        return read()

    service, started = caller.service, time.monotonic()
    yield (state := await run_in_threadpool(read))
    while not (has_ended(state) or service.closing) and (waited := time.monotonic() - started) < seconds:
        service.waits += 1
        try:
            pause = max(min(waited / 50, _SLOWEST_POLL), _QUICKEST_POLL, service.waits / _POLLS_PER_SECOND)
            await asyncio.sleep(min(pause, seconds - waited))
        finally:
            service.waits -= 1
        if await caller.request.is_disconnected():
            return
        yield (state := await run_in_threadpool(read_again))


async def wait_for(
    caller: Caller, read: Callable[[], State], has_ended: Callable[[State], bool], seconds: float
) -> State:
    async for state in follow(caller, read, has_ended, seconds):
        latest = state
    return latest
