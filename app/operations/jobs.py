from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

from app import schemas
from app.access import Caller
from app.ir_diff import ir_diff
from app.operations import uploads
from app.option_text import options_from_json
from app.problems import ProblemError
from converters.formats.artifacts import PICTURES
from converters.manifest import Artifact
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
    options = options_from_json(options_text)
    find_target(target).parse_options(options)
    if bool(model.file) == bool(model.id) or (inputs.file and inputs.id):
        detail = "Send either `model` or `model_id`, and at most one of `inputs` and `inputs_id`."
        raise ProblemError(422, "invalid_request", detail)
    sides = {UploadKind.MODEL: model, UploadKind.INPUTS: inputs}
    stored = {kind: uploads.find(caller, kind, given.id) for kind, given in sides.items() if given.id}
    sent = {kind: NewBlob.of(given.file) for kind, given in sides.items() if given.file}
    digests = {kind: x.sha256 for kind, x in stored.items()} | {kind: x.sha256 for kind, x in sent.items()}
    names = {
        kind: uploads.shown_name(given.name) if given.name or given.file else stored[kind].name
        for kind, given in sides.items()
        if kind in digests
    }
    new_job = NewJob(
        owner=caller.owner,
        target=target,
        options=options,
        model_name=names[UploadKind.MODEL],
        model_sha256=digests[UploadKind.MODEL],
        inputs_sha256=digests.get(UploadKind.INPUTS),
        inputs_name=names.get(UploadKind.INPUTS),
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


def not_found() -> ProblemError:
    return ProblemError(404, "job_not_found", "There is no job with this id.")


def find(caller: Caller, job_id: str) -> Job:
    if (job := caller.store.jobs.get(caller.owner, job_id)) is None:
        raise not_found()
    return job


def store_files(caller: Caller, job_id: str) -> schemas.JobFiles:
    job, store = find(caller, job_id), caller.store

    def stored(kind: UploadKind, name: str, digest: str) -> schemas.StoredFile:
        if (upload := store.uploads.add_from_job(job, kind, name, digest, store.blobs.backend.size(digest))) is None:
            raise not_found()
        return schemas.StoredFile.model_validate(upload)

    files = schemas.JobFiles(model=stored(UploadKind.MODEL, job.model_name, job.model_sha256))
    if job.inputs_sha256:
        files.inputs = stored(UploadKind.INPUTS, job.inputs_name or "inputs.npz", job.inputs_sha256)
    return files


def has_ended(job: Job) -> bool:
    return job.status not in ACTIVE


def cancel(caller: Caller, job_id: str) -> Job:
    results.cancel(caller.store, [find(caller, job_id)])
    if (job := find(caller, job_id)).status != Status.CANCELLED:
        raise ProblemError(409, "job_already_ended", f"The job has already {job.status}.")
    return job


def delete(caller: Caller, job_id: str) -> None:
    job = find(caller, job_id)
    with uploads.freeing_space(caller):
        caller.store.jobs.delete(job.id)


def find_ended(caller: Caller, job_id: str) -> Job:
    if not has_ended(job := find(caller, job_id)):
        raise ProblemError(409, "job_not_ended", f"The job is still {job.status}. Wait for it with ?wait=SECONDS.")
    return job


def artifacts(caller: Caller, job_id: str) -> list[Artifact]:
    """Lists a job's files. Raises ProblemError if the job has not ended."""
    return caller.store.jobs.artifacts(find_ended(caller, job_id).id)


def in_bundle(files: Iterable[Artifact]) -> list[Artifact]:
    """Leaves out the pictures of the user's samples, since people pass bundles on."""
    return [one for one in files if not one.name.startswith(PICTURES)]


def stage_diff(caller: Caller, job_id: str, stage: str) -> str:
    listings = [artifact for artifact in artifacts(caller, job_id) if artifact.name.startswith("ir/")]
    names = [artifact.name.partition("-")[2].removesuffix(".txt") for artifact in listings]
    if stage not in names[1:]:
        raise ProblemError(
            404,
            "stage_not_found",
            f"There is no diff for that stage. These have one: {', '.join(names[1:]) or 'none'}.",
        )
    pair = listings[names.index(stage, 1) - 1 :][:2]
    parts = (caller.store.blobs.backend.read(x.sha256, range(min(x.bytes, _LONGEST_DIFFED_BYTES))) for x in pair)
    return ir_diff(*(b"".join(chunks).decode(errors="replace") for chunks in parts))
