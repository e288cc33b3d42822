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
    """How the paths of its files start. Like the cache of results, their folder is not shared between owners."""
    if not job.use_cache:
        return None
    key = hashlib.sha256(f"{job.owner}/{job.model_sha256}/{converter_fingerprint()}".encode()).hexdigest()
    return settings.folder(f"references/{job.owner or 'anyone'}") / key


def forget_old_references(settings: Settings) -> None:
    files = []
    for path in settings.folder("references").rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES or status.st_mtime < time.time() - _KEPT_SECONDS:
            path.unlink(missing_ok=True)
