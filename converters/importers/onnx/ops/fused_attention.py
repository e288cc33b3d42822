"""Imports ONNX Runtime's attention operators. Heads are [batch, heads, tokens, width]."""

from collections.abc import Sequence

from converters.diagnostics import NodeError
from converters.importers.builders.attention import (
    append_to_cache,
    attend,
    attention_scores,
    causal_mask,
    merge_heads,
    rotate,
    split_heads,
)
from converters.importers.onnx.ops.fused import plus
from converters.importers.onnx.ops.indexing import gather
from converters.importers.onnx.registry import MICROSOFT, NodeInfo, onnx_op
from converters.importers.operands import one_of
from converters.ir import Value, constant, ops
from converters.ir.symbols import (
    Dim,
    guard_max,
    sum_of,
)
from converters.ir.types import I32, require

_MASKED = -10000.0


def _refuse(**inputs: Value | None) -> None:
    if given := [name for name, x in inputs.items() if x is not None]:
        raise NodeError(f"the input {', '.join(given)} is not supported", "Export the model without fusing attention.")


def _split(x: Value, widths: Sequence[Dim]) -> list[Value]:
    return [x[..., sum_of(widths[:n]) : sum_of(widths[: n + 1])] for n in range(len(widths))]


def _kept_keys(mask: Value, shape: Sequence[Dim]) -> Value:
    """Returns the boolean mask of the keys.

    The given mask is ones and zeros, or each sequence's end, or all the ends and then all the starts.
    """
    batch, _, queries, keys = shape
    if mask.rank in (2, 3):
        return mask.reshape((mask.shape[0], 1, queries if mask.rank == 3 else 1, mask.shape[-1])) > 0
    require(mask.shape in ((batch,), (2 * batch,)), f"a mask of shape {list(mask.shape)} is not supported")
    bounds, key = mask.astype(I32).reshape((-1, batch, 1, 1)), ops.iota((1, 1, 1, keys), 3)
    ends, *starts = (bounds[n : n + 1].reshape((batch, 1, 1, 1)) for n in range(bounds.shape[0]))
    return (key < ends) & (key >= starts[0]) if starts else key < ends


def _attended(
    heads: Sequence[Value], mask: Value | None, bias: Value | None, scale: float, masked: float, past: Dim | None
) -> Value:
    """Computes attention. It is causal, after `past` earlier tokens, unless `past` is None."""
    query, key, value = heads
    scores = attention_scores(query, key, scale)
    scores = plus(scores, None if bias is None else bias.astype(scores.dtype))
    if mask is not None:
        scores += ops.select(_kept_keys(mask, scores.shape), 0, ops.full((), masked, scores.dtype))
    return merge_heads(attend(scores, value, None if past is None else causal_mask(scores, past)))


@onnx_op("Attention", domain=MICROSOFT)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    node: NodeInfo,
) -> list[Value]:
    _refuse(past_sequence_length=past_sequence_length)
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    projected = _split(plus(ops.matmul(x, weights), bias), qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    query, *memory = (split_heads(part, num_heads) for part in projected)
    if past is not None:
        memory = [ops.concat(past[n : n + 1].reshape(past.shape[1:]), new, axis=2) for n, new in enumerate(memory)]
    earlier = memory[0].shape[2] - x.shape[1] if unidirectional else None
    y = _attended([query, *memory], mask, attention_bias, scale, mask_filter_value, earlier)
    return [y, ops.stack(memory)] if node.wants(1) else [y]


@onnx_op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise NodeError("packed queries, keys and values are not supported", "Export the model for the CPU.")
    parts = [query, key, value]
    if bias is not None:  # Keys and values that are already in heads include their bias.
        widths = query.shape[2], query.shape[2], bias.size - 2 * query.shape[2]
        parts = [x + own if x.rank == 3 else x for x, own in zip(parts, _split(bias, widths), strict=True)]
    heads = [split_heads(x, num_heads) for x in parts]
    earlier: Dim = 0
    if past_key is not None and past_value is not None:
        heads[1:] = ops.concat(past_key, heads[1], axis=2), ops.concat(past_value, heads[2], axis=2)
        earlier = past_key.shape[2]
    is_causal = unidirectional and query.shape[1] != 1
    return [
        _attended(heads, mask, attention_bias, scale, mask_filter_value, earlier if is_causal else None),
        *heads[1:],
    ]


def _rotated(heads: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    return rotate(heads, gather(cos, positions), gather(sin, positions), bool(interleaved))


@onnx_op("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    one_of("is_packed_batching", is_packed_batching, 0)
    one_of("scale", scale, 1.0)
    half = rotary_embedding_dim // 2 or cos.shape[-1]
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * half))
    if positions.rank < 2:  # This is the first token's position.
        positions = positions.reshape(()) + ops.iota((1, heads.shape[2]), 1, positions.dtype)
    turned = _rotated(heads, positions, cos[:, :half], sin[:, :half], interleaved)
    return turned if x.rank == 4 else merge_heads(turned)


def _given_positions(ids: Value, total_length: Value, tokens: Dim) -> Value:
    """Returns the positions for the rotary embedding. Of a first prompt's, ONNX Runtime reads only the very first."""
    counted = ids[:1, :1] + ops.iota((1, tokens), 1, ids.dtype)
    is_first = ops.equal(total_length.reshape(()), constant(tokens, total_length.dtype))
    return ops.select(is_first, counted, ids)


@onnx_op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
) -> list[Value]:
    """Grows the KV cache by the new tokens, unless a constant total length says that it has room for them."""
    _refuse(**{f"number {n}": x for n, x in enumerate(others, 12)})
    sinks = ops.full((num_heads,), 0, query.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    counts = num_heads, kv_num_heads, kv_num_heads
    is_packed = key is None or value is None or not key.size
    parts = _split(query, [n * (query.shape[2] // sum(counts)) for n in counts]) if is_packed else (query, key, value)
    query, *new = (split_heads(x, count) for x, count in zip(parts, counts, strict=True) if x is not None)
    batch, _, tokens, _ = query.shape
    pasts = [None if x is None or x.size == 0 else x for x in (past_key, past_value)]
    stored, total = 0 if pasts[0] is None else pasts[0].shape[2], ops.known_sizes(total_length)
    room = stored + tokens if total is None else guard_max(stored, total.item())
    known_last = ops.known_sizes(last_positions)
    is_full = known_last is not None and room == stored + tokens and all(x + 1 == room for x in known_last.flat)

    ends = last_positions.astype(I32).reshape((batch, 1)) + 1
    starts = ends - tokens if is_full else ops.maximum(ends - tokens, 0)  # A first prompt may be padded at its end.
    positions = starts + ops.iota((1, tokens), 1)
    if do_rotary:
        require(cos is not None and sin is not None, "do_rotary needs cos_cache and sin_cache")
        assert cos is not None and sin is not None
        turns = positions if position_ids is None else _given_positions(position_ids, total_length, tokens)
        query, new[0] = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (query, new[0]))

    def appended(past: Value | None, fresh: Value) -> Value:
        if not is_full:
            return append_to_cache(past, fresh, starts, room)
        return fresh if past is None else ops.concat(past, fresh, axis=2)

    present = list(map(appended, pasts, new))
    scores = attention_scores(query, present[0], scale, softcap)
    scores = plus(scores, None if attention_bias is None else attention_bias.astype(scores.dtype))
    key_at, query_at = ops.iota(scores.shape, 3), positions.reshape((batch, 1, tokens, 1))
    allowed = (key_at <= query_at) & (key_at < ends.reshape((batch, 1, 1, 1)))
    if local_window_size > 0:
        allowed &= key_at > query_at - local_window_size
    return [merge_heads(attend(scores, present[1], allowed, sinks)), *present]
