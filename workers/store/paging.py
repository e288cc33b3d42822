"""Keyset pagination. A page starts at a position and not at an offset, so inserts and deletes don't shift it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Generic, Self, TypeVar

from sqlalchemy import ColumnElement, Select, tuple_
from sqlalchemy.orm import InstrumentedAttribute, Session

from workers.store.tables import Batch, Job, Searchable, Upload, folded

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


@dataclass(frozen=True)
class PageRequest:
    """Asks for the newest rows, for those that follow `after`, or for those that precede `before`."""

    limit: int
    after: Position | None = None
    before: Position | None = None


@dataclass(frozen=True)
class Page(Generic[Row]):
    """Rows, newest first, with the cursors of the newer page and of the older one."""

    rows: Sequence[Row]
    previous: str | None
    next: str | None


def named_like(table: type[Searchable], text: str | None) -> list[ColumnElement[bool]]:
    return [table.folded_name.contains(folded(text), autoescape=True)] if text else []


def read_page(session: Session, query: Select[Row], key: InstrumentedAttribute[str], wanted: PageRequest) -> Page[Row]:
    """Reads one page of a query's rows. The `key` column breaks ties between equal times."""
    created_at, after, before = key.class_.created_at, wanted.after, wanted.before
    if after:
        query = query.where(tuple_(created_at, key) < (after.created_at, after.key))
    if before:
        query = query.where(tuple_(created_at, key) > (before.created_at, before.key))
    order = (created_at, key) if before else (created_at.desc(), key.desc())
    found = session.scalars(query.order_by(*order).limit(wanted.limit + 1)).all()
    rows, has_more = found[: wanted.limit], len(found) > wanted.limit
    if not rows:
        return Page(rows, None, None)
    nearest, farthest = str(Position.of(rows[0])), str(Position.of(rows[-1])) if has_more else None
    return Page(rows[::-1], farthest, nearest) if before else Page(rows, nearest if after else None, farthest)
