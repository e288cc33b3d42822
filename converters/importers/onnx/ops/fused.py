"""Imports the operators that ONNX Runtime's optimizers and quantizers fuse, apart from attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from converters.diagnostics import NodeError
from converters.formats.onnx.tensors import PACKED, dtype_of
from converters.importers.onnx.ops import activations, linear, normalization, quantization
from converters.importers.onnx.ops.indexing import gather, wrapped
from converters.importers.onnx.ops.recurrent import activation
from converters.importers.onnx.registry import MICROSOFT, NodeInfo, onnx_op
from converters.importers.operands import axis_in, one_of
from converters.ir import Value, ops
from converters.ir.symbols import guard_equal
from converters.ir.types import F32, I32, U8, ceil_divide, compact, is_float, require

_EPSILON = 1e-12


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@onnx_op("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), approximate=False)


@onnx_op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), approximate=True)


@onnx_op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(alpha * x)


@onnx_op("SimplifiedLayerNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Value]:
    wide = x.astype(np.promote_types(x.dtype, dtype_of(stash_type)))
    inverse = ops.rsqrt(ops.mean(wide * wide, axes=range(axis_in(axis, x.rank), x.rank)) + epsilon)
    return [(wide * inverse).astype(scale.dtype) * scale, inverse.astype(dtype_of(stash_type))]


@onnx_op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Value]:
    total = plus(x + skip, bias)
    return [*normalization.layer_normalization(total, gamma, beta, epsilon=epsilon), total]


@onnx_op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = _EPSILON
) -> list[Value]:
    y, inverse = rms_norm(total := plus(x + skip, bias), gamma, epsilon=epsilon)
    return [y, ops.full(inverse.shape, 0, inverse.dtype), inverse, total]


@onnx_op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    placed = positions[: ids.shape[1]] if position_ids is None else gather(positions, position_ids)
    total = gather(words, ids) + placed
    if segment_ids is not None and segments is not None:
        total += gather(segments, segment_ids)
    lengths = ops.full(ids.shape[:1], 0, I32) if mask is None else ops.sum_(ops.equal(mask, 1).astype(I32), [1])
    y = normalization.layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return [y, lengths.reshape(ids.shape[:1]), total]


@onnx_op("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, rows_come_first: int) -> Value:
        x = ops.move_axis(x, 0, -2) if rows_come_first else x
        return ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    return ops.batched_matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


def _activated(x: Value, name: str, numbers: Sequence[float]) -> Value:
    if name == "Clip":
        return ops.clip(x, *numbers)
    if name == "HardSwish":
        return activations.hard_swish(x)
    return activation(name, iter(numbers[:1]), iter(numbers[1:]))(x) if name else x


@onnx_op("FusedConv", domain=MICROSOFT, like=linear.conv_attributes)
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    shortcut: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    return _activated(plus(linear.conv(x, weight, bias, **attributes), shortcut), activation, activation_params)


@onnx_op("FusedGemm", domain=MICROSOFT, like=linear.gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Value:
    numbers = [number for number in (activation_alpha, activation_beta) if number is not None]
    return _activated(linear.gemm(a, b, c, **attributes), activation, numbers)


@onnx_op("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    scaled = quantization.matmul_integer(a, b, a_zero, b_zero).astype(F32) * (a_scale.astype(F32) * b_scale.astype(F32))
    return plus(scaled.astype(a_scale.dtype), bias)


@onnx_op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, scale, zero = quantization.dynamic_quantize_linear(a)
    return matmul_integer_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(packed: Value, bits: int, rows: int) -> Value:
    return ops.unpack_fields(packed.reshape((rows, -1)), bits)


def _zeros_by_block(zeros: Value | None, scales: Value, bits: int) -> Value:
    """Returns each block's zero point. The given ones are floats, or packed as the weights are."""
    if zeros is None:
        return ops.full(scales.shape, 2 ** (bits - 1), U8)
    outputs, blocks = scales.static_shape
    return zeros.reshape(scales.shape) if is_float(zeros.dtype) else _unpacked(zeros, bits, outputs)[:, :blocks]


def _stays_packed(matrix: Sequence[Value], bits: int, block_size: int) -> bool:
    is_usual = bits in ops.BLOCK_BITS and block_size % ops.BLOCK_MULTIPLE == 0 and matrix[2].dtype == U8
    return is_usual and all(x.is_constant for x in matrix) and compact(matrix[0].array).size == matrix[0].size


@onnx_op("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """Ignores `accuracy_level`, which only permits less precision."""
    one_of("bits", bits, 2, 4, 8)
    if g_idx is not None:
        raise NodeError("g_idx is not supported", "Quantize the model without reordering (desc_act=False).")
    require(a.rank and guard_equal(a.shape[-1], K) and block_size > 0, f"{a.type} does not fit K={K}")
    blocks = ceil_divide(K, block_size)
    packed, scales = packed.reshape((N, blocks, block_size * bits // 8)), scales.reshape((N, blocks))
    zeros, rows = _zeros_by_block(zeros, scales, bits), ops.pad_axis(a, a.rank - 1, 0, blocks * block_size - K, 0)
    if _stays_packed([packed, scales, zeros], bits, block_size):
        return plus(ops.projection(rows, [packed, scales, zeros], bits), bias)
    steps = ops.unpack_fields(packed, bits).astype(scales.dtype)
    weights = (steps - zeros.reshape((N, blocks, 1)).astype(scales.dtype)) * scales.reshape((N, blocks, 1))
    return plus(ops.batched_matmul(rows, weights.reshape((N, -1)).transpose((1, 0))), bias)


@onnx_op("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    node: NodeInfo,
) -> Value:
    """Looks up rows of a block-quantized embedding."""
    one_of("bits", bits, 2, 4, 8)
    if (table.rank, scales.rank) != (2, 2) or axis_in(gather_axis, 2) != 0 or axis_in(quantize_axis, 2) != 1:
        raise NodeError("it must gather on axis 0 of a matrix with blocks on axis 1", "Quantize it along axis 1.")
    require(block_size > 0, "its block size is not positive")
    is_packed = table.dtype == U8 and node.stored_types[0] not in PACKED  # uint4 is read as a byte each.
    (rows, stored), blocks = table.static_shape, scales.static_shape[1]
    width = stored * 8 // bits if is_packed else stored
    require(ceil_divide(width, block_size) == blocks, f"{blocks} scales do not fit rows of {width} in blocks")
    if is_packed and width == blocks * block_size:
        matrix = [table.reshape((rows, blocks, -1)), scales, _zeros_by_block(zeros, scales, bits)]
        if _stays_packed(matrix, bits, block_size):
            return ops.block_rows(wrapped(indices, rows), *matrix, bits=bits, dtype=scales.dtype)
    if is_packed:
        table, zeros = _unpacked(table, bits, rows), _zeros_by_block(zeros, scales, bits)
    return gather(quantization.dequantized(table, scales, zeros, 1, block_size), indices)
