from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from app import schemas
from app.metrics import worker_slots
from app.problems import ProblemError, documented
from app.service import ServiceDependency
from converters import __version__
from workers.queue import check_broker

router = APIRouter(tags=["Health"])


@router.get("/healthz", summary="Is the API process alive?")
async def healthz() -> schemas.Health:
    return schemas.Health(version=__version__)


@router.get(
    "/readyz",
    summary="Can the service take jobs?",
    responses=documented({503: "`not_ready`: the detail names the parts that fail."}),
)
def readyz(service: ServiceDependency) -> schemas.Readiness:
    slots: dict[str, int] = {}
    checks: dict[str, Callable[[], object]] = {
        "database": lambda: slots.update(worker_slots(service.store)),
        "broker": lambda: check_broker(service.celery),
        "blobs": service.store.blobs.backend.check,
    }
    broken = []
    for part, check in checks.items():
        try:
            check()
        except Exception as failure:  # The message is left out, since it could hold a URL with a password.
            broken.append(f"{part} ({getattr(failure, 'strerror', None) or type(failure).__name__})")
    if slots and not any(slots.values()):
        broken.append("workers (none is running)")
    if broken:
        raise ProblemError(503, "not_ready", f"These parts don't work: {', '.join(broken)}.")
    return schemas.Readiness(version=__version__, worker_slots=slots)


@router.get("/metrics", summary="Metrics for Prometheus", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics), media_type="text/plain; version=0.0.4; charset=utf-8")
