"""The folder in which jobs leave what the source's runtime computed, for other targets and options of that model."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from workers.settings import Settings
from workers.store.cache import converter_fingerprint
from workers.store.tables import Job

_KEPT_SECONDS = 3600
_MOST_BYTES = 1 << 30


def references_of(settings: Settings, job: Job) -> Path | None:
    """How the paths of its files start. Like the cache of results, they are not shared between owners."""
    key = hashlib.sha256(f"{job.owner}/{job.model_sha256}/{converter_fingerprint()}".encode()).hexdigest()
    return settings.folder("references") / key if job.use_cache else None


def forget_old_references(settings: Settings) -> None:
    files = []
    for path in settings.folder("references").iterdir():
        with suppress(FileNotFoundError):
            files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES or status.st_mtime < time.time() - _KEPT_SECONDS:
            path.unlink(missing_ok=True)
