"""Parameters and responses that several routes share."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Header, Query, Request
from pydantic import AfterValidator

from app.problems import ProblemError, documented
from app.text import printable
from workers.store.paging import Position, Row

Wait = Annotated[float, Query(ge=0, le=86400, description="Wait up to this many seconds for the work to end.")]
Limit = Annotated[int, Query(ge=1, le=500)]
After = Annotated[str | None, Query(description="The `next` value of the previous page.")]
Name = Annotated[
    str | None,
    AfterValidator(lambda x: x and printable(x)),
    Query(max_length=255, description="Text that the name contains."),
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


def url_of(request: Request, path: str) -> str:
    return f"{request.scope.get('root_path', '')}{path}"


def position_after(after: str | None) -> Position | None:
    if not after:
        return None
    if (position := Position.parse(after)) is None:
        raise ProblemError(422, "invalid_request", "after: it must be the `next` value of the previous page")
    return position


def next_page(found: Sequence[Row], limit: int) -> str | None:
    """Returns the cursor of the next page, or None. `found` must be fetched with `limit + 1`."""
    return str(Position.of(found[limit - 1])) if len(found) > limit else None
