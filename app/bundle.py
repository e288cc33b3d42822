"""Streams a job's files as one zip archive."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_CHUNK_BYTES = 1 << 20


class _Outbox(io.RawIOBase):
    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self._chunks = b"".join(self._chunks), []
        return data


def is_program(path: Path) -> bool:
    """Blobs keep no permissions, so a download is made executable by what it holds."""
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def zip_stream(files: Iterable[tuple[str, Path]]) -> Iterator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:
        for name, path in files:
            entry = zipfile.ZipInfo(name)  # With a fixed date, so that a bundle's bytes repeat.
            entry.file_size = path.stat().st_size
            entry.external_attr = (0o100755 if is_program(path) else 0o100644) << 16
            with path.open("rb") as source, archive.open(entry, "w") as member:
                while chunk := source.read(_CHUNK_BYTES):
                    member.write(chunk)
                    yield outbox.take()
    yield outbox.take()
