from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from app import schemas
from app.access import CallerDependency, guarded_router
from app.batch_request import BatchRequest
from app.downloads import download_responses, zip_download
from app.events import batch_changes, event_stream
from app.operations import batches, results
from app.problems import documented
from app.routes.parameters import (
    BAD_BODY,
    EVENT_STREAM,
    QUEUE_FULL,
    IdempotencyKey,
    Name,
    Paging,
    Wait,
    url_of,
)
from app.waiting import wait_for

router = guarded_router("/v1/batches", "Batches")

_NO_BATCH = documented({404: "`batch_not_found`"})


@router.post(
    "",
    status_code=202,
    summary="Convert models × targets × option sets",
    description="`GET /v1/jobs?batch_id=ID` lists the jobs.",
    responses={200: {"model": schemas.Batch, "description": "The batch ended within `wait`."}}
    | documented({404: "`model_not_found` or `inputs_not_found`"})
    | BAD_BODY
    | QUEUE_FULL,
)
async def create_batch(
    caller: CallerDependency,
    request: Request,
    response: Response,
    body: BatchRequest,
    wait: Wait = 0,
    idempotency_key: IdempotencyKey = None,
) -> schemas.Batch:
    batch = await run_in_threadpool(batches.submit, caller, body, idempotency_key or None)
    response.headers["Location"] = url_of(request, f"/v1/batches/{batch.id}")
    if wait and batches.has_ended(batch := await get_batch(caller, batch.id, wait)):
        response.status_code = 200
    return batch


@router.get("", summary="List batches, newest first")
def list_batches(caller: CallerDependency, paging: Paging, name: Name = None) -> schemas.BatchList:
    page = caller.store.batches.page(caller.owner, name, paging)
    listed = [batches.summary(caller, batch) for batch in page.rows]
    return schemas.BatchList(batches=listed, previous=page.previous, next=page.next)


@router.get("/{id}", summary="Get a batch's counts by status", responses=_NO_BATCH)
async def get_batch(caller: CallerDependency, id: str, wait: Wait = 0) -> schemas.Batch:
    return await wait_for(caller, partial(batches.describe, caller, id), batches.has_ended, wait)


@router.get(
    "/{id}/events",
    summary="Follow a batch as server-sent events",
    description="A `progress` event holds the batch, each time its counts change.",
    response_class=Response,
    responses=EVENT_STREAM | _NO_BATCH,
)
def batch_events(caller: CallerDependency, id: str) -> Response:
    return event_stream(caller, partial(batches.describe, caller, id), batches.has_ended, batch_changes)


@router.get("/{id}/summary", summary="Get the verdict, size, accuracy and cost of each ended job", responses=_NO_BATCH)
def get_batch_summary(caller: CallerDependency, id: str) -> schemas.BatchSummary:
    return results.batch_summary(caller, id)


@router.post("/{id}/cancel", summary="Cancel the jobs that have not ended", responses=_NO_BATCH)
def cancel_batch(caller: CallerDependency, id: str) -> schemas.Batch:
    return batches.cancel(caller, id)


@router.post("/{id}/retry", summary="Replace the failed jobs with new ones", responses=_NO_BATCH | QUEUE_FULL)
def retry_batch(
    caller: CallerDependency,
    id: str,
    cancelled: Annotated[bool, Query(description="Also retry cancelled jobs.")] = False,
) -> schemas.Batch:
    return batches.retry(caller, id, cancelled)


@router.get(
    "/{id}/bundle.zip",
    summary="Download the files of all jobs",
    response_class=Response,
    responses=download_responses("application/zip") | _NO_BATCH | documented({409: "`batch_not_ended`"}),
)
def get_batch_bundle(caller: CallerDependency, request: Request, id: str) -> Response:
    return zip_download(request, f"{id}.zip", batches.archive_entries(caller, id))


@router.delete("/{id}", status_code=204, summary="Stop a batch and delete its jobs", responses=_NO_BATCH)
def delete_batch(caller: CallerDependency, id: str) -> None:
    batches.delete(caller, id)
