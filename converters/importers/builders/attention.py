"""Attention and rotary embeddings. Heads are [batch, heads, tokens, width]."""

import math

from converters.ir import Value, ops
from converters.ir.symbols import (
    Dim,
)
from converters.ir.types import F16, F32

_FORBIDDEN = -3e38  # A score whose weight is zero. Unlike −∞ it gives no NaN in a row that has no other.


def split_heads(x: Value, count: Dim) -> Value:
    """From [batch, tokens, heads × width], unless it is in heads already."""
    return x if x.rank == 4 else x.reshape((*x.shape[:2], count, x.shape[2] // count)).transpose((0, 2, 1, 3))


def merge_heads(heads: Value) -> Value:
    batch, count, tokens, width = heads.shape
    return heads.transpose((0, 2, 1, 3)).reshape((batch, tokens, count * width))


def _per_group(x: Value, shared: Value) -> Value:
    """Multiplies heads by fewer, shared ones. The heads of one group become more rows against the same matrix."""
    batch, heads, tokens, width = x.shape
    groups = shared.shape[1]
    rows = x.reshape((batch, groups, heads // groups * tokens, width))
    return ops.batched_matmul(rows, shared).reshape((batch, heads, tokens, shared.shape[-1]))


def attention_scores(query: Value, key: Value, scale: float | None = None, softcap: float = 0.0) -> Value:
    """[batch, heads, queries, keys], in float32 at least. The usual scale is 1 / √width."""
    working = F32 if query.dtype == F16 else query.dtype
    product = _per_group(query.astype(working), key.astype(working).transpose((0, 1, 3, 2)))
    scores = product * (scale or 1 / math.sqrt(query.shape[-1]))
    return softcap * ops.tanh(scores / softcap) if softcap else scores


def mix_values(weights: Value, values: Value) -> Value:
    return _per_group(weights.astype(values.dtype), values)


def attend(scores: Value, values: Value, allowed: Value | None = None) -> Value:
    """Each query's mix of the values, over the keys that it is `allowed` to see."""
    scores = scores if allowed is None else ops.select(allowed, scores, _FORBIDDEN)
    return mix_values(ops.softmax(scores, axes=[3]), values)


def causal_mask(scores: Value, earlier_tokens: Dim) -> Value:
    return ops.iota(scores.shape, 3) <= ops.iota(scores.shape, 2) + earlier_tokens


def rotate(heads: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns the first pairs of each head, one for each angle. `cos` and `sin` are [batch, tokens, angles]."""
    batch, tokens, half = cos.shape
    cos, sin = (x.reshape((batch, 1, tokens, half)) for x in (cos, sin))
    if interleaved:
        a, b = heads[..., 0 : 2 * half : 2], heads[..., 1 : 2 * half : 2]
    else:
        a, b = heads[..., :half], heads[..., half : 2 * half]
    turned = ops.stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3)
    return ops.concat(turned.reshape((*heads.shape[:3], 2 * half)), heads[..., 2 * half :], axis=3)


def append_to_cache(cache: Value | None, fresh: Value, starts: Value, room: Dim) -> Value:
    """Puts each sequence's `fresh` tokens at its start, in a cache of `room` tokens. What follows them is zero."""
    batch, heads, tokens, width = fresh.shape
    shape = (batch, heads, room, width)
    source = ops.iota(shape, 2) - starts.reshape((batch, 1, 1, 1))
    inside = ops.broadcast(ops.minimum(ops.maximum(source, 0), tokens - 1), shape=shape)
    kept = ops.full(shape, 0, fresh.dtype) if cache is None else ops.pad_axis(cache, 2, 0, room - cache.shape[2], 0)
    return ops.select(source < 0, kept, ops.select(source < tokens, ops.take_along(fresh, inside, 2), 0))
