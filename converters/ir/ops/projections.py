"""Dense layers and embeddings whose weights stay in their stored, possibly block-quantized, form.

A *matrix* is [outputs, depth]. It is one operand of floats, or three if it is quantized in blocks along its depth:

    packed  u8[outputs, blocks, bytes]    fields of `bits` bits, the low bits of a byte first
    scales  float[outputs, blocks]        weight = (field − zero) × scale
    zeros   u8[outputs, blocks]

The matrices of a mixture's experts are one matrix, with the outputs of one expert after those of another.
"""

from collections.abc import Sequence

import numpy as np

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.composites import layer_norm, rms_norm
from converters.ir.ops.elementwise import clip
from converters.ir.ops.linear import batched_matmul
from converters.ir.ops.movement import full, gather, iota, pad_axis
from converters.ir.symbols import LARGEST, guard_equal, is_symbolic, static
from converters.ir.types import F32, I32, U8, Array, DType, TensorType, is_float, is_integer, require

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


def real_matrix(matrix: Sequence[Array], bits: int | None) -> Array:
    """Dequantizes a matrix in NumPy."""
    if bits is None:
        return matrix[0].astype(F32)
    packed, scales, zeros = matrix
    fields = packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape, -1)
    return np.asarray((fields.astype(F32) - zeros[..., None]) * scales[..., None]).reshape(len(packed), -1)


def in_whole_blocks(x: Value, block: int) -> Value:
    """Pads the rows of `x` with zeros, to the depth of a matrix in such blocks."""
    return pad_axis(x, x.rank - 1, 0, -static(x.shape[-1]) % block, 0)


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
def project(
    x: Value, used: Value, gain: Value, *matrix: Value, bits: int | None, epsilon: float | None, centered: bool = False
) -> TensorType:
    """Multiplies the rows of `x` by the transposed matrix. Result rows from index `used` on are unspecified.

    With an `epsilon` the rows are rms_norm(x) × gain, or layer_norm(x) × gain if they are `centered`. Without one,
    the gain is not read.
    """
    outputs, depth = matrix_shape(matrix, bits)
    fits = is_float(x.dtype) and x.rank and guard_equal(x.shape[-1], depth)
    require(fits, f"can't multiply {x.type} by a matrix of depth {depth}")
    return TensorType(x.dtype, (*x.shape[:-1], outputs))


@project.decomposition
def _project_by_matmul(
    x: Value, used: Value, gain: Value, *matrix: Value, bits: int | None, epsilon: float | None, centered: bool
) -> Value:
    norm = layer_norm if centered else rms_norm
    rows = x if epsilon is None else norm(x, axes=[x.rank - 1], epsilon=epsilon) * gain
    return batched_matmul(rows, _real_weights(matrix, bits, x.dtype).transpose((1, 0)))


def projection(x: Value, matrix: Sequence[Value], bits: int | None, used: Value | None = None) -> Value:
    """Builds a `project` with no fused normalization, by default of all rows."""
    used = constant(LARGEST, I32) if used is None else used
    return project(x, used, full(x.shape[-1:], 1, x.dtype), *matrix, bits=bits, epsilon=None)


@primitive()
def project_by_expert(
    x: Value, used: Value, chosen: Value, *matrix: Value, bits: int | None, experts: int
) -> TensorType:
    """Multiplies each row by the transposed matrix of the expert that is chosen for it.

    `chosen` is [tokens, choices], and is clamped as a gather's indices are. `x` is [tokens, choices, depth], or
    [tokens, 1, depth] if a token's choices share their row. The results of tokens from `used` on are unspecified.
    """
    rows, depth = matrix_shape(matrix, bits)
    require(chosen.dtype == I32 and chosen.rank == 2 and rows % experts == 0, f"{chosen.type} chooses no experts")
    fits = is_float(x.dtype) and x.rank == 3 and x.shape[1] in (1, chosen.shape[1]) and x.shape[2] == depth
    require(fits and guard_equal(x.shape[0], chosen.shape[0]), f"{x.type} does not fit experts of depth {depth}")
    return TensorType(x.dtype, (*chosen.shape, rows // experts))


@project_by_expert.decomposition
def _experts_by_gathers(x: Value, used: Value, chosen: Value, *matrix: Value, bits: int | None, experts: int) -> Value:
    """Gathers the chosen matrices if they are fewer than all. Otherwise it computes all, and gathers the results."""
    if not is_symbolic(chosen.shape) and chosen.static_size <= experts:
        parts = [gather(part.reshape((experts, -1, *part.shape[1:])), chosen, axis=0) for part in matrix]
        products = batched_matmul(_real_weights(parts, bits, x.dtype), x.reshape((*x.shape, 1)))
        return products.reshape(products.shape[:-1])
    return chosen_results(batched_matmul(x, _real_weights(matrix, bits, x.dtype).transpose((1, 0))), chosen, experts)


def chosen_results(products: Value, chosen: Value, experts: int) -> Value:
    """Picks the results of a `project_by_expert` from the products of its rows with all experts."""
    tokens, rows, width = products.shape
    own = iota((tokens, rows), 0) * rows + iota((tokens, rows), 1)
    by_expert = products.reshape((tokens * rows * experts, width // experts))
    return gather(by_expert, own * experts + clip(chosen, 0, experts - 1), axis=0)


def expert_projection(x: Value, chosen: Value, matrix: Sequence[Value], bits: int | None, experts: int) -> Value:
    """Builds a `project_by_expert` of all tokens."""
    return project_by_expert(x, constant(LARGEST, I32), chosen.astype(I32), *matrix, bits=bits, experts=experts)


@primitive()
def block_rows(indices: Value, *matrix: Value, bits: int, dtype: DType) -> TensorType:
    """Gathers and dequantizes rows of a block-quantized matrix."""
    require(is_integer(indices.dtype), f"indices are {indices.dtype}, not integers")
    return TensorType(dtype, (*indices.shape, matrix_shape(matrix, bits)[1]))


@block_rows.decomposition
def _rows_by_gathers(indices: Value, *matrix: Value, bits: int, dtype: DType) -> Value:
    return _real_weights([gather(part, indices, axis=0) for part in matrix], bits, dtype)


MATRIX_READERS = (project, project_by_expert, block_rows)


def is_packed_product(op: Value) -> bool:
    return op.prim in (project, project_by_expert) and op.attrs["bits"] is not None


def matrix_of(op: Value) -> Sequence[Value]:
    """Returns the matrix operands of one of the `MATRIX_READERS`."""
    return op.operands[1 if op.prim is block_rows else 3 :]
