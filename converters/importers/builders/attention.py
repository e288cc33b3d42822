"""Builds attention and rotary embeddings. Heads are [batch, heads, tokens, width]."""

import math

from converters.ir import Value, ops
from converters.ir.symbols import (
    Dim,
)
from converters.ir.types import F16, F32

_FORBIDDEN = -3e38  # A masked score. Unlike −∞, it gives no NaN in a fully masked row.


def split_heads(x: Value, count: Dim) -> Value:
    """Splits [batch, tokens, heads × width] into heads. A tensor of rank 4 is in heads already."""
    return x if x.rank == 4 else x.reshape((*x.shape[:2], count, x.shape[2] // count)).transpose((0, 2, 1, 3))


def merge_heads(heads: Value) -> Value:
    batch, count, tokens, width = heads.shape
    return heads.transpose((0, 2, 1, 3)).reshape((batch, tokens, count * width))


def _per_group(x: Value, shared: Value) -> Value:
    """Multiplies query heads by fewer KV heads. The query heads of one KV head become more rows of one product."""
    batch, heads, tokens, width = x.shape
    groups = shared.shape[1]
    rows = x.reshape((batch, groups, heads // groups * tokens, width))
    return ops.batched_matmul(rows, shared).reshape((batch, heads, tokens, shared.shape[-1]))


def attention_scores(query: Value, key: Value, scale: float | None = None, softcap: float = 0.0) -> Value:
    """Returns the scores as [batch, heads, queries, keys], in float32 at least. The default scale is 1 / √width."""
    working = F32 if query.dtype == F16 else query.dtype
    product = _per_group(query.astype(working), key.astype(working).transpose((0, 1, 3, 2)))
    scores = product * (scale or 1 / math.sqrt(query.shape[-1]))
    return softcap * ops.tanh(scores / softcap) if softcap else scores


def mix_values(weights: Value, values: Value) -> Value:
    return _per_group(weights.astype(values.dtype), values)


def attend(scores: Value, values: Value, allowed: Value | None = None, sinks: Value | None = None) -> Value:
    """Applies softmax to the scores, masked by `allowed`, and takes the weighted sum of the values.

    `sinks` has one more score for each head, which takes a share of the weights and has no value.
    """
    scores = scores if allowed is None else ops.select(allowed, scores, _FORBIDDEN)
    if sinks is None:
        return mix_values(ops.softmax(scores, axes=[3]), values)
    column = ops.broadcast_to(sinks.astype(scores.dtype).reshape((1, -1, 1, 1)), (*scores.shape[:3], 1))
    weights = ops.softmax(ops.concat(scores, column, axis=3), axes=[3])
    return mix_values(ops.slice_(weights, starts=[0] * 4, sizes=scores.shape, strides=[1] * 4), values)


def causal_mask(scores: Value, earlier_tokens: Dim) -> Value:
    return ops.iota(scores.shape, 3) <= ops.iota(scores.shape, 2) + earlier_tokens


def rotate(heads: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Applies a rotary embedding to the first pairs of each head. `cos` and `sin` are [batch, tokens, pairs]."""
    batch, tokens, half = cos.shape
    cos, sin = (x.reshape((batch, 1, tokens, half)) for x in (cos, sin))
    if interleaved:
        a, b = heads[..., 0 : 2 * half : 2], heads[..., 1 : 2 * half : 2]
    else:
        a, b = heads[..., :half], heads[..., half : 2 * half]
    turned = ops.stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3)
    return ops.concat(turned.reshape((*heads.shape[:3], 2 * half)), heads[..., 2 * half :], axis=3)


def append_to_cache(cache: Value | None, fresh: Value, starts: Value, room: Dim) -> Value:
    """Writes each sequence's `fresh` tokens at its start in a KV cache of `room` tokens, and zeroes what follows."""
    batch, heads, tokens, width = fresh.shape
    shape = (batch, heads, room, width)
    source = ops.iota(shape, 2) - starts.reshape((batch, 1, 1, 1))
    inside = ops.broadcast(ops.minimum(ops.maximum(source, 0), tokens - 1), shape=shape)
    kept = ops.full(shape, 0, fresh.dtype) if cache is None else ops.pad_axis(cache, 2, 0, room - cache.shape[2], 0)
    return ops.select(source < 0, kept, ops.select(source < tokens, ops.take_along(fresh, inside, 2), 0))
