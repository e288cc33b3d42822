"""Writes the portable artifact without taking the weights through text.

jaxlib serializes the module with one number standing in for each large constant. The weights then replace those
numbers in the bytecode's table of attributes. The result has the bytes that jaxlib makes of the whole text.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from converters.formats.mlir.writer import Dense, ModuleOp
from converters.formats.streaming import LARGE_BYTES, Sink, write_array
from converters.ir import Array, Shape

_ATTRIBUTES, _SIZES = 2, 3  # Sections of MLIR's bytecode.
_TENSOR, _RANKED_TENSOR = 15, 20  # VHLO's codes for an attribute and a type, which its compatibility promise fixes.


def _varint(number: int) -> bytes:
    """Encodes MLIR's prefix varint, in which the first byte's trailing zeros count the bytes that follow."""
    length = max(-(-number.bit_length() // 7), 1)
    return ((number << 1 | 1) << length - 1).to_bytes(length, "little")


@dataclass
class _Reader:
    data: bytes
    at: int = 0

    def take(self, count: int) -> bytes:
        self.at += count
        return self.data[self.at - count : self.at]

    def varint(self) -> int:
        first = self.data[self.at]
        length = (first & -first).bit_length()
        return int.from_bytes(self.take(length), "little") >> length

    @property
    def more(self) -> bool:
        return self.at < len(self.data)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


class Weights:
    """The large constants of a module. As in MLIR, equal ones are stored once, and a uniform one as a single number."""

    def __init__(self, module: ModuleOp) -> None:
        self._numbers: dict[Dense, bytes] = {}
        self._arrays: dict[tuple[Shape, bytes], Array] = {}
        alike: dict[tuple[str, bytes], list[Dense]] = defaultdict(list)
        constants = (x for op in module.walk() for x in op.attributes.values() if isinstance(x, Dense))
        for constant in (x for x in constants if x.array.nbytes >= LARGE_BYTES and x.array.dtype.kind != "b"):
            bits = _bits(constant.array)
            sample = bits.flat[:: bits.size // 61]
            if (sample == sample[0]).all() and bits.min() == bits.max():
                self._numbers[constant] = sample[0].tobytes()
            else:
                alike[constant.type, sample.tobytes()].append(constant)
        taken = {(constant.array.shape, number) for constant, number in self._numbers.items()}
        counters: dict[Shape, Iterator[int]] = defaultdict(itertools.count)

        def unused_number(array: Array) -> bytes | None:
            while (count := next(counters[array.shape])) < 256**array.itemsize:
                if (array.shape, number := count.to_bytes(array.itemsize, "little")) not in taken:
                    return number
            return None  # An 8-bit type has only 256 stand-ins, so further tensors of this shape go through text.

        for group in alike.values():
            distinct: list[tuple[Array, bytes | None]] = []
            for constant in group:
                bits = _bits(constant.array)
                twin = next((known for known in distinct if np.array_equal(known[0], bits)), None)
                if twin is None:
                    distinct.append(twin := (bits, unused_number(bits)))
                if number := twin[1]:
                    self._numbers[constant], self._arrays[bits.shape, number] = number, twin[0]

    def stand_in(self, constant: Dense) -> str | None:
        return f'"0x{self._numbers[constant].hex()}"' if constant in self._numbers else None

    def write_into(self, bytecode: bytes, file: Sink) -> None:
        """Writes `bytecode`, which was serialized with stand-ins, with the real weights in their place."""
        reader = _Reader(bytecode, bytecode.index(b"\0", 5) + 1)  # Skips the magic, the version and the producer.
        file.write(bytecode[: reader.at])
        sections = {}
        while reader.more:
            (number,) = reader.take(1)
            assert number < 128, "an aligned section can't be moved"
            sections[number] = reader.take(reader.varint())
        sizes, parts = self._replaced(sections[_SIZES], sections[_ATTRIBUTES])
        for number, content in sections.items():
            written = {_SIZES: [sizes], _ATTRIBUTES: parts}.get(number, [content])
            file.write(bytes([number]) + _varint(sum(len(x) if isinstance(x, bytes) else x.nbytes for x in written)))
            for part in written:
                if isinstance(part, bytes):
                    file.write(part)
                else:
                    write_array(file, part)

    def _replaced(self, sizes: bytes, entries: bytes) -> tuple[bytes | Array, list[bytes | Array]]:
        """Returns both sections with the weights put in.

        `sizes` lists the attributes and then the types, grouped by dialect, each as size × 2 + a flag.
        """
        listing, contents = _Reader(sizes), _Reader(entries)
        numbers = [listing.varint(), listing.varint()]
        found: list[tuple[int, bytes]] = []  # The position of each entry's size in `numbers`, and the entry.
        while listing.more:
            numbers += [listing.varint(), count := listing.varint()]
            for _ in range(count):
                numbers.append(listing.varint())
                found.append((len(numbers) - 1, contents.take(numbers[-1] >> 1)))
        types, waiting = [entry for _, entry in found[numbers[0] :]], dict(self._arrays)
        parts: list[bytes | Array] = []
        for place, entry in found[: numbers[0]]:
            fields = _Reader(entry)
            if numbers[place] & 1 and fields.varint() == _TENSOR and fields.more:
                shape, head = _shape_of(types[fields.varint()]), entry[: fields.at]
                if (array := waiting.pop((shape, fields.take(fields.varint())), None)) is not None:
                    parts += [head := head + _varint(array.nbytes), array]
                    numbers[place] = (len(head) + array.nbytes) << 1 | 1
                    continue
            parts.append(entry)
        assert not waiting, "a weight has no place in the bytecode"
        return b"".join(map(_varint, numbers)), [*parts, *types]


def _shape_of(type: bytes) -> Shape:
    fields = _Reader(type)
    return tuple(fields.varint() >> 1 for _ in range(fields.varint())) if fields.varint() == _RANKED_TENSOR else ()
