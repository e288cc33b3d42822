import json
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, File, Form, Query, Request, Response, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from app import schemas
from app.problems import ProblemError, documented
from app.service import Service, ServiceDependency
from converters.targets import TARGETS
from workers.store.tables import ACTIVE, Status

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"], responses=documented({422: "`invalid_request`"}))

NO_JOB = {404: "`job_not_found`"}
Wait = Annotated[
    float, Query(ge=0, le=86400, description="Hold the answer until the job ends, up to this many seconds.")
]

_KEEP_ALIVE_SECONDS = 15


def _options_table() -> str:
    """The options of all targets, for Swagger. The typed models are under Schemas."""
    rows: dict[tuple[str, str, str], list[str]] = {}
    for target in TARGETS.values():
        for name, field in target.options.model_fields.items():
            default = json.dumps(field.get_default(call_default_factory=True))
            rows.setdefault((name, default, field.description or ""), []).append(target.name)
    lines = [
        f"| `{name}` | {'all' if len(targets) == len(TARGETS) else ', '.join(targets)} | `{default}` | {text} |"
        for (name, default, text), targets in rows.items()
    ]
    return "\n".join(["| Option | Targets | Default | Meaning |", "|---|---|---|---|", *lines])


@router.post(
    "",
    status_code=202,
    summary="Convert a model",
    description="A refused model or a mismatch is a job with status `failed`, not an HTTP error.\n\n"
    + _options_table(),
    response_description="The job is queued or running. `Location` says where to ask again.",
    responses={
        200: {"model": schemas.Job, "description": "The job ended within `wait`."},
        **documented({400: "`bad_request`: the body is not a readable form."}),
        **documented({422: "`unknown_target`, `unknown_option`, `invalid_option` or `invalid_request`"}),
    },
)
async def create_job(
    service: ServiceDependency,
    request: Request,
    response: Response,
    model: Annotated[UploadFile, File(description="ONNX, StableHLO or TOSA, recognised by content.")],
    target: Annotated[str, Form(json_schema_extra={"enum": list(TARGETS)})],
    options: Annotated[str, Form(description="A JSON object with options from the table above.")] = "{}",
    inputs: Annotated[UploadFile | None, File(description="Sample inputs for verification, as .npz.")] = None,
    wait: Wait = 0,
) -> schemas.Job:
    samples = inputs.file if inputs and (inputs.filename or inputs.size) else None  # A blank picker sends a part.
    job = await run_in_threadpool(service.submit, target, options, model.filename or "", model.file, samples)
    await model.close()
    response.headers["Location"] = f"{request.scope.get('root_path', '')}/v1/jobs/{job.id}"
    if wait and (job := await service.wait_for(job.id, wait)).status not in ACTIVE:
        response.status_code = 200
    return schemas.Job.model_validate(job)


@router.get("", summary="List jobs, newest first", responses=documented(NO_JOB))
def list_jobs(
    service: ServiceDependency,
    status: Status | None = None,
    target: Annotated[str | None, Query(pattern=r"^\w+$")] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    after: Annotated[str | None, Query(description="`next` of the page before.")] = None,
) -> schemas.JobList:
    found = service.store.jobs.page(limit + 1, status, target, service.job(after) if after else None)
    jobs = [schemas.Job.model_validate(job) for job in found[:limit]]
    return schemas.JobList(jobs=jobs, next=jobs[-1].id if len(found) > limit else None)


@router.get("/{id}", summary="Get a job and its report", responses=documented(NO_JOB))
async def get_job(service: ServiceDependency, id: str, wait: Wait = 0) -> schemas.Job:
    return schemas.Job.model_validate(await service.wait_for(id, wait))


async def _events(service: Service, job_id: str) -> AsyncIterator[str]:
    status, sent, last_word = None, 0, time.monotonic()
    with suppress(ProblemError):  # The job was deleted.
        async for job in service.follow(job_id, math.inf):
            stages = [("stage", {"name": name}) for name in job.stages[sent:]]
            change = [("status", {"id": job.id, "status": job.status})] if job.status != status else []
            status, sent = job.status, len(job.stages)
            for event, data in change + stages if status in ACTIVE else stages + change:
                yield f"event: {event}\ndata: {json.dumps(data)}\n\n"
            if time.monotonic() - last_word > _KEEP_ALIVE_SECONDS:
                last_word = time.monotonic()
                yield ": waiting\n\n"


@router.get(
    "/{id}/events",
    summary="Follow a job as server-sent events",
    description="`stage` events name each stage as it starts. The last event is the `status` that the job ends in.",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}, **documented(NO_JOB)},
)
def job_events(service: ServiceDependency, id: str) -> StreamingResponse:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(service, service.job(id).id), media_type="text/event-stream", headers=headers)


@router.post("/{id}/cancel", summary="Cancel a job", responses=documented({**NO_JOB, 409: "`job_already_ended`"}))
def cancel_job(service: ServiceDependency, id: str) -> schemas.Job:
    return schemas.Job.model_validate(service.cancel(id))


@router.delete("/{id}", status_code=204, summary="Stop a job and delete its files", responses=documented(NO_JOB))
def delete_job(service: ServiceDependency, id: str) -> None:
    service.store.delete_job(service.job(id).id)
