"""What every request works with."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from celery import Celery
from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from workers.settings import Settings
from workers.store import Store

State = TypeVar("State")

_QUICKEST_POLL, _SLOWEST_POLL = 0.02, 0.25


@dataclass
class Service:
    settings: Settings
    store: Store
    celery: Celery
    closing: bool = field(default=False, init=False)  # Ends long waits, so that the server can stop.

    async def follow(
        self, read: Callable[[], State], has_ended: Callable[[State], bool], seconds: float
    ) -> AsyncIterator[State]:
        """The state, again and again, until it has ended or the time is up. Holds no thread in between."""
        started = time.monotonic()
        while True:
            yield (state := await run_in_threadpool(read))
            waited = time.monotonic() - started
            if has_ended(state) or waited >= seconds or self.closing:
                return
            await asyncio.sleep(min(max(waited / 50, _QUICKEST_POLL), _SLOWEST_POLL))

    async def wait_for(self, read: Callable[[], State], has_ended: Callable[[State], bool], seconds: float) -> State:
        async for state in self.follow(read, has_ended, seconds):
            latest = state
        return latest


async def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(service_of)]
