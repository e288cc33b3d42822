"""Parses MLIR's types and attributes."""

import binascii
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.formats.mlir.scanner import NAME, MlirSyntaxError, Scanner
from converters.formats.mlir.syntax import Type, Unreadable
from converters.ir import Array, DType
from converters.ir.types import BOOL, is_float

_TYPE_NAME = re.compile(rb"!?[A-Za-z_][\w$.]*")
_ATTRIBUTE_NAME = re.compile(rb"#[\w$.]+")
_NUMBER = re.compile(rb"-?(?:0x[0-9A-Fa-f]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)")
_FIELDS = re.compile(rb"<\s*(?:\w+\s*=|>)")
_TENSOR = re.compile(r"(\*x|(?:(?:\d+|\?)x)*)(!?[\w.]+(?:<.*>)?)(?:,\s*#.*)?", re.DOTALL)
_LARGEST_TENSOR = 2**48


@dataclass(frozen=True)
class Resource:
    """A constant whose data follows at the end of the file."""

    name: str
    type: Type


def from_bytes(data: bytes | memoryview, type: Type) -> Array | Unreadable:
    dtype, shape = type.dtype, type.shape
    if dtype is None or shape is None:
        return Unreadable(f"its type {type.text} is not supported")
    size = math.prod(shape)
    if type.element == "i48" and len(data) in (6, 6 * size):  # Pad each to 64 bits, and sign-extend by a shift.
        widened = np.pad(np.frombuffer(data, np.uint8).reshape(-1, 6), [(0, 0), (2, 0)]).view(dtype) >> 16
        data = widened.tobytes()
    if len(data) == size * dtype.itemsize:
        array = np.frombuffer(data, np.uint8 if dtype == BOOL else dtype).reshape(shape)
        return array != 0 if dtype == BOOL else array
    if dtype == BOOL and len(data) == -(-size // 8):  # Older LLVM packs the bits.
        return np.unpackbits(np.frombuffer(data, np.uint8), count=size, bitorder="little").reshape(shape).view(BOOL)
    if len(data) == dtype.itemsize:
        return np.broadcast_to(
            np.frombuffer(data, np.uint8) != 0 if dtype == BOOL else np.frombuffer(data, dtype), shape
        )
    raise ValueError(f"{len(data)} bytes do not make {type.text}")


def _number(token: str, dtype: DType | None) -> int | float:
    if token in ("true", "false"):
        return token == "true"
    if dtype is not None and is_float(dtype):  # In hex, a float is given by its bits.
        return float(np.array(int(token, 16), f"u{dtype.itemsize}").view(dtype)) if "x" in token else float(token)
    return int(token, 16) if "x" in token else int(token) if token.lstrip("-").isdigit() else float(token)


def _from_literals(text: str, type: Type) -> Array | Unreadable:
    if (dtype := type.dtype) is None or (shape := type.shape) is None:
        return Unreadable(f"its type {type.text} is not supported")
    numbers = [_number(token, dtype) for token in re.findall(r"[^\s,\[\]]+", text)]
    if not is_float(dtype):  # A signless integer may be written signed or unsigned.
        span = 2 ** (8 * dtype.itemsize)
        if not all(isinstance(n, int) and -span // 2 <= n < span for n in numbers):
            raise ValueError(f"a number does not fit {dtype}")
        array = np.array([n % span for n in numbers], np.uint64).astype(dtype)
    else:
        with np.errstate(over="ignore"):
            array = np.array(numbers, dtype)
    if array.size != math.prod(shape) and array.size != 1:
        raise ValueError(f"{array.size} numbers do not fill the shape {list(shape)}")
    return np.broadcast_to(array[0], shape) if array.size == 1 else array.reshape(shape)


class AttributeParser(Scanner):
    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.aliases: dict[str, Any] = {}

    def type(self) -> Type:
        name = self.token(_TYPE_NAME, "a type")
        if not self.text.startswith(b"<", self.at):
            return self.aliases[name] if isinstance(self.aliases.get(name), Type) else Type(name)
        start, inner = self.at, self.bracketed()
        if name != "tensor":
            return Type(f"{name}<{inner}>")
        parts = _TENSOR.fullmatch(inner.strip())
        dims = tuple(None if size in "?*" else int(size[:30]) for size in parts[1].split("x")[:-1]) if parts else ()
        if not parts or len(dims) > 32 or math.prod(size or 1 for size in dims) > _LARGEST_TENSOR:
            self.at = start
            self.expected("a tensor's shape and element type, of a size that can exist")
        element = alias.text if isinstance(alias := self.aliases.get(parts[2]), Type) else parts[2]
        return Type(f"tensor<{inner}>", element, None if parts[1] == "*x" else dims)

    def types(self) -> list[Type]:
        """Parses one type, or any number of types in parentheses."""
        return self.listed(self.type, b")") if self.accept(b"(") else [self.type()]

    def signature(self) -> tuple[list[Type], list[Type]]:
        taken = self.types()
        self.expect(b"->")
        return taken, self.types()

    def dictionary(self, end: bytes = b"}") -> dict[str, Any]:
        """Parses a dictionary whose opening bracket has been read."""

        def entry() -> tuple[str, Any]:
            name = self.string() if self.sees(b'"') else self.token(NAME, "an attribute's name")
            return name, self.attribute() if self.accept(b"=") else True

        return dict(self.listed(entry, end))

    def optional_dictionary(self) -> dict[str, Any]:
        return self.dictionary() if self.accept(b"{") else {}

    def attribute(self) -> Any:
        self.skip_space()
        start = self.at
        try:
            return self._attribute()
        except MlirSyntaxError:
            raise
        except (OverflowError, ValueError) as problem:
            self.at = start
            self.fail(f"this attribute is malformed: {problem}")

    def _attribute(self) -> Any:
        if self.sees(b'"'):
            return self.string()
        if self.accept(b"@"):
            return self.symbol()
        if self.accept(b"["):
            return self.listed(self.attribute, b"]")
        if self.accept(b"{"):
            return self.dictionary()
        if self.sees(b"("):
            return self.signature()
        if self.sees(b"dense<", b"dense_resource<"):
            return self.constant()[0]
        if self.accept(b"array<"):
            self.type()
            self.accept(b":")
            return self.listed(self.attribute, b">")
        if number := self.match(_NUMBER):
            return _number(number, Type("", self.type().text).dtype if self.accept(b":") else None)
        if name := self.match(_ATTRIBUTE_NAME):
            return self._of_a_dialect(name)
        if self.sees(b"loc("):
            self.at += 3
            return self.bracketed()
        text = self.type().text
        return {"true": True, "false": False}.get(text, text)

    def symbol(self) -> str:
        return self.string() if self.sees(b'"') else self.token(NAME, "a symbol's name")

    def _of_a_dialect(self, name: str) -> Any:
        """Parses a dialect's attribute: fields become a dict, an enum becomes its member's name, and the rest stays
        text.
        """
        if not self.text.startswith(b"<", self.at):
            return self.aliases.get(name, name)
        if name.startswith(("#stablehlo.", "#tosa.")) and _FIELDS.match(self.text, self.at):
            self.at += 1
            return self.dictionary(b">")
        inner = self.bracketed()
        return enum[1] if (enum := re.fullmatch(r"(?:\w+ )?(\w+)", inner)) else inner

    def constant(self) -> tuple[Array | Resource | Unreadable, Type]:
        is_resource = self.token(NAME, "a constant") == "dense_resource"
        if is_hex := self.text.startswith(b'<"0x', self.at):
            self.at += 1
            digits = self.raw_string()
            self.expect(b">")
        else:
            inner = self.bracketed()
        self.expect(b":")
        type = self.type()
        try:
            if is_hex:
                return from_bytes(binascii.unhexlify(memoryview(digits)[2:]), type), type
            return Resource(inner.strip('"'), type) if is_resource else _from_literals(inner, type), type
        except (OverflowError, ValueError) as problem:
            self.fail(f"the constant before this is malformed: {problem}")
