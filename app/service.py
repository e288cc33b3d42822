"""The state that all requests share."""

from dataclasses import dataclass, field
from typing import Annotated

from celery import Celery
from fastapi import Depends, Request

from workers.settings import Settings
from workers.store import Store


@dataclass
class Service:
    settings: Settings
    store: Store
    celery: Celery
    closing: bool = field(default=False, init=False)  # Ends long waits, so that the server can stop.
    waits: int = field(default=0, init=False)  # The number of open long polls and event streams.


async def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(service_of)]
