import json
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from fastapi import File, Form, Query, Request, Response, UploadFile
from fastapi.concurrency import run_in_threadpool
from pydantic import AfterValidator

from app import schemas
from app.access import CallerDependency, guarded_router
from app.events import event_stream, job_changes
from app.operations import device_checks, jobs, results
from app.problems import documented
from app.results.comparison import Comparison
from app.routes.parameters import (
    BAD_BODY,
    EVENT_STREAM,
    QUEUE_FULL,
    SAMPLES,
    IdempotencyKey,
    Name,
    Paging,
    Wait,
    file_name,
    url_of,
)
from app.waiting import wait_for
from converters.targets import TARGETS
from workers.store.jobs import JobFilter
from workers.store.tables import Status

router = guarded_router("/v1/jobs", "Jobs")

NO_JOB = documented({404: "`job_not_found`"})


def _in_utc(time: datetime | None) -> datetime | None:
    try:
        return time and (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC))
    except OverflowError:
        raise ValueError("it is out of range") from None


Word = Annotated[str | None, Query(pattern=r"^\w+$")]
Time = Annotated[datetime | None, AfterValidator(_in_utc), Query(description="A time, in UTC unless it has an offset.")]


def _options_table() -> str:
    """Returns a Markdown table of all targets' options for Swagger UI, whose Schemas section has their types."""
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
    response_description="The job is queued or running. `Location` is the URL to poll.",
    responses={
        200: {"model": schemas.Job, "description": "The job ended within `wait`."},
        **documented({404: "`model_not_found` or `inputs_not_found`"}),
        **documented({422: "`unknown_target`, `unknown_option`, `invalid_option`, `invalid_request` or `key_reused`"}),
        **BAD_BODY,
        **QUEUE_FULL,
    },
)
async def create_job(
    caller: CallerDependency,
    request: Request,
    response: Response,
    *,
    model: Annotated[
        UploadFile | None, File(description="ONNX, TFLite, StableHLO or TOSA, alone or in a zip or a tar.")
    ] = None,
    target: Annotated[str, Form(json_schema_extra={"enum": list(TARGETS)})],
    options: Annotated[str, Form(description="A JSON object with options from the table above.")] = "{}",
    inputs: Annotated[UploadFile | None, File(description=SAMPLES)] = None,
    model_id: Annotated[str, Form(description="The id of a stored model, instead of `model`.")] = "",
    inputs_id: Annotated[str, Form(description="The id of stored sample inputs, instead of `inputs`.")] = "",
    model_name: Annotated[str, Form(description="The model's name in the job. The default is the file's name.")] = "",
    cache: Annotated[bool, Form(description="False converts again, even if the result is cached.")] = True,
    wait: Wait = 0,
    idempotency_key: IdempotencyKey = None,
) -> schemas.Job:
    given = _file_or_id(model, model_id, model_name), _file_or_id(inputs, inputs_id)
    job = await run_in_threadpool(jobs.submit, caller, target, options, *given, cache, idempotency_key or None)
    await request.close()  # The spooled upload need not take up the disk while we wait.
    response.headers["Location"] = url_of(request, f"/v1/jobs/{job.id}")
    if wait and not jobs.has_ended(job):
        job = await wait_for(caller, partial(jobs.find, caller, job.id), jobs.has_ended, wait)
    if wait and jobs.has_ended(job):
        response.status_code = 200
    return schemas.Job.model_validate(job)


def _file_or_id(part: UploadFile | None, stored_id: str, name: str = "") -> jobs.FileOrId:
    if part is None or not (part.filename or part.size):  # An empty file picker still sends a part.
        return jobs.FileOrId(None, stored_id, name)
    return jobs.FileOrId(part.file, stored_id, name or file_name(part))


@router.get("", summary="List jobs, newest first")
def list_jobs(
    caller: CallerDependency,
    paging: Paging,
    status: Status | None = None,
    target: Word = None,
    batch_id: Word = None,
    model_id: Word = None,
    name: Name = None,
    created_after: Time = None,
    created_before: Time = None,
    reports: Annotated[bool, Query(description="False leaves the reports out, which is quicker.")] = True,
) -> schemas.JobList:
    only = JobFilter(status, target, batch_id, model_id, created_after, created_before, name)
    page = caller.store.jobs.page(caller.owner, only, paging, reports)
    listed = [(schemas.Job.model_validate if reports else schemas.Job.without_report)(job) for job in page.rows]
    batch_names = caller.store.batches.names({job.batch_id for job in listed if job.batch_id})
    return schemas.JobList(jobs=listed, batch_names=batch_names, previous=page.previous, next=page.next)


@router.get("/{id}", summary="Get a job and its report", responses=NO_JOB)
async def get_job(caller: CallerDependency, id: str, wait: Wait = 0) -> schemas.Job:
    job = await wait_for(caller, partial(jobs.find, caller, id), jobs.has_ended, wait)
    return schemas.Job.model_validate(job)


@router.get(
    "/{id}/events",
    summary="Follow a job as server-sent events",
    description="`stage` events name each stage as it starts. The last event is the `status` that the job ends in.",
    response_class=Response,
    responses=EVENT_STREAM | NO_JOB,
)
def job_events(caller: CallerDependency, id: str) -> Response:
    return event_stream(caller, partial(jobs.find, caller, id), jobs.has_ended, job_changes)


@router.get(
    "/{id}/comparison",
    summary="Show what changed from another job to this one",
    responses=NO_JOB | documented({409: "`job_not_ended`"}),
)
def compare_jobs(
    caller: CallerDependency, id: str, old: Annotated[str, Query(description="The other job's id.")]
) -> Comparison:
    return results.comparison(caller, old, id)


@router.post("/{id}/cancel", summary="Cancel a job", responses=NO_JOB | documented({409: "`job_already_ended`"}))
def cancel_job(caller: CallerDependency, id: str) -> schemas.Job:
    return schemas.Job.model_validate(jobs.cancel(caller, id))


@router.post(
    "/{id}/store",
    summary="Store a job's model and sample inputs, to convert them again",
    responses=NO_JOB,
)
def store_job_files(caller: CallerDependency, id: str) -> schemas.JobFiles:
    return jobs.store_files(caller, id)


@router.get("/{id}/device-checks", summary="List a job's results on devices", responses=NO_JOB)
def list_device_checks(caller: CallerDependency, id: str) -> schemas.DeviceCheckList:
    checks = caller.store.device_checks.of(jobs.find(caller, id).id)
    return schemas.DeviceCheckList(checks=list(map(schemas.DeviceCheck.model_validate, checks)))


@router.post(
    "/{id}/device-checks",
    summary="Store a result from one of your devices",
    description="`lowerdeck verify --device D --server URL --job ID` sends it. It replaces the device's last result.",
    responses=NO_JOB | BAD_BODY | documented({409: "`job_not_ended` or `other_bundle`", 422: "`invalid_request`"}),
)
def store_device_check(caller: CallerDependency, id: str, check: schemas.NewDeviceCheck) -> schemas.DeviceCheck:
    return schemas.DeviceCheck.model_validate(device_checks.store(caller, id, check))


@router.delete("/{id}", status_code=204, summary="Stop a job and delete its files", responses=NO_JOB)
def delete_job(caller: CallerDependency, id: str) -> None:
    jobs.delete(caller, id)
