import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from app import schemas
from app.access import Caller
from app.batch_folders import job_folders
from app.batch_request import EXAMPLE, BatchRequest, options_for
from app.bundle import Entry
from app.operations import uploads
from app.operations.jobs import in_bundle
from app.problems import ProblemError
from app.text import stored_name
from converters.diagnostics import ConversionError
from converters.targets import find_target
from workers import results
from workers.queue import wake_workers
from workers.store.submission import NewJob
from workers.store.tables import Batch, Status, UploadKind, new_id, now


def submit(caller: Caller, request: BatchRequest, idempotency_key: str | None) -> schemas.Batch:
    count, limit = request.job_count, caller.service.settings.max_batch_jobs
    if count > limit:
        detail = (
            f"The batch has {count:,} jobs, and the limit is {limit:,}. Split it, or raise LOWERDECK_MAX_BATCH_JOBS."
        )
        raise ProblemError(413, "batch_too_large", detail)
    batch = Batch(
        id=new_id(),
        owner=caller.owner,
        name=stored_name(request.name),
        request_sha256=hashlib.sha256(json.dumps(request.model_dump(), sort_keys=True).encode()).hexdigest(),
        idempotency_key=idempotency_key,
        created_at=now(),
    )
    new_jobs = _new_jobs(caller, request, batch.id)
    stored = [(UploadKind.MODEL, new_job.model_sha256) for new_job in new_jobs]
    stored += [(UploadKind.INPUTS, new_job.inputs_sha256) for new_job in new_jobs if new_job.inputs_sha256]
    batch = caller.store.submission.add_batch(batch, new_jobs, stored)
    wake_workers(caller.service.celery, (new_job.target for new_job in new_jobs))
    return summary(caller, batch)


def _new_jobs(caller: Caller, request: BatchRequest, batch_id: str) -> list[NewJob]:
    models, option_sets = request.listed_models, request.named_option_sets
    if any(model.id == EXAMPLE for model in models):
        example = uploads.store_example(caller).sha256
        models = [
            x.model_copy(update={"id": example, "name": x.name or uploads.EXAMPLE_NAME}) if x.id == EXAMPLE else x
            for x in models
        ]
    names = [stored_name(x.name or uploads.find(caller, UploadKind.MODEL, x.id).name) for x in models]
    inputs_ids = {model.inputs_id for model in models if model.inputs_id}
    inputs_names = {digest: uploads.find(caller, UploadKind.INPUTS, digest).name for digest in inputs_ids}
    folder_of = job_folders(names, list(option_sets))
    return [
        NewJob(
            owner=caller.owner,
            target=target,
            options=_checked(options_for(target, options, model.options), target, f'"{name}", option set "{set_name}"'),
            model_name=name,
            model_sha256=model.id,
            inputs_sha256=model.inputs_id,
            inputs_name=inputs_names.get(model.inputs_id or ""),
            use_cache=request.cache,
            batch_id=batch_id,
            option_set=stored_name(set_name),
            folder=folder_of(number, target, set_name),
        )
        for number, (model, name) in enumerate(zip(models, names, strict=True))
        for target in dict.fromkeys(request.targets)
        for set_name, options in option_sets.items()
    ]


def _checked(options: dict[str, Any], target: str, where: str) -> dict[str, Any]:
    known = find_target(target)
    try:
        known.parse_options(options)
    except ConversionError as wrong:
        placed = (x.model_copy(update={"message": f"{where}, {target}: {x.message}"}) for x in wrong.diagnostics)
        raise ConversionError(*placed) from None
    return options


def find(caller: Caller, batch_id: str) -> Batch:
    if (batch := caller.store.batches.get(caller.owner, batch_id)) is None:
        raise ProblemError(404, "batch_not_found", "There is no batch with this id.")
    return batch


def _status(counts: Mapping[str, int]) -> Status:
    if counts[Status.QUEUED] or counts[Status.RUNNING]:
        return Status.QUEUED if counts[Status.QUEUED] == sum(counts.values()) else Status.RUNNING
    return next((status for status in (Status.CANCELLED, Status.FAILED) if counts[status]), Status.SUCCEEDED)


def summary(caller: Caller, batch: Batch) -> schemas.Batch:
    counts = caller.store.batches.counts(batch.id)
    return schemas.Batch(
        id=batch.id,
        name=batch.name,
        status=_status(counts + Counter(batch.deleted)),
        total=counts.total(),
        counts=schemas.Counts(**counts),
        deleted=schemas.Counts(**batch.deleted or {}),
        created_at=batch.created_at,
    )


def describe(caller: Caller, batch_id: str) -> schemas.Batch:
    return summary(caller, find(caller, batch_id))


def has_ended(batch: schemas.Batch) -> bool:
    return not (batch.counts.queued or batch.counts.running)


def cancel(caller: Caller, batch_id: str) -> schemas.Batch:
    results.cancel(caller.store, caller.store.batches.jobs(find(caller, batch_id).id))
    return describe(caller, batch_id)


def retry(caller: Caller, batch_id: str, cancelled: bool) -> schemas.Batch:
    statuses = [Status.FAILED, Status.CANCELLED] if cancelled else [Status.FAILED]
    new_jobs = caller.store.submission.retry(find(caller, batch_id).id, statuses)
    wake_workers(caller.service.celery, (new_job.target for new_job in new_jobs))
    return describe(caller, batch_id)


def delete(caller: Caller, batch_id: str) -> None:
    batch = find(caller, batch_id)
    with uploads.freeing_space(caller):
        caller.store.batches.delete(batch.id)


def archive_entries(caller: Caller, batch_id: str) -> list[Entry]:
    if not has_ended(batch := describe(caller, batch_id)):
        raise ProblemError(409, "batch_not_ended", f"The batch is still {batch.status}. Wait with ?wait=SECONDS.")
    jobs, made = caller.store.batches.jobs(batch_id), caller.store.batches.artifacts(batch_id)
    listing = [schemas.Job.without_report(job).model_dump(mode="json", exclude={"report"}) for job in jobs]
    index = json.dumps({**batch.model_dump(mode="json"), "jobs": listing}, indent=2).encode()
    backend = caller.store.blobs.backend
    files = [Entry.of_blob(backend, artifact, f"{job.folder}/") for job in jobs for artifact in in_bundle(made[job.id])]
    return [Entry.of_bytes("batch.json", index), *files]
