"""Blob storage in a folder or in S3. A write is atomic, and every failure is an OSError."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

from workers.settings import Settings

CHUNK_BYTES = 1 << 20


class BlobBackend(Protocol):
    def has(self, digest: str) -> bool: ...

    def size(self, digest: str) -> int: ...

    def put(self, digest: str, source: BinaryIO) -> None: ...

    def read(self, digest: str, part: range | None = None) -> Iterator[bytes]:
        """Returns the chunks of a blob or of a byte range. A missing blob raises at once, not at the first chunk."""

    def fetch(self, digest: str, destination: Path) -> None:
        """Makes the blob readable at a local path."""

    def remove(self, digest: str) -> None: ...

    def check(self) -> None: ...

    def tidy(self, before: float) -> None:
        """Removes unfinished writes that are older than `before`."""


def open_backend(settings: Settings) -> BlobBackend:
    if settings.blob_url and settings.blob_url.startswith("s3://"):
        from workers.store.blob_backends.s3 import S3Backend

        return S3Backend(settings.blob_url, settings.s3_endpoint_url)
    from workers.store.blob_backends.folder import FolderBackend

    return FolderBackend(settings.folder(settings.blob_url or "blobs"), settings.min_free_mb)
