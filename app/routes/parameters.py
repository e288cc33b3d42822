"""What several routes take or give alike."""

from collections.abc import Callable, Sequence
from typing import Annotated

from fastapi import Header, Query, Request
from pydantic import AfterValidator

from app.problems import documented
from app.text import printable
from workers.store.paging import Position, Row

Wait = Annotated[float, Query(ge=0, le=86400, description="Hold the answer until it ends, up to this many seconds.")]
Limit = Annotated[int, Query(ge=1, le=500)]
After = Annotated[str | None, Query(description="`next` of the page before.")]
Name = Annotated[
    str | None, AfterValidator(lambda x: x and printable(x)), Query(max_length=255, description="A part of the name.")
]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern="^[ -~]{0,255}$",
        description="A request that repeats an earlier one's key gets what that one made.",
    ),
]

QUEUE_FULL = documented({429: "`queue_full`: try again after `Retry-After` seconds."})
BAD_BODY = documented({400: "`bad_request`", 413: "`upload_too_large` or `batch_too_large`", 507: "`storage_full`"})
EVENT_STREAM: dict[int | str, dict[str, object]] = {200: {"content": {"text/event-stream": {}}}}


def url_of(request: Request, path: str) -> str:
    return f"{request.scope.get('root_path', '')}{path}"


def position_after(after: str | None, find: Callable[[str], Row]) -> Position | None:
    """A row's id is taken too."""
    if not after:
        return None
    return Position.parse(after) or Position.of(find(after))


def next_page(found: Sequence[Row], limit: int) -> str | None:
    """`found` has one row more than the limit, if there are more."""
    return str(Position.of(found[limit - 1])) if len(found) > limit else None
