"""Keyset pagination. A page starts after a position and not at an offset, so inserts and deletes don't shift it."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self, TypeVar

from sqlalchemy import ColumnElement, Select, tuple_
from sqlalchemy.orm import InstrumentedAttribute

from workers.store.tables import Batch, Job, Upload

Row = TypeVar("Row", Job, Batch, Upload)

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


@dataclass(frozen=True)
class Position:
    """A row's place in a list, used as a cursor. It stays valid when the row is deleted."""

    created_at: datetime
    key: str

    @classmethod
    def of(cls, row: Job | Batch | Upload) -> Self:
        return cls(row.created_at, row.sha256 if isinstance(row, Upload) else row.id)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(r"([0-9]{1,17})-([0-9A-Za-z]+)", text)
        return cls(_EPOCH + int(found[1]) * _MICROSECOND, found[2]) if found else None

    def __str__(self) -> str:
        return f"{(self.created_at - _EPOCH) // _MICROSECOND}-{self.key}"


def named_like(column: InstrumentedAttribute[str], text: str | None) -> list[ColumnElement[bool]]:
    return [column.icontains(text, autoescape=True)] if text else []


def newest_first(
    query: Select[Row], key: InstrumentedAttribute[str], limit: int, after: Position | None
) -> Select[Row]:
    """Limits a query to one page, newest first. The `key` column breaks ties."""
    created_at = key.class_.created_at
    if after:
        query = query.where(tuple_(created_at, key) < (after.created_at, after.key))
    return query.order_by(created_at.desc(), key.desc()).limit(limit)
