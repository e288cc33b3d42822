import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from app import schemas
from app.access import Caller
from app.option_text import options_from_json
from app.text import stored_name
from converters.options import Options, parse_options
from converters.pipeline.description import DESCRIPTION_NAME, READING_OPTIONS, Description
from converters.report import Report
from workers.queue import wake_workers
from workers.references import forget_references
from workers.request import JobKind
from workers.store.blobs import NewBlob
from workers.store.cache import converter_fingerprint
from workers.store.database import UNAVAILABLE
from workers.store.reserve import reserve_released
from workers.store.submission import NewJob, NotStored
from workers.store.tables import ACTIVE, Job, Status, Upload, UploadKind

EXAMPLE_NAME = "example.onnx"


def shown_name(file_name: str) -> str:
    return stored_name(file_name.replace("\\", "/").rpartition("/")[2])


def store(caller: Caller, kind: UploadKind, name: str, file: BinaryIO, renames: bool = True) -> tuple[Upload, bool]:
    """Stores a file, and returns its row and whether it is new to the caller."""
    with caller.store.blobs.storing([blob := NewBlob.of(file)]):
        return caller.store.uploads.add(caller.owner, kind, shown_name(name), blob, renames)


def store_example(caller: Caller) -> Upload:
    from app.example import example_model  # Imported late, since few requests need onnx in the API process.

    file = io.BytesIO(example_model().SerializeToString())
    return store(caller, UploadKind.MODEL, EXAMPLE_NAME, file, renames=False)[0]


def find(caller: Caller, kind: UploadKind, digest: str) -> Upload:
    if (upload := caller.store.uploads.get(caller.owner, kind, digest)) is None:
        raise NotStored(kind, digest)
    return upload


def delete(caller: Caller, kind: UploadKind, digest: str) -> None:
    upload = find(caller, kind, digest)
    with freeing_space(caller):
        caller.store.uploads.delete(upload)


@contextmanager
def freeing_space(caller: Caller) -> Iterator[None]:
    """Lets the block delete rows even on a full disk, and then removes the files that they used."""
    with reserve_released(caller.service.settings.data_dir):
        yield
        with suppress(OSError, *UNAVAILABLE):  # The workers' upkeep removes anything that is left.
            forget_references(caller.service.settings, caller.store)
            caller.store.blobs.collect(200)


def inspection_options(text: str, archive_member: str | None) -> dict[str, Any]:
    """Keeps the options that affect how the model is read, so that the others don't cause another inspection."""
    given = options_from_json(text) | ({"archive_member": archive_member} if archive_member else {})
    return parse_options(Options, given).model_dump(mode="json", include=READING_OPTIONS)


def _inspection(caller: Caller, model: Upload, chosen: dict[str, Any], retry: bool) -> Job:
    """Finds or queues the job that inspects a model with this converter. The API itself never parses a model."""
    options = chosen | {"converter": converter_fingerprint()}
    job = next((job for job in caller.store.uploads.inspections(model) if job.options == options), None)
    has_broken_down = job is not None and job.status == Status.FAILED and job.cache_key is None
    if job is None or (retry and has_broken_down):
        new_job = NewJob(caller.owner, "", options, model.name, model.sha256, use_cache=False, kind=JobKind.INSPECTION)
        job = caller.store.submission.add_job(new_job, [(UploadKind.MODEL, model.sha256)])
        wake_workers(caller.service.celery, [job.queue])
    return job


def describe(caller: Caller, digest: str, options: dict[str, Any], retry: bool = False) -> schemas.Model:
    job = _inspection(caller, upload := find(caller, UploadKind.MODEL, digest), options, retry)
    model = schemas.Model.model_validate(upload)
    if job.status in ACTIVE:
        model.status = "inspecting"
    elif job.status == Status.SUCCEEDED:
        made = {artifact.name: artifact.sha256 for artifact in caller.store.jobs.artifacts(job.id)}
        if DESCRIPTION_NAME not in made:  # The model was deleted just now.
            raise NotStored(UploadKind.MODEL, digest)
        text = b"".join(caller.store.blobs.backend.read(made[DESCRIPTION_NAME]))
        model.status, model.description = "ready", Description.model_validate_json(text)
    else:
        model.status, model.diagnostics = "unreadable", Report.model_validate(job.report).diagnostics
    return model
