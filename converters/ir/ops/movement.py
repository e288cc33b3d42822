"""Primitives that move data without computing on it."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import Trait, check_constant_size, check_tensor_size, constant, primitive
from converters.ir.graph import Value
from converters.ir.symbols import (
    Dim,
    Size,
    guard_at_least,
    guard_equal,
    guard_greater,
    guard_max,
    guard_min,
    guard_same_shape,
    is_symbolic,
    product_of,
    static,
    sum_of,
)
from converters.ir.types import I32, Array, DType, Scalar, Shape, TensorType, is_integer, require

_Size = TypeVar("_Size", bound=Dim)
Ints = Sequence[int]
Dims = Sequence[Dim]
Pads = Sequence[Sequence[Dim]]  # (before, after) for each axis.


def replaced(sizes: Sequence[_Size], axis: int, size: _Size) -> tuple[_Size, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def inverse(perm: Ints) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


@primitive(lambda x, shape: x.reshape(shape), Trait.MOVEMENT)
def reshape(x: Value, *, shape: Dims) -> TensorType:
    fits = all(guard_at_least(size, 0) for size in shape) and guard_equal(product_of(shape), x.size)
    require(fits, f"can't reshape {list(x.shape)} to {list(shape)}")
    return TensorType(x.dtype, tuple(shape))


@reshape.simplifier
def _merge_reshapes(x: Value, *, shape: Dims) -> Value | None:
    if x.shape == shape:
        return x
    return reshape(x.operands[0], shape=shape) if x.prim is reshape else None


@primitive(lambda x, perm: x.transpose(perm), Trait.MOVEMENT)
def transpose(x: Value, *, perm: Ints) -> TensorType:
    require(sorted(perm) == list(range(x.rank)), f"{list(perm)} is no permutation of {x.rank} axes")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in perm))


@transpose.simplifier
def _merge_transposes(x: Value, *, perm: Ints) -> Value | None:
    if x.prim is transpose:
        return transpose(x.operands[0], perm=[x.attrs["perm"][axis] for axis in perm])
    moved = [axis for axis in perm if x.shape[axis] != 1]
    return reshape(x, shape=[x.shape[axis] for axis in perm]) if moved == sorted(moved) else None


@primitive(lambda x, shape: np.broadcast_to(x, shape), Trait.MOVEMENT)
def broadcast(x: Value, *, shape: Dims) -> TensorType:
    """Repeats axes of length 1. The rank stays."""
    fits = len(shape) == x.rank and all(
        have == 1 or guard_equal(have, want) for have, want in zip(x.shape, shape, strict=True)
    )
    require(
        fits and all(guard_at_least(size, 0) for size in shape), f"can't broadcast {list(x.shape)} to {list(shape)}"
    )
    return TensorType(x.dtype, tuple(shape))


@broadcast.simplifier
def _merge_broadcasts(x: Value, *, shape: Dims) -> Value | None:
    if x.shape == shape:
        return x
    return broadcast(x.operands[0], shape=shape) if x.prim is broadcast else None


def _slice(x: Array, starts: Ints, sizes: Ints, strides: Ints) -> ArrayLike:
    spans = zip(starts, sizes, strides, strict=True)
    return x[(*(slice(start, start + size * stride, stride) for start, size, stride in spans), ...)]


@primitive(_slice, Trait.MOVEMENT)
def slice_(x: Value, *, starts: Dims, sizes: Dims, strides: Dims) -> TensorType:
    for length, start, size, stride in zip(x.shape, starts, sizes, strides, strict=True):
        last = start + (size - 1) * stride
        inside = size == 0 or (guard_at_least(size, 0) and guard_at_least(start, 0) and guard_greater(length, last))
        require(stride > 0 and inside, f"the slice leaves a tensor of shape {list(x.shape)}")
    return TensorType(x.dtype, tuple(sizes))


@slice_.simplifier
def _whole_slice(x: Value, *, starts: Dims, sizes: Dims, strides: Dims) -> Value | None:
    return x if x.shape == sizes else None


@primitive(lambda x, axes: np.flip(x, axes), Trait.MOVEMENT)
def reverse(x: Value, *, axes: Ints) -> TensorType:
    require(all(0 <= axis < x.rank for axis in axes), f"axes {list(axes)} are out of range")
    return x.type


@reverse.simplifier
def _nothing_to_reverse(x: Value, *, axes: Ints) -> Value | None:
    return x if all(x.shape[axis] == 1 for axis in axes) else None


@primitive(lambda x, pads, value: np.pad(x, pads, constant_values=np.asarray(value, x.dtype)) if pads else x)
def pad(x: Value, *, pads: Pads, value: Scalar) -> TensorType:
    require(len(pads) == x.rank, f"{len(pads)} pairs of pads for {x.rank} axes")
    require(all(guard_at_least(amount, 0) for pair in pads for amount in pair), "pads are negative")
    return TensorType(x.dtype, tuple(size + sum_of(pair) for size, pair in zip(x.shape, pads, strict=True)))


@pad.simplifier
def _no_padding(x: Value, *, pads: Pads, value: Scalar) -> Value | None:
    return x if all(pair == (0, 0) for pair in pads) else None


@primitive(lambda *parts, axis: np.concatenate(parts, axis))
def concat(*parts: Value, axis: int) -> TensorType:
    first = parts[0]
    require(0 <= axis < first.rank, f"axis {axis} is out of range for rank {first.rank}")
    for part in parts:
        alike = part.rank == first.rank and guard_same_shape(
            replaced(part.shape, axis, 0), replaced(first.shape, axis, 0)
        )
        require(alike and part.dtype == first.dtype, f"can't join {first.type} and {part.type} on axis {axis}")
    return TensorType(first.dtype, replaced(first.shape, axis, sum_of(part.shape[axis] for part in parts)))


@concat.simplifier
def _drop_empty_parts(*parts: Value, axis: int) -> Value | None:
    kept = [part for part in parts if part.size != 0]
    if len(kept) == 1:
        return kept[0]
    return concat(*kept, axis=axis) if len(kept) < len(parts) else None


@primitive(lambda x, indices, axis: np.take(x, indices, axis, mode="clip"), Trait.MOVEMENT)
def gather(x: Value, indices: Value, *, axis: int) -> TensorType:
    """Gathers as NumPy's `take` does. An index out of range is clamped, so no target reads outside the tensor."""
    require(is_integer(indices.dtype), f"indices are {indices.dtype}, not integers")
    require(0 <= axis < x.rank, f"axis {axis} is out of range for rank {x.rank}")
    may_take_none = indices.size == 0 or (isinstance(indices.size, Size) and indices.size.bounds()[0] <= 0)
    require(may_take_none or guard_greater(x.shape[axis], 0), "can't gather from an empty axis")
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@gather.simplifier
def _gather_as_slice_or_repeat(x: Value, indices: Value, *, axis: int) -> Value | None:
    if not indices.is_constant or isinstance(length := x.shape[axis], Size):
        return None
    taken = np.clip(indices.array.reshape(-1), 0, length - 1)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if (np.diff(taken) == 1).all():
        return along(x, axis, slice(int(taken[0]), int(taken[-1]) + 1)).reshape(shape)
    times = taken.size // length
    if np.array_equal(taken, np.repeat(np.arange(length), times)):
        rows = x.reshape((product_of(x.shape[: axis + 1]), 1, -1))
        return broadcast(rows, shape=replaced(rows.shape, 1, times)).reshape(shape)
    return None


def full(shape: Dims, number: Scalar | Size, dtype: DType) -> Value:
    if is_symbolic((*shape, number)):
        return broadcast_to(constant(number, dtype), shape)
    require(all(size >= 0 for size in shape), f"the shape {list(shape)} has a negative size")
    check_tensor_size(TensorType(dtype, tuple(shape)))
    return constant(np.broadcast_to(np.asarray(number, dtype), tuple(map(static, shape))))


@primitive()
def open_iota(*, length: Dim, dtype: DType) -> TensorType:
    """Counts up to an open dimension."""
    return TensorType(dtype, (length,))


def iota(shape: Dims, axis: int, dtype: DType = I32) -> Value:
    """Returns each element's index along `axis`. The other axes have length 1."""
    line = replaced([1] * len(shape), axis, shape[axis])
    if is_symbolic(line):
        return open_iota(length=shape[axis], dtype=dtype).reshape(line)
    check_constant_size(TensorType(dtype, line))
    return constant(np.arange(static(shape[axis]), dtype=dtype).reshape(line))


def common_shape(*shapes: Dims) -> Shape:
    """Returns the shape that all the shapes broadcast to."""
    common: list[Dim] = [1] * (rank := max(map(len, shapes)))
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size != 1 and not guard_equal(size, common[axis]):
                require(False, f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(common)


def broadcast_to(x: Value, shape: Dims) -> Value:
    return broadcast(x.reshape((1,) * (len(shape) - x.rank) + x.shape), shape=shape)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat(*(x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts), axis=axis)


def along(x: Value, axis: int, part: slice) -> Value:
    return x[(*[slice(None)] * axis, part)]


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, value: Scalar) -> Value:
    return pad(x, pads=[(before, after) if i == axis else (0, 0) for i in range(x.rank)], value=value)


def pad_or_crop(x: Value, pads: Pads, value: Scalar) -> Value:
    """Pads, or crops where a pad is negative."""
    x = pad(x, pads=[(guard_max(before, 0), guard_max(after, 0)) for before, after in pads], value=value)
    kept = zip(x.shape, pads, strict=True)
    return x[
        tuple(slice(guard_max(-before, 0), guard_max(size + guard_min(after, 0), 0)) for size, (before, after) in kept)
    ]


def spread(x: Value, steps: Ints, value: Scalar) -> Value:
    """Dilates: moves neighbours `steps` apart, and fills the gaps with `value`."""
    for axis, (length, step) in enumerate(zip(x.shape, steps, strict=True)):
        if step > 1 and x.size != 0:
            rows = x.reshape((product_of(x.shape[: axis + 1]), 1, -1))
            wide = pad_axis(rows, 1, 0, step - 1, value).reshape(replaced(x.shape, axis, length * step))
            x = along(wide, axis, slice((length - 1) * step + 1))
    return x


def tiled(x: Value, repeats: Dims) -> Value:
    for axis, (length, times) in enumerate(zip(x.shape, repeats, strict=True)):
        rows = reshape(x, shape=(product_of(x.shape[:axis]), 1, product_of(x.shape[axis:])))
        x = reshape(
            broadcast(rows, shape=replaced(rows.shape, 1, times)), shape=replaced(x.shape, axis, length * times)
        )
    return x


def move_axis(x: Value, source: int, destination: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return transpose(x, perm=perm)


def around_axis(x: Value, axis: int) -> Value:
    """Views `x` as [everything before, the axis, everything after]."""
    return x.reshape((product_of(x.shape[:axis]), x.shape[axis], product_of(x.shape[axis + 1 :])))
