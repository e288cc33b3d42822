"""Lays out the folder that a job runs in, and lists the other paths that the job may access."""

from pathlib import Path

from converters.engines.caches import cache_folder
from workers.references import references_of
from workers.request import Confinement, JobKind, Request
from workers.settings import Settings
from workers.store.blob_backends import BlobBackend
from workers.store.tables import Job


def work_folder(settings: Settings, job: Job) -> Path:
    return settings.folder("work") / f"{job.id}-{job.lease}"


def prepare(settings: Settings, backend: BlobBackend, job: Job) -> Request:
    folder = work_folder(settings, job)
    request = Request(
        kind=JobKind(job.kind),
        model=folder / "source" / "model",  # It is alone there, so external data can't name another upload.
        target=job.target,
        out=folder / "out",
        options=job.options,
        references=references_of(settings, job),
        keeps_pictures=True,
    )
    request.model.parent.mkdir(parents=True)
    backend.fetch(job.model_sha256, request.model)
    if job.inputs_sha256:
        request.inputs = folder / "inputs"
        backend.fetch(job.inputs_sha256, request.inputs)
    if settings.confine_jobs:
        # Owners must not share a cache, because what a job leaves there is linked into later artifacts.
        request.tool_cache = cache_folder(f"lowerdeck/{job.owner or 'anyone'}")
        references = request.references.parent if request.references else None
        request.confinement = Confinement(
            readable=[*filter(None, (request.model, request.inputs)), *map(Path, settings.tool_paths)],
            writable=[folder, *filter(None, (request.tool_cache, references))],
            private=[settings.data_dir, request.model.resolve()],
        )
    return request
