import json
from dataclasses import dataclass
from typing import Any, BinaryIO

from app.access import Caller
from app.batch_request import require_storable
from app.ir_diff import ir_diff
from app.operations import uploads
from app.problems import ProblemError
from converters.diagnostics import Code, ConversionError, error
from converters.report import Artifact
from converters.targets import find_target
from workers import results
from workers.queue import wake_workers
from workers.store.blobs import NewBlob
from workers.store.submission import NewJob
from workers.store.tables import ACTIVE, Job, Status, UploadKind

_LONGEST_DIFFED_BYTES = 16 << 20


@dataclass(frozen=True)
class FileOrId:
    """A file that came with the request, or the id of one that is stored."""

    file: BinaryIO | None
    id: str | None
    name: str = ""


def submit(
    caller: Caller,
    target: str,
    options_text: str,
    model: FileOrId,
    inputs: FileOrId,
    cache: bool,
    idempotency_key: str | None,
) -> Job:
    options = _json_object(options_text)
    find_target(target).parse_options(options)
    if bool(model.file) == bool(model.id) or (inputs.file and inputs.id):
        detail = "Send either `model` or `model_id`, and at most one of `inputs` and `inputs_id`."
        raise ProblemError(422, "invalid_request", detail)
    sides = {UploadKind.MODEL: model, UploadKind.INPUTS: inputs}
    stored = {kind: uploads.find(caller, kind, given.id) for kind, given in sides.items() if given.id}
    sent = {kind: NewBlob.of(given.file) for kind, given in sides.items() if given.file}
    digests = {kind: x.sha256 for kind, x in stored.items()} | {kind: x.sha256 for kind, x in sent.items()}
    new_job = NewJob(
        owner=caller.owner,
        target=target,
        options=options,
        model_name=stored[UploadKind.MODEL].name if model.id else uploads.shown_name(model.name),
        model_sha256=digests[UploadKind.MODEL],
        inputs_sha256=digests.get(UploadKind.INPUTS),
        use_cache=cache,
        idempotency_key=idempotency_key,
    )
    named = [(kind, upload.sha256) for kind, upload in stored.items()]
    if job := caller.store.submission.answer_at_once(new_job, named):
        return job
    with caller.store.blobs.storing(list(sent.values())):
        job = caller.store.submission.add_job(new_job, named)
    wake_workers(caller.service.celery, [target])
    return job


def find(caller: Caller, job_id: str) -> Job:
    if (job := caller.store.jobs.get(caller.owner, job_id)) is None:
        raise ProblemError(404, "job_not_found", "There is no job with this id.")
    return job


def has_ended(job: Job) -> bool:
    return job.status not in ACTIVE


def cancel(caller: Caller, job_id: str) -> Job:
    results.cancel(caller.store, [find(caller, job_id)])
    if (job := find(caller, job_id)).status != Status.CANCELLED:
        raise ProblemError(409, "job_already_ended", f"The job has already {job.status}.")
    return job


def delete(caller: Caller, job_id: str) -> None:
    caller.store.jobs.delete(find(caller, job_id).id)
    uploads.free_space(caller)


def artifacts(caller: Caller, job_id: str) -> list[Artifact]:
    """Those of a job that has ended."""
    if not has_ended(job := find(caller, job_id)):
        raise ProblemError(409, "job_not_ended", f"The job is still {job.status}. Wait for it with ?wait=SECONDS.")
    return caller.store.jobs.artifacts(job_id)


def stage_diff(caller: Caller, job_id: str, stage: str) -> str:
    listings = [artifact for artifact in artifacts(caller, job_id) if artifact.name.startswith("ir/")]
    names = [artifact.name.partition("-")[2].removesuffix(".txt") for artifact in listings]
    if stage not in names[1:]:
        raise ProblemError(
            404, "stage_not_found", f"The stages that changed an IR are: {', '.join(names[1:]) or 'none'}."
        )
    pair = listings[names.index(stage, 1) - 1 :][:2]
    parts = (caller.store.blobs.backend.read(x.sha256, range(min(x.bytes, _LONGEST_DIFFED_BYTES))) for x in pair)
    return ir_diff(*(b"".join(chunks).decode(errors="replace") for chunks in parts))


def _json_object(text: str) -> dict[str, Any]:
    hint = 'Send an object, such as {"dims": {"batch_size": 1}}.'
    try:
        options = json.loads(text.removeprefix("\ufeff").strip() or "{}")  # Windows saves JSON with a BOM.
        require_storable(options)
    except (ValueError, RecursionError) as invalid:
        raise ConversionError(error(Code.INVALID_OPTION, f"`options` is not valid JSON: {invalid}.", hint)) from None
    if not isinstance(options, dict):
        raise ConversionError(error(Code.INVALID_OPTION, "`options` is not a JSON object.", hint))
    return options
