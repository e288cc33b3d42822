"""Streams files as one zip archive, whose bytes are the same each time."""

import hashlib
import io
import itertools
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from converters.manifest import Artifact
from converters.report import is_program
from workers.store.blob_backends import CHUNK_BYTES, BlobBackend


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    sha256: str
    read: Callable[[], Iterator[bytes]]

    @classmethod
    def of_blob(cls, backend: BlobBackend, artifact: Artifact, folder: str = "") -> Self:
        return cls(folder + artifact.name, artifact.bytes, artifact.sha256, partial(backend.read, artifact.sha256))

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> Self:
        return cls(name, len(data), hashlib.sha256(data).hexdigest(), lambda: iter([data]))


class _Outbox(io.RawIOBase):
    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self._chunks = b"".join(self._chunks), []
        return data


def zip_stream(entries: Iterable[Entry]) -> Iterator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:
        for entry in entries:
            head = next(chunks := entry.read(), b"")
            info = zipfile.ZipInfo(entry.name)  # ZipInfo's default date is fixed.
            info.file_size, info.external_attr = entry.size, (0o100755 if is_program(head) else 0o100644) << 16
            with archive.open(info, "w") as member:
                for chunk in itertools.chain([head], chunks):
                    member.write(chunk)
                    yield outbox.take()
    yield outbox.take()


def zip_digest(entries: Sequence[Entry]) -> str:
    """Returns a digest that identifies the archive's content, without building the archive."""
    return hashlib.sha256("".join(f"{entry.sha256} {entry.name}\n" for entry in entries).encode()).hexdigest()


def zip_size(entries: Sequence[Entry]) -> int:
    """Returns the archive's size without reading any file: nothing is compressed, so zeros give the same length."""

    def zeros(size: int) -> Iterator[bytes]:
        return (bytes(min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES))

    return sum(map(len, zip_stream(replace(entry, read=partial(zeros, entry.size)) for entry in entries)))


def zip_part(entries: Sequence[Entry], part: range | None) -> Iterator[bytes]:
    position = 0
    for chunk in zip_stream(entries):
        if part is None:
            yield chunk
        elif position >= part.stop:
            return
        elif position + len(chunk) > part.start:
            yield chunk[max(part.start - position, 0) : part.stop - position]
        position += len(chunk)
