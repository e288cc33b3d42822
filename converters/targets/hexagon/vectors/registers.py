"""The layout of vector values in registers, and the loads that bring them there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from converters.ir.types import ceil_divide, ceil_log2
from converters.loops.expressions import Apply, Element, Expression, Gather, Numbers, Total, dtype_of, lanes_of
from converters.loops.operations import Op
from converters.targets.hexagon.kernels.record import VECTOR, defined_in

WORD = 4
_MOST_TABLE_ENTRIES = defined_in("lanes.h", "MOST_TABLE_ENTRIES")
_MOST_WINDOWS = 16  # The most loads that one vector is assembled from.
_AT_ANY_WIDTH = (Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR, Op.XOR, Op.BITCAST)


def lane_bytes(expressions: Sequence[Expression]) -> int:
    """Returns a nest's lane width: a 32-bit word, unless it only moves and compares elements of one size."""
    sizes = set()
    for x in expressions:
        if isinstance(x, Total) or (lanes_of(x) > 1 and not isinstance(x, Numbers)):
            is_arithmetic = isinstance(x, Apply | Total) and x.op not in _AT_ANY_WIDTH
            sizes.add(WORD if is_arithmetic else dtype_of(x).itemsize)
    return sizes.pop() if len(sizes) == 1 else WORD


def vectors_for(lanes: int, item_bytes: int) -> int:
    return ceil_divide(lanes * item_bytes, VECTOR)


@dataclass(frozen=True)
class ByteWindow:
    """The bytes that one load or store covers, relative to an element."""

    start: int
    count: int
    places: bytes = b""  # The source byte for each vector byte, or 255 for none. Empty means all, in order.

    def is_aligned(self, first: Element, multiple: int = VECTOR) -> bool:
        size = first.dtype.itemsize
        steps = [first.index.offset * size + self.start, *(factor * size for _, factor in first.index.terms)]
        return _is_ours(first) and all(step % multiple == 0 for step in steps)

    def lies_in_one_vector(self, first: Element) -> bool:
        return self.is_aligned(first, 2 ** ceil_log2(self.count))

    def may_load_whole(self, first: Element) -> bool:
        return _is_ours(first) or first.index.high * first.dtype.itemsize + self.start + VECTOR <= first.buffer.nbytes


def _is_ours(x: Element) -> bool:
    """True in the weights and the workspace, where a buffer starts on a vector boundary and has a vector after it."""
    return x.buffer.space in ("weights", "workspace")


def windows_of_run(x: Element) -> list[ByteWindow]:
    size = x.lanes * x.dtype.itemsize
    return [ByteWindow(start, min(size - start, VECTOR)) for start in range(0, size, VECTOR)]


@lru_cache(maxsize=256)
def windows_of_pattern(offsets: Numbers, item_bytes: int) -> Sequence[Sequence[ByteWindow]]:
    """Returns, for each vector, the loads that its bytes are picked from."""
    wanted = (np.array(offsets.values)[:, None] * item_bytes + np.arange(item_bytes)).reshape(-1)
    return [list(_covering(wanted[at : at + VECTOR].tolist())) for at in range(0, len(wanted), VECTOR)]


def _covering(wanted: Sequence[int]) -> Iterator[ByteWindow]:
    if list(wanted) == list(range(wanted[0], wanted[0] + len(wanted))):
        yield ByteWindow(wanted[0], len(wanted))
        return
    left = sorted(set(wanted))
    while left:
        start, inside = left[0], [byte for byte in left if byte < left[0] + VECTOR]
        places = bytes(byte - start if start <= byte <= inside[-1] else 255 for byte in wanted)
        yield ByteWindow(start, inside[-1] - start + 1, places.ljust(VECTOR, b"\xff"))
        left = left[len(inside) :]


def gather_strategy(x: Gather) -> Literal["pattern", "table", "scalar"]:
    if isinstance(x.offsets, Numbers):
        is_near = max(map(len, windows_of_pattern(x.offsets, x.dtype.itemsize))) <= _MOST_WINDOWS
        return "pattern" if is_near else "scalar"
    return "table" if not x.first.index.terms and x.span <= _MOST_TABLE_ENTRIES else "scalar"
