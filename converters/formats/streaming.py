"""Writes weights without holding a second copy of them, and hashes a file while it is being written."""

import hashlib
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from converters.ir import Array, DType

LARGE_BYTES = 1 << 14  # A constant of this size or more is streamed, and not handed to a serializer.
_PIECE_BYTES, _SLAB_BYTES = 1 << 19, 1 << 21  # The most bytes written at once, and copied at once.
_TILE = 64  # The tile size of a transposing copy, which fits the CPU cache.
_PIECES_AHEAD = 3


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object:
        """Writes the data, which must not change afterwards."""


def _contiguous(part: Array, dtype: DType) -> Array:
    if part.ndim < 2 or abs(part.strides[-1]) < _TILE * part.itemsize:
        return np.ascontiguousarray(part, dtype)
    copy = np.empty(part.shape, dtype)
    for start in range(0, part.shape[-1], _TILE):
        copy[..., start : start + _TILE] = part[..., start : start + _TILE]
    return copy


def pieces_of(array: Array, dtype: DType | None = None) -> Iterator[Array]:
    """Yields the array's bytes in row-major order, in pieces. Only what is transposed or converted is copied."""
    dtype = array.dtype if dtype is None else dtype
    array = array.reshape(-1) if array.flags.c_contiguous else array
    row = math.prod(array.shape[1:]) * dtype.itemsize
    if row > _SLAB_BYTES:
        for part in array:
            yield from pieces_of(part, dtype)
        return
    step = max(_PIECE_BYTES // max(row, 1), min(_TILE, _SLAB_BYTES // max(row, 1)))
    for start in range(0, len(array), step):
        flat = _contiguous(array[start : start + step], dtype).reshape(-1).view(np.uint8)
        yield from (flat[at : at + _PIECE_BYTES] for at in range(0, len(flat), _PIECE_BYTES))


def write_array(file: Sink, array: Array, dtype: DType | None = None) -> None:
    for piece in pieces_of(array, dtype):
        file.write(piece.data)


class HashedFile:
    def __init__(self, file: BinaryIO, hasher: ThreadPoolExecutor) -> None:
        self.size, self.digest = 0, hashlib.sha256()
        self._file, self._hasher = file, hasher
        self._small, self._hashing = bytearray(), deque[Future[None]]()

    def write(self, data: bytes | memoryview, /) -> None:
        if len(data) >= LARGE_BYTES:
            self.flush()
            self._pass_on(data)
        else:
            self._small += data
            if len(self._small) > _PIECE_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._small:
            self._pass_on(memoryview(self._small))
            self._small = bytearray()

    def _pass_on(self, data: bytes | memoryview) -> None:
        if len(self._hashing) == _PIECES_AHEAD:
            self._hashing.popleft().result()
        self._hashing.append(self._hasher.submit(self.digest.update, data))
        self.size += self._file.write(data)


@contextmanager
def hashed_file(path: Path) -> Iterator[HashedFile]:
    """Opens a file that is hashed as it is written. Its size and digest are final once the block is left."""
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        yield (hashed := HashedFile(file, hasher))
        hashed.flush()
