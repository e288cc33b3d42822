"""Compares the IR listings before and after a stage."""

import difflib
import re
from collections.abc import Iterator, Sequence

_VALUE = re.compile(r"%\d+")
_WINDOW = 2000  # difflib is quadratic, so long texts are compared piece by piece.


def _changes(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[range, range]]:
    """Yields the line ranges that differ. Each window starts where the previous window's last match ended."""
    i = j = 0
    while i < len(old) or j < len(new):
        matcher = difflib.SequenceMatcher(None, old[i : i + _WINDOW], new[j : j + _WINDOW])
        steps, is_last = matcher.get_opcodes(), i + _WINDOW >= len(old) and j + _WINDOW >= len(new)
        if not is_last and len(steps) > 1 and steps[-1][0] != "equal" and steps[-1][1] > _WINDOW // 2:
            steps.pop()
        yield from ((range(i + a, i + b), range(j + c, j + d)) for kind, a, b, c, d in steps if kind != "equal")
        i, j = i + steps[-1][2], j + steps[-1][4]


def ir_diff(before: str, after: str) -> str:
    """Returns the removed and added lines. Value numbers are ignored, because every pass renumbers them."""
    old, new = before.splitlines(), after.splitlines()
    lines = []
    for removed, added in _changes(*([_VALUE.sub("%", line) for line in text] for text in (old, new))):
        lines.append(f"@@ -{removed.start + 1},{len(removed)} +{added.start + 1},{len(added)} @@")
        lines += [*(f"-{old[n]}" for n in removed), *(f"+{new[n]}" for n in added)]
    return "".join(f"{line}\n" for line in lines)
