"""Dense layers and embeddings whose weights stay in their stored, possibly block-quantized, form.

A *matrix* is [outputs, depth]. It is one operand of floats, or three if it is quantized in blocks along its depth:

    packed  u8[outputs, blocks, bytes]    fields of `bits` bits, the low bits of a byte first
    scales  float[outputs, blocks]        weight = (field − zero) × scale
    zeros   u8[outputs, blocks]
"""

from collections.abc import Sequence

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.composites import rms_norm
from converters.ir.ops.linear import batched_matmul
from converters.ir.ops.movement import full, gather
from converters.ir.symbols import LARGEST, guard_equal
from converters.ir.types import I32, U8, Array, DType, TensorType, is_float, is_integer, require

BLOCK_BITS = (4, 8)
BLOCK_MULTIPLE = 16  # A block's size is a multiple of this, as in MatMulNBits.


def unpack_fields(packed: Value, bits: int) -> Value:
    """Unpacks the last axis into one byte per field."""
    require(packed.dtype == U8 and packed.rank, f"{packed.type} is no tensor of packed bytes")
    if bits == 8:
        return packed
    fields = (packed.reshape((*packed.shape, 1)) >> constant(range(0, 8, bits), U8)) & ((1 << bits) - 1)
    return fields.reshape((*packed.shape[:-1], packed.shape[-1] * (8 // bits)))


def pack_fields(fields: Array, bits: int) -> Array:
    """Undoes `unpack_fields`."""
    return fields if bits == 8 else fields[..., 0::2] | fields[..., 1::2] << 4


def _real_weights(matrix: Sequence[Value], bits: int | None, dtype: DType) -> Value:
    """Dequantizes a whole matrix, or some of its rows."""
    if bits is None:
        return matrix[0].astype(dtype)
    packed, scales, zeros = matrix
    fields, by_block = unpack_fields(packed, bits), (*scales.shape, 1)
    weights = (fields.astype(dtype) - zeros.reshape(by_block).astype(dtype)) * scales.reshape(by_block).astype(dtype)
    return weights.reshape((*scales.shape[:-1], scales.shape[-1] * fields.shape[-1]))


def matrix_shape(matrix: Sequence[Value], bits: int | None) -> tuple[int, int]:
    if bits is None:
        (weights,) = matrix
        require(is_float(weights.dtype) and weights.rank == 2, f"{weights.type} is no matrix of floats")
        return weights.static_shape[0], weights.static_shape[1]
    packed, scales, zeros = matrix
    require(bits in BLOCK_BITS and packed.rank == 3 and packed.dtype == zeros.dtype == U8, "the blocks are no bytes")
    outputs, blocks, size = packed.static_shape
    require(is_float(scales.dtype) and scales.shape == zeros.shape == (outputs, blocks), "the scales fit no blocks")
    return outputs, blocks * size * 8 // bits


@primitive()
def project(x: Value, used: Value, gain: Value, *matrix: Value, bits: int | None, epsilon: float | None) -> TensorType:
    """Multiplies the rows of `x` by the transposed matrix. Result rows from index `used` on are unspecified.

    With an `epsilon` the rows are rms_norm(x) × gain. Without one, the gain is not read.
    """
    outputs, depth = matrix_shape(matrix, bits)
    fits = is_float(x.dtype) and x.rank and guard_equal(x.shape[-1], depth)
    require(fits, f"can't multiply {x.type} by a matrix of depth {depth}")
    return TensorType(x.dtype, (*x.shape[:-1], outputs))


@project.decomposition
def _project_by_matmul(
    x: Value, used: Value, gain: Value, *matrix: Value, bits: int | None, epsilon: float | None
) -> Value:
    rows = x if epsilon is None else rms_norm(x, axes=[x.rank - 1], epsilon=epsilon) * gain
    return batched_matmul(rows, _real_weights(matrix, bits, x.dtype).transpose((1, 0)))


def projection(x: Value, matrix: Sequence[Value], bits: int | None) -> Value:
    """Builds a `project` of all rows, with no fused normalization."""
    return project(x, constant(LARGEST, I32), full(x.shape[-1:], 1, x.dtype), *matrix, bits=bits, epsilon=None)


@primitive()
def block_rows(indices: Value, *matrix: Value, bits: int, dtype: DType) -> TensorType:
    """Gathers and dequantizes rows of a block-quantized matrix."""
    require(is_integer(indices.dtype), f"indices are {indices.dtype}, not integers")
    return TensorType(dtype, (*indices.shape, matrix_shape(matrix, bits)[1]))


@block_rows.decomposition
def _rows_by_gathers(indices: Value, *matrix: Value, bits: int, dtype: DType) -> Value:
    return _real_weights([gather(part, indices, axis=0) for part in matrix], bits, dtype)


def matrix_of(op: Value) -> Sequence[Value]:
    """Returns the matrix operands of a `project` or a `block_rows`."""
    return op.operands[3 if op.prim is project else 1 :]
