"""What ONNX Runtime's optimizers and quantizers fuse, apart from attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from converters.diagnostics import NodeError
from converters.formats.onnx.tensors import dtype_of
from converters.importers.onnx.ops import activations, linear, normalization, quantization
from converters.importers.onnx.ops.indexing import gather
from converters.importers.onnx.ops.recurrent import activation
from converters.importers.onnx.registry import MICROSOFT, onnx_op
from converters.importers.operands import axis_in, one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import product_of
from converters.ir.types import F32, I32, U8, ceil_divide, is_float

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


def _fields(packed: Value, bits: int) -> Value:
    """A byte for each field, along a new last axis, the low bits first."""
    return (packed.reshape((*packed.shape, 1)) >> constant(range(0, 8, bits), U8)) & ((1 << bits) - 1)


def _unpacked(packed: Value, bits: int, rows: int) -> Value:
    return _fields(packed.reshape((-1,)), bits).reshape((rows, -1))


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
    """accuracy_level only permits less precision, so it changes nothing."""
    one_of("bits", bits, 2, 4, 8)
    if g_idx is not None:
        raise NodeError("g_idx is not supported", "Quantize the model without reordering (desc_act=False).")
    by_block = (N, ceil_divide(K, block_size), 1)
    steps, scales = _unpacked(packed, bits, N).reshape((*by_block[:2], block_size)), scales.reshape(by_block)
    if zeros is None:
        zeros = ops.full(by_block, 2 ** (bits - 1), U8)
    elif not is_float(zeros.dtype):
        zeros = _unpacked(zeros, bits, N)[:, : by_block[1]]
    weights = (steps.astype(scales.dtype) - zeros.reshape(by_block).astype(scales.dtype)) * scales
    matrix = weights.reshape((N, product_of(weights.shape[1:])))[:, :K].transpose((1, 0))
    return plus(ops.batched_matmul(a, matrix), bias)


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
) -> Value:
    """An embedding. Only the rows that are taken are unpacked."""
    one_of("bits", bits, 2, 4, 8)
    if (table.rank, scales.rank) != (2, 2) or axis_in(gather_axis, 2) != 0 or axis_in(quantize_axis, 2) != 1:
        raise NodeError("only the rows of a matrix with blocks along them can be taken", "Quantize it along axis 1.")
    stored, blocks, each = table.static_shape[1], scales.static_shape[1], 8 // bits
    is_packed = table.dtype == U8 and ceil_divide(stored * each, block_size) == blocks
    if is_packed and each > 1 and ceil_divide(stored, block_size) == blocks:  # uint4 is read as uint8 too.
        raise NodeError("rows of a single block are not supported", "Quantize it in smaller blocks.")
    width = stored * each if is_packed else stored

    def steps_of(matrix: Value) -> Value:
        rows = gather(matrix, indices)
        if is_packed:
            rows = _fields(rows, bits).reshape((*indices.shape, matrix.shape[1] * each))
        return rows.astype(scales.dtype)

    def spread(by_block: Value) -> Value:
        return ops.gather(by_block, constant(np.arange(width) // block_size, I32), axis=indices.rank)

    centered = steps_of(table) - (spread(steps_of(zeros)) if zeros is not None else 2 ** (bits - 1) * is_packed)
    return centered * spread(gather(scales, indices))
