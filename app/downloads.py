"""File responses that support ETag and Range."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from app.bundle import Entry, zip_digest, zip_part, zip_size
from app.problems import ProblemError, documented
from converters.manifest import Artifact
from workers.store.blob_backends import BlobBackend

_MEDIA_TYPES = {".json": "application/json", ".txt": "text/plain; charset=utf-8", ".zip": "application/zip"}


def download_responses(*media_types: str) -> dict[int | str, dict[str, Any]]:
    content: dict[str, Any] = {"content": {media_type: {} for media_type in media_types}}
    return {
        200: content,
        206: {"description": "The part that `Range` asked for.", **content},
        304: {"description": "`If-None-Match` names the file's ETag."},
        **documented({416: "`range_not_satisfiable`"}),
    }


def _part_asked_for(request: Request, etag: str, size: Callable[[], int]) -> tuple[range, int] | None:
    """Returns the requested byte range and the file's size, or None to send the whole file.

    Only a single range is served. HTTP allows answering any other Range header with the whole file.
    """
    asked = re.fullmatch(r"bytes=(\d{0,19})-(\d{0,19})", request.headers.get("range", ""), re.ASCII)
    if not asked or not any(asked.groups()) or request.headers.get("if-range", etag) != etag:
        return None
    (first, last), total = asked.groups(), size()
    if first:
        part = range(int(first), min(int(last) + 1, total) if last else total)
    else:
        part = range(max(total - int(last), 0), total)
    if not part:
        detail = f"The range lies outside the file, which has {total:,} bytes."
        raise ProblemError(416, "range_not_satisfiable", detail, {"Content-Range": f"bytes */{total}"})
    return part, total


def _download(
    request: Request,
    name: str,
    digest: str,
    size: int | Callable[[], int],
    read: Callable[[range | None], Iterator[bytes]],
) -> Response:
    headers = {"ETag": (etag := f'"{digest}"'), "Accept-Ranges": "bytes", "Cache-Control": "private"}
    if {etag, f"W/{etag}", "*"} & {tag.strip() for tag in request.headers.get("if-none-match", "").split(",")}:
        return Response(status_code=304, headers=headers)
    path = PurePosixPath(name)
    headers |= {"Content-Disposition": f'attachment; filename="{path.name}"', "X-Content-Type-Options": "nosniff"}
    part, total = _part_asked_for(request, etag, size if callable(size) else lambda: size) or (None, None)
    if part:
        headers |= {"Content-Range": f"bytes {part.start}-{part.stop - 1}/{total}", "Content-Length": str(len(part))}
    elif isinstance(size, int):
        headers["Content-Length"] = str(size)
    media_type = _MEDIA_TYPES.get(path.suffix, "application/octet-stream")
    return StreamingResponse(read(part), 206 if part else 200, headers, media_type)


def file_download(request: Request, backend: BlobBackend, artifact: Artifact) -> Response:
    return _download(request, artifact.name, artifact.sha256, artifact.bytes, partial(backend.read, artifact.sha256))


def zip_download(request: Request, name: str, entries: Sequence[Entry]) -> Response:
    return _download(request, name, zip_digest(entries), partial(zip_size, entries), partial(zip_part, entries))
