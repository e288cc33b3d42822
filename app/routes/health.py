from collections.abc import Callable

from fastapi import APIRouter
from fastapi.responses import RedirectResponse

from app import schemas
from app.problems import ProblemError, documented
from app.service import ServiceDependency
from converters import __version__
from workers.queue import check_broker

router = APIRouter(tags=["Health"])


@router.get("/", include_in_schema=False)
async def home() -> RedirectResponse:
    return RedirectResponse("docs")


@router.get("/healthz", summary="Is the API process alive?")
async def healthz() -> schemas.Health:
    return schemas.Health(version=__version__)


@router.get(
    "/readyz",
    summary="Can it take jobs?",
    responses=documented({503: "`not_ready`: names the parts at fault."}),
)
def readyz(service: ServiceDependency) -> schemas.Health:
    checks: dict[str, Callable[[], object]] = {
        "database": service.store.jobs.has_queued,
        "broker": lambda: check_broker(service.celery),
        "blobs": service.store.blobs.check,
    }
    broken = []
    for part, check in checks.items():
        try:
            check()
        except Exception as failure:
            broken.append(f"{part} ({type(failure).__name__})")  # The message could hold a URL with a password.
    if broken:
        raise ProblemError(503, "not_ready", f"Can't reach: {', '.join(broken)}.")
    return schemas.Health(version=__version__)
