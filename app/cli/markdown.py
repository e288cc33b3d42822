"""Writes users' text into Markdown as text."""

import re
from collections.abc import Iterable, Sequence

from app.text import printable


def as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!$@:]", r"\\\g<0>", printable(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Sequence[str]]]) -> list[str]:
    """Returns a table's lines. A cell is a text, or several lines of text."""
    cells = ([as_text(x) if isinstance(x, str) else "<br>".join(map(as_text, x)) for x in row] for row in rows)
    return [f"| {' | '.join(headings)} |", f"{'|---' * len(headings)}|", *(f"| {' | '.join(row)} |" for row in cells)]
