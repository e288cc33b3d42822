"""Blobs in a folder, which several machines may share."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from workers.store.blob_backends import CHUNK_BYTES

_PARTIAL = ".partial-"


def check_room(folder: Path, megabytes: int) -> None:
    if shutil.disk_usage(folder).free < megabytes << 20:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class FolderBackend:
    def __init__(self, root: Path, min_free_mb: int) -> None:
        self._root, self._min_free_mb = root, min_free_mb

    def _path(self, digest: str) -> Path:
        return self._root / digest[:2] / digest

    def has(self, digest: str) -> bool:
        return self._path(digest).exists()

    def size(self, digest: str) -> int:
        return self._path(digest).stat().st_size

    def put(self, digest: str, source: BinaryIO) -> None:
        path = self._path(digest)
        path.parent.mkdir(exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=self._root, prefix=_PARTIAL)
        try:
            with os.fdopen(handle, "wb") as file:
                shutil.copyfileobj(source, file, CHUNK_BYTES)
                file.flush()
                os.fchmod(handle, 0o644)
                os.fsync(handle)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)  # The new name must survive a power cut, as its database row will.
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def read(self, digest: str, part: range | None = None) -> Iterator[bytes]:
        whole = range(self.size(digest))
        return self._chunks(digest, whole if part is None else part)

    def _chunks(self, digest: str, part: range) -> Iterator[bytes]:
        with self._path(digest).open("rb") as file:
            file.seek(part.start)
            for start in part[::CHUNK_BYTES]:
                yield file.read(min(CHUNK_BYTES, part.stop - start))

    def fetch(self, digest: str, destination: Path) -> None:
        destination.symlink_to(self._path(digest).resolve(strict=True))

    def remove(self, digest: str) -> None:
        self._path(digest).unlink(missing_ok=True)

    def check(self) -> None:
        tempfile.TemporaryFile(dir=self._root).close()
        check_room(self._root, self._min_free_mb)

    def tidy(self, before: float) -> None:
        for path in self._root.glob(f"{_PARTIAL}*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < before:
                    path.unlink()
