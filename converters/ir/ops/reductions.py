"""Reductions. The reduced axes stay, with length 1."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from converters.ir.builder import constant, primitive, uniform_value
from converters.ir.graph import Value
from converters.ir.ops.elementwise import (
    Elementwise,
    add,
    and_,
    equal,
    is_nan,
    maximum,
    minimum,
    multiply,
    or_,
    select,
)
from converters.ir.ops.movement import Ints, along, broadcast, concat, full, iota, move_axis, pad_axis, replaced
from converters.ir.symbols import guard_greater, is_symbolic, product_of, static
from converters.ir.types import (
    BOOL,
    F16,
    F32,
    F64,
    I32,
    Array,
    DType,
    Scalar,
    TensorType,
    ceil_log2,
    highest,
    is_float,
    lowest,
    require,
)

ReduceKind = Literal["sum", "product", "max", "min"]
UFUNCS: dict[ReduceKind, np.ufunc] = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


def identity_of(kind: ReduceKind, dtype: DType) -> Scalar:
    return {"sum": 0, "product": 1, "max": lowest(dtype), "min": highest(dtype)}[kind]


@primitive()
def late_identity(is_result: Value, *, kind: ReduceKind, dtype: DType) -> TensorType:
    """Stands for `identity_of(kind, dtype)` until legalization, so that it follows when int64 is narrowed to int32.

    Padding is filled with it. `is_result` is true in a run where an axis is empty, so that the number itself shows.
    """
    return TensorType(dtype, ())


late_identity.worth_folding = lambda *_, **__: False
late_identity.decomposition(lambda _, kind, dtype: constant(identity_of(kind, dtype), dtype))


def combiner_of(kind: ReduceKind, dtype: DType) -> Elementwise:
    if dtype == BOOL:
        return or_ if kind == "max" else and_
    return {"sum": add, "product": multiply, "max": maximum, "min": minimum}[kind]


def _reduce(x: Array, kind: ReduceKind, axes: Ints) -> ArrayLike:
    dtype = F64 if is_float(x.dtype) else x.dtype
    result: Array = UFUNCS[kind].reduce(x, tuple(axes), dtype, keepdims=True, initial=identity_of(kind, x.dtype))
    return result


def _reduced_type(x: Value, axes: Ints) -> TensorType:
    require(all(0 <= axis < x.rank for axis in axes), f"axes {list(axes)} are out of range for rank {x.rank}")
    require(len(set(axes)) == len(axes), f"axes {list(axes)} repeat")
    return TensorType(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


@primitive(_reduce)
def reduce(x: Value, *, kind: ReduceKind, axes: Ints) -> TensorType:
    require(x.dtype != BOOL or kind in ("max", "min"), f"can't take the {kind} of bool")
    return _reduced_type(x, axes)


@reduce.simplifier
def _count_of_repeats(x: Value, *, kind: ReduceKind, axes: Ints) -> Value | None:
    """Folds the sum of a mask of ones into a size."""
    if kind != "sum" or x.prim is not broadcast or x.dtype.kind != "i" or uniform_value(x.operands[0]) != 1:
        return None
    return full(_reduced_type(x, axes).shape, product_of(x.shape[axis] for axis in axes), x.dtype)


@reduce.simplifier
def _simpler_reduction(x: Value, *, kind: ReduceKind, axes: Ints) -> Value | None:
    if x.dtype == F16 and kind in ("sum", "product"):  # Runtimes accumulate halves in float32.
        return reduce(x.astype(F32), kind=kind, axes=axes).astype(F16)
    long_axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if not long_axes:
        return x
    return None if long_axes == axes else reduce(x, kind=kind, axes=long_axes)


@reduce.decomposition
def _reduce_by_halving(x: Value, *, kind: ReduceKind, axes: Ints) -> Value:
    combine = combiner_of(kind, x.dtype)
    for axis in axes:
        while (half := static(x.shape[axis]) // 2) > 0:
            pairs = combine(along(x, axis, slice(half)), along(x, axis, slice(half, 2 * half)))
            x = concat(pairs, along(x, axis, slice(2 * half, None)), axis=axis)
    return x


def sum_(x: Value, axes: Ints) -> Value:
    return reduce(x, kind="sum", axes=axes)


def max_(x: Value, axes: Ints) -> Value:
    return reduce(x, kind="max", axes=axes)


@primitive()
def mean(x: Value, *, axes: Ints) -> TensorType:
    return _reduced_type(x, axes)


@mean.decomposition
def _mean_by_sum(x: Value, *, axes: Ints) -> Value:
    wide = x.astype(F32) if x.dtype == F16 else x
    return (sum_(wide, axes) / product_of(x.shape[axis] for axis in axes)).astype(x.dtype)


@primitive(lambda x, axis: np.argmax(x, axis, keepdims=True))
def argmax(x: Value, *, axis: int) -> TensorType:
    """Returns the index of the first largest element. NaN counts as the largest."""
    _reduced_type(x, [axis])
    require(guard_greater(x.shape[axis], 0), "an empty axis has no largest element")
    return TensorType(I32, replaced(x.shape, axis, 1))


@argmax.decomposition
def _argmax_by_reductions(x: Value, *, axis: int) -> Value:
    is_largest = equal(x, max_(x, [axis]))
    if is_float(x.dtype):
        is_largest |= is_nan(x)
    return reduce(select(is_largest, iota(x.shape, axis), x.shape[axis] - 1), kind="min", axes=[axis])


@primitive()
def cumulative(x: Value, *, kind: ReduceKind, axis: int) -> TensorType:
    """Computes the inclusive running sum or product."""
    _reduced_type(x, [axis])
    return x.type


@cumulative.decomposition
def _cumulative_by_doubling(x: Value, *, kind: ReduceKind, axis: int) -> Value:
    """Runs a Hillis-Steele scan: after the round at distance d, each element totals the 2d that end at it."""
    total = x.astype(F32) if x.dtype == F16 else x
    if is_symbolic([x.shape[axis]]):  # The number of rounds would be symbolic, so use a masked reduction.
        rows = move_axis(total, axis, -1)
        square = (rows.shape[-1],) * 2
        terms = select(
            iota(square, 1) <= iota(square, 0),
            rows.reshape((*rows.shape[:-1], 1, square[0])),
            identity_of(kind, x.dtype),
        )
        return move_axis(reduce(terms, kind=kind, axes=[x.rank]).reshape(rows.shape), -1, axis).astype(x.dtype)
    for round_ in range(ceil_log2(static(x.shape[axis]))):
        distance = 1 << round_
        earlier = pad_axis(along(total, axis, slice(-distance)), axis, distance, 0, identity_of(kind, x.dtype))
        total = combiner_of(kind, x.dtype)(total, earlier)
    return total.astype(x.dtype)
