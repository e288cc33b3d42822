"""TOSA operators that differ from the core primitive of the same purpose."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from converters.ir import Array, TensorType, Value, constant, ops
from converters.ir.builder import building, primitive
from converters.ir.types import I8, I16, I32, I64, is_float

# Defined only for finite operands, a base that isn't negative, and not for 0 to the power of 0 or less.
tosa_pow = ops.elementwise_op("tosa_pow", np.power, ops.FLOATS, 2)


@primitive(lambda x, axis: np.argmax(x, axis))
def tosa_argmax(x: Value, *, axis: int) -> TensorType:
    """Computes an argmax, and drops the reduced axis."""
    return TensorType(I32, x.shape[:axis] + x.shape[axis + 1 :])


@primitive(lambda table, indices: table[:, indices[0]])
def tosa_gather(table: Value, indices: Value) -> TensorType:
    """Gathers rows of a [1, k, c] table by [1, w] indices, which must be in range."""
    return TensorType(table.dtype, (1, indices.shape[1], table.shape[2]))


def _depthwise(x: Array, weight: Array, bias: Array, window: ops.Window, zeros: ops.Ints) -> ArrayLike:
    filters = np.moveaxis(weight.reshape(*window.sizes, -1, 1), 2, 0)
    with building():
        return ops.conv(*map(constant, (x, filters, bias)), window=window, groups=x.shape[-1], zeros=zeros).array


@primitive(_depthwise)
def tosa_depthwise(x: Value, weight: Value, bias: Value, *, window: ops.Window, zeros: ops.Ints) -> TensorType:
    """Computes a depthwise convolution, with weights of shape [height, width, channels, multiplier]."""
    return TensorType(bias.dtype, (x.shape[0], *window.output_space(x.shape[1:-1]), bias.size))


@primitive(lambda a, b: a.astype(I64) @ b.astype(I64))
def tosa_wide_matmul(a: Value, b: Value) -> TensorType:
    """Multiplies int16 matrices [batch, m, k] and [batch, k, n] into an int48 accumulator."""
    return TensorType(I64, (*a.shape[:2], b.shape[2]))


def _resize(x: Array, samplings: Sequence[ops.Sampling], sizes: ops.Ints, is_linear: bool) -> ArrayLike:
    for axis, sampling, size in zip((1, 2), samplings, sizes, strict=True):
        taps, shape = ops.Taps.linear(sampling, size, x.shape[axis]), ops.replaced([1] * 4, axis, -1)
        if is_linear:
            weights = taps.weights / sampling.unit if is_float(x.dtype) else taps.weights
            below, above = (x.take(indices, axis) for indices in taps.indices)
            x = below * weights[0].reshape(shape) + above * weights[1].reshape(shape)
        else:
            x = x.take(np.choose(2 * taps.weights[1] >= sampling.unit, taps.indices), axis)
    return x


@primitive(_resize)
def tosa_resize(x: Value, *, samplings: Sequence[ops.Sampling], sizes: ops.Ints, is_linear: bool) -> TensorType:
    """Resizes an image's height and width. Interpolated integers come out times both samplings' units."""
    dtype = {I8: I32, I16: I64}.get(x.dtype, x.dtype) if is_linear else x.dtype
    return TensorType(dtype, (x.shape[0], *sizes, x.shape[3]))


def widens(op: Value) -> bool:
    """True for a cast or a rescale from int8 or int16 to int32."""
    return op.prim in (ops.convert, ops.rescale) and op.operands[0].dtype in (I8, I16) and op.dtype == I32


def has_wide_sums(op: Value) -> bool:
    """True if the op's result is an int48 accumulator, which the graph holds as int64."""
    is_product = op.prim in (ops.conv, ops.conv_transpose, tosa_depthwise, tosa_resize, tosa_wide_matmul)
    return is_product and (op.operands[0].dtype, op.dtype) == (I16, I64)
