"""Element types and tensor types."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, overload

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from converters.ir.symbols import Dim, product_of, static

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[Dim, ...]
StaticShape = tuple[int, ...]
Scalar = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)  # Only at a model's edges. The core IR holds it in float32.
VOID: DType = np.dtype("V1")
DTYPES = frozenset({BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64})


class TypeRuleError(ValueError):
    """Operands or attributes break a primitive's type rule."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise TypeRuleError(message)


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape
    size: Dim = field(init=False, compare=False, repr=False)  # Kept, since a product of open dimensions is slow.

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", product_of(self.shape))

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}[{','.join(map(str, self.shape))}]"

    @property
    def static_shape(self) -> StaticShape:
        """The shape as numbers. An open dimension raises NeedsStaticShape, which refuses the current node."""
        return tuple(map(static, self.shape))

    @property
    def static_size(self) -> int:
        return static(self.size)

    @property
    def nbytes(self) -> int:
        return self.static_size * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class TupleType(TensorType):
    """The type of an op with several results. Its element type is void, so no rule about tensors applies to it."""

    parts: tuple[TensorType, ...]

    @classmethod
    def of(cls, parts: Iterable[TensorType]) -> "TupleType":
        return cls(VOID, (), tuple(parts))

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parts))})"


@cache
def short_name(dtype: DType) -> str:
    return "bool" if dtype == BOOL else f"{dtype.kind}{dtype.itemsize * 8}"


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def lowest(dtype: DType) -> Scalar:
    """Returns the type's lowest value, which is the identity of `max`."""
    if dtype == BOOL:
        return False
    return -math.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> Scalar:
    """Returns the type's highest value, which is the identity of `min`."""
    if dtype == BOOL:
        return True
    return math.inf if is_float(dtype) else int(np.iinfo(dtype).max)


@overload
def ceil_divide(size: int, part: int) -> int: ...
@overload
def ceil_divide(size: Dim, part: Dim) -> Dim: ...
def ceil_divide(size: Dim, part: Dim) -> Dim:
    return -(-size // part)


def ceil_log2(size: int) -> int:
    return max(size - 1, 0).bit_length()


def rounded_up(size: int, multiple: int) -> int:
    return ceil_divide(size, multiple) * multiple


def compact(array: Array) -> Array:
    """Undoes broadcasting: each axis with a stride of zero gets length 1."""
    if 0 not in array.strides:
        return array
    return array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides), ...)]


def converted(array: Array, dtype: DType) -> Array | None:
    """Returns the same values in another type, or None if they don't fit. Floats may round, but not overflow."""
    if array.dtype == dtype:
        return array
    if array.dtype in (BF16, np.dtype("V2")):  # An .npz keeps bfloat16 as plain bytes.
        array = array.view(BF16).astype(F32)
    if array.dtype.kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    kept = np.isfinite(result) == np.isfinite(array) if is_float(dtype) else result == array
    return result if kept.all() else None


def as_bfloat16(array: Array) -> Array:
    """Rounds to bfloat16, and returns the result as float32."""
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(BF16).astype(F32)


def signless(dtype: DType) -> DType:
    """Returns the signed type that holds an unsigned one's bits, for formats that have no unsigned types."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" else dtype


def digest_of(array: Array) -> bytes:
    """Hashes an array's elements in row-major order, to find equal weights."""
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
