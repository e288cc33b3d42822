"""Finds the fields of a flatbuffer's tables by number, for schemas that have no generated reader."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table


@dataclass
class Record:
    table: Table

    def _offset(self, field: int) -> int:
        return int(self.table.Offset(4 + 2 * field))

    def place(self, field: int) -> int:
        """Returns a field's offset in the buffer. Raises KeyError if the field is absent."""
        if not (offset := self._offset(field)):
            raise KeyError(field)
        return int(self.table.Pos) + offset

    def number(self, field: int, format: str, default: int = 0) -> Any:
        offset = self._offset(field)
        return struct.unpack_from(f"<{format}", self.table.Bytes, self.table.Pos + offset)[0] if offset else default

    def vector(self, field: int, format: str = "B") -> np.ndarray[Any, Any]:
        if not (offset := self._offset(field)):
            return np.empty(0, format)
        return np.frombuffer(self.table.Bytes, f"<{format}", self.table.VectorLen(offset), self.table.Vector(offset))

    def text(self, field: int) -> str:
        return self.vector(field).tobytes().decode(errors="replace")

    def _places(self, field: int) -> Iterator[int]:
        return (self.table.Vector(self._offset(field)) + 4 * n for n in range(len(self.vector(field, "I"))))

    def texts(self, field: int) -> list[str]:
        return [bytes(self.table.String(place)).decode(errors="replace") for place in self._places(field)]

    def record(self, field: int) -> "Record":
        return Record(Table(self.table.Bytes, self.table.Indirect(self.table.Pos + self._offset(field))))

    def records(self, field: int) -> list["Record"]:
        return [Record(Table(self.table.Bytes, self.table.Indirect(place))) for place in self._places(field)]


def root_of(data: bytes | bytearray) -> Record:
    return Record(Table(data, Table(data, 0).Get(number_types.UOffsetTFlags, 0)))
