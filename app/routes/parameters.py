"""Parameters and responses that several routes share."""

from typing import Annotated

from fastapi import Depends, Header, Query, Request, UploadFile
from pydantic import AfterValidator

from app.problems import ProblemError, documented
from app.text import printable
from workers.store.paging import PageRequest, Position

Wait = Annotated[float, Query(ge=0, le=86400, description="Wait up to this many seconds for the work to end.")]
Name = Annotated[
    str | None,
    AfterValidator(lambda x: x and printable(x.strip())),
    Query(max_length=255, description="Text that the name contains, in any case. Spaces around it are ignored."),
]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern="^[ -~]{0,255}$",
        description="A request that repeats an earlier key returns the job or batch of that earlier request.",
    ),
]

QUEUE_FULL = documented({429: "`queue_full`: try again after `Retry-After` seconds."})
SAMPLES = "Sample inputs: an .npz file, or a zip or a tar of images, WAV files, texts or .npy files."
BAD_BODY = documented({400: "`bad_request`", 413: "`upload_too_large` or `batch_too_large`", 507: "`storage_full`"})
EVENT_STREAM: dict[int | str, dict[str, object]] = {200: {"content": {"text/event-stream": {}}}}


def file_name(part: UploadFile) -> str:
    """Browsers and curl send a quotation mark in a file's name as %22, and leave a percent sign as it is."""
    return (part.filename or "").replace("%22", '"')


def url_of(request: Request, path: str) -> str:
    return f"{request.scope.get('root_path', '')}{path}"


def _position(cursor: str | None, parameter: str, field: str) -> Position | None:
    if not cursor:
        return None
    if (position := Position.parse(cursor)) is None:
        raise ProblemError(422, "invalid_request", f"{parameter}: it must be the `{field}` value of a page")
    return position


async def _page_request(
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    after: Annotated[str | None, Query(description="A page's `next` value, for the older page.")] = None,
    before: Annotated[str | None, Query(description="A page's `previous` value, for the newer page.")] = None,
) -> PageRequest:
    if after and before:
        raise ProblemError(422, "invalid_request", "Give `after` or `before`, and not both.")
    return PageRequest(limit, _position(after, "after", "next"), _position(before, "before", "previous"))


Paging = Annotated[PageRequest, Depends(_page_request)]
