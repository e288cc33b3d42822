"""Caches the outputs of the source's runtime, so that jobs for other targets and options can reuse them.

A file is named MODEL.JOB-SAMPLE.npz. Any job with that model reads it, and it is deleted with the job that wrote it.
"""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from workers.settings import Settings
from workers.store import Store
from workers.store.cache import converter_fingerprint
from workers.store.tables import Job

_KEPT_SECONDS = 3600
_MOST_BYTES = 1 << 30


def references_of(settings: Settings, job: Job) -> Path | None:
    """Returns the path prefix of a job's reference files, or None without the cache. Each owner has its own folder."""
    if not job.use_cache:
        return None
    key = hashlib.sha256(f"{job.owner}/{job.model_sha256}/{converter_fingerprint()}".encode()).hexdigest()
    return settings.folder(f"references/{job.owner or 'anyone'}") / f"{key}.{job.id}"


def _job_of(path: Path) -> str:
    return path.name.partition(".")[2].partition("-")[0]


def forget_references(settings: Settings, store: Store) -> None:
    """Deletes the references of deleted jobs, expired ones, and the oldest ones beyond the size limit."""
    files = []
    for path in (settings.data_dir / "references").rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                files.append((path.stat(), path))
    jobs, total = store.jobs.existing({_job_of(path) for _, path in files}), 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if _job_of(path) not in jobs or total > _MOST_BYTES or status.st_mtime < time.time() - _KEPT_SECONDS:
            path.unlink(missing_ok=True)
