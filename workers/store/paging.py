"""Lists, a page at a time. A page starts behind a row and not at an offset, so new rows don't shift it."""

from typing import TypeVar

from sqlalchemy import Select, tuple_
from sqlalchemy.orm import InstrumentedAttribute

from workers.store.tables import Batch, Job, Upload

Row = TypeVar("Row", Job, Batch, Upload)


def newest_first(query: Select[Row], key: InstrumentedAttribute[str], limit: int, after: Row | None) -> Select[Row]:
    """The `key` column orders rows of the same moment."""
    created_at = key.class_.created_at
    if after:
        query = query.where(tuple_(created_at, key) < (after.created_at, getattr(after, key.key)))
    return query.order_by(created_at.desc(), key.desc()).limit(limit)
