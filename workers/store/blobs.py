"""Files by their SHA-256, in a folder that several machines may share."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_CHUNK_BYTES = 1 << 20


class Blobs:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, digest: str) -> Path:
        return self.root / digest[:2] / digest

    @contextmanager
    def adding(self) -> Iterator[Callable[[BinaryIO], str]]:
        """Store blobs and record what uses them inside this block, so that `discard` can't come in between."""
        with self._locked(fcntl.LOCK_SH):
            yield self._put

    def discard(self, digests: Iterable[str], in_use: Callable[[str], bool]) -> None:
        with self._locked(fcntl.LOCK_EX):
            for digest in digests:
                if not in_use(digest):
                    self.path(digest).unlink(missing_ok=True)

    def check(self) -> None:
        tempfile.TemporaryFile(dir=self.root).close()

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        with (self.root / ".lock").open("a+") as lock:
            fcntl.flock(lock, mode)
            yield

    def _put(self, source: BinaryIO) -> str:
        """A blob appears whole or not at all."""
        digest = hashlib.sha256()
        handle, partial = tempfile.mkstemp(dir=self.root, prefix=".partial-")
        try:
            with os.fdopen(handle, "wb") as file:
                while chunk := source.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    file.write(chunk)
                path = self.path(digest.hexdigest())
                if not path.exists():
                    file.flush()
                    os.fchmod(handle, 0o644)
                    os.fsync(handle)
                    path.parent.mkdir(exist_ok=True)
                    Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        return digest.hexdigest()
