"""Lifts the large tensors out of an ONNX file's bytes, so that protobuf never copies them.

Each becomes external data that points back into the file. What this doesn't understand it leaves to protobuf.
"""

import secrets
from collections.abc import Iterator

from onnx import StringStringEntryProto, TensorProto

# The location of lifted data. It is random, so that no file can pass its own external data off as lifted.
OWN_FILE = f"#{secrets.token_hex(16)}"

_LARGE_BYTES = 1 << 14  # Smaller tensors stay, since shape inference reads them.
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_ELSEWHERE = {TensorProto.EXTERNAL_DATA_FIELD_NUMBER, TensorProto.DATA_LOCATION_FIELD_NUMBER}
# The fields of each kind of message that lead to a tensor. Subgraphs and functions seldom hold weights.
_WAYS = {"model": {7: "graph"}, "graph": {1: "node", 5: "tensor"}, "node": {5: "attribute"}, "attribute": {5: "tensor"}}
_FIXED_SIZES = {1: 8, 5: 4}  # The size in bytes of each fixed-size wire type.


class _Malformed(Exception):
    pass


def _read_varint(data: memoryview, at: int, end: int) -> tuple[int, int]:
    if at < end and data[at] < 128:
        return data[at], at + 1
    number = 0
    for shift in range(0, 70, 7):
        if at >= end:
            break
        number |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return number, at
    raise _Malformed


def _varint(number: int) -> bytes:
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def _fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's number and three offsets: its start, its content's start and its end.

    A number has no content.
    """
    while at < end:
        start = at
        tag, at = _read_varint(data, at, end)
        length = 0
        if tag & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[tag & 7]
        elif tag & 7 in (0, 2):
            number, at = _read_varint(data, at, end)
            length = number if tag & 7 else 0
        else:
            raise _Malformed
        if at + length > end:
            raise _Malformed
        yield tag >> 3, start, at, at + length
        at += length


def _tensor(data: memoryview, start: int, end: int) -> bytes:
    fields = list(_fields(data, start, end))
    raw = [field for field in fields if field[0] == _RAW_DATA]
    if len(raw) != 1 or raw[0][3] - raw[0][2] < _LARGE_BYTES or any(field[0] in _ELSEWHERE for field in fields):
        return bytes(data[start:end])
    _, before, first, last = raw[0]
    where = {"location": OWN_FILE, "offset": str(first), "length": str(last - first)}
    entries = [StringStringEntryProto(key=key, value=value) for key, value in where.items()]
    pointer = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries)
    return b"".join([data[start:before], data[last:end], pointer.SerializeToString()])


def _message(kind: str, data: memoryview, start: int, end: int) -> bytes:
    if kind == "tensor":
        return _tensor(data, start, end)
    parts: list[bytes | memoryview] = []
    ways = _WAYS[kind]
    followed = 0
    for number, before, first, last in _fields(data, start, end):
        followed += number in ways
        if number in ways and last - first >= _LARGE_BYTES:
            inner = _message(ways[number], data, first, last)
            parts += [data[start:before], _varint(number << 3 | 2), _varint(len(inner)), inner]
            start = last
    if kind == "attribute" and followed > 1:  # Protobuf would merge them into one tensor.
        raise _Malformed
    return b"".join([*parts, data[start:end]])


def without_weights(model: memoryview) -> bytes:
    try:
        return _message("model", model, 0, len(model))
    except _Malformed:
        return bytes(model)
