"""Imports the standard's Attention with its errata. The function body in onnx 1.21 predates them."""

import math

from converters.importers.builders.attention import attention_scores, merge_heads, mix_values, split_heads
from converters.importers.onnx.registry import onnx_op
from converters.importers.operands import one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import Dim
from converters.ir.types import BOOL, I32, require


def _mask_as_bias(mask: Value, scores: Value) -> Value:
    """Turns a mask into an additive bias. The keys beyond a mask that is too short are masked."""
    require(0 < mask.rank <= 4, f"a mask of rank {mask.rank} does not fit the scores")
    bias = (
        ops.select(mask, ops.full((), 0, scores.dtype), -math.inf) if mask.dtype == BOOL else mask.astype(scores.dtype)
    )
    return ops.pad_axis(bias, mask.rank - 1, 0, scores.shape[3] - mask.shape[-1], -math.inf)


def _in_reach(scores: Value, past: Dim, lengths: Value | None, before: int, after: int) -> Value:
    """Returns the mask of the keys that are in use and within each query's window.

    The window reaches from `before` positions before the query to `after` positions after it.
    """
    key, query = ops.iota(scores.shape, 3), ops.iota(scores.shape, 2)
    if lengths is None:
        allowed, own = constant(True), query + past
    else:  # The queries are the last of the tokens in use.
        used = lengths.astype(I32).reshape((-1, 1, 1, 1))
        allowed, own = key < used, query + used - scores.shape[2]
    if before >= 0:
        allowed &= key >= own - before
    if after >= 0:
        allowed &= key <= own + after
    return allowed


@onnx_op("Attention", since=23)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Value]:
    """Computes the softmax in float32 at least, whatever `softmax_precision` says."""
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    require(query.rank == key.rank == value.rank in (3, 4), "queries, keys and values must all have rank 3, or 4")
    require(query.rank == 4 or min(q_num_heads, kv_num_heads) > 0, "inputs of rank 3 need both numbers of heads")
    require((past_key is None) == (past_value is None), "past_key and past_value come together")
    require(past_key is None or lengths is None, "nonpad_kv_seqlen can't be combined with past_key")
    keys, values = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    past: Dim = 0
    if past_key is not None and past_value is not None:
        keys, values = ops.concat(past_key, keys, axis=2), ops.concat(past_value, values, axis=2)
        past = past_key.shape[2]

    products = attention_scores(split_heads(query, q_num_heads), keys, scale)
    capped = softcap * ops.tanh(products / softcap) if softcap > 0 else products
    bias = ops.full((1, 1, 1, 1), 0, capped.dtype) if mask is None else _mask_as_bias(mask, capped)
    in_reach = _in_reach(capped, past, lengths, left_window_size, 0 if is_causal else right_window_size)
    bias = ops.select(in_reach, bias, -math.inf)
    biased = capped + bias
    # A fully masked query gives zeros, where softmax would give NaN.
    weights = ops.select(ops.max_(bias, [bias.rank - 1]) > -math.inf, ops.softmax(biased, axes=[3]), 0)
    y = mix_values(weights, values)
    shown = (products, capped, biased, weights)[qk_matmul_output_mode]
    return [merge_heads(y) if query.rank == 3 else y, keys, values, shown.astype(query.dtype)]
