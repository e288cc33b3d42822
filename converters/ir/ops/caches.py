"""A decoder's KV cache, and attention over it.

A cache is [context, 2 × heads × width]: for each position, the values of all KV heads and then their keys. A call
brings `count` tokens, of which the first is at `position`. Any further rows of its tensors are padding.
Cross-attention and an encoder's own attention use such a cache too, which is written once, from position 0.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from converters.ir.builder import constant, primitive
from converters.ir.graph import Value
from converters.ir.ops.control import while_loop
from converters.ir.ops.elementwise import exp, maximum, select, tanh
from converters.ir.ops.linear import matmul
from converters.ir.ops.movement import broadcast, concat, full, gather, iota
from converters.ir.ops.reductions import max_, sum_
from converters.ir.ops.scatters import scatter
from converters.ir.types import I32, Array, TensorType, require

_Operand = TypeVar("_Operand", Value, Array)

_KEYS_AT_A_TIME = 128
_LOWEST_SCORE = -3e38  # Unlike −∞, this gives no NaN in a fully masked row.


@primitive()
def write_cache(cache: Value, keys: Value, values: Value, position: Value, count: Value) -> TensorType:
    """Writes `keys` and `values`, each [tokens, heads, width], to the cache. Rows beyond its end are skipped."""
    _, heads, width = keys.shape
    require(keys.type == values.type and cache.shape[1] == 2 * heads * width, f"{keys.type} does not fit {cache.type}")
    return cache.type


@write_cache.decomposition
def _write_by_scatter(cache: Value, keys: Value, values: Value, position: Value, count: Value) -> Value:
    number = iota(keys.shape[:1], 0)
    rows = concat(values, keys, axis=1).reshape((-1, cache.shape[1]))
    return scatter(cache, select(number < count, position + number, -1), rows, kind=None)


def bias_and_sinks(extras: Sequence[_Operand]) -> tuple[_Operand | None, _Operand | None]:
    """Tells the optional operands of `cached_attention` apart, by their ranks."""
    by_rank = {len(x.shape): x for x in extras}
    return by_rank.get(2), by_rank.get(1)


def _attention_in_numpy(
    queries: Array,
    cache: Array,
    position: Array,
    count: Array,
    *extras: Array,
    scale: float,
    reach: int,
    softcap: float,
    is_causal: bool,
) -> Array:
    (tokens, heads, width), (bias, sinks) = queries.shape, bias_and_sinks(extras)
    rows = cache[: position + count if is_causal else position]
    values, keys = np.split(rows.reshape(-1, cache.shape[1] // width, width), 2, axis=1)
    values, keys = (np.repeat(x, heads // x.shape[1], axis=1).transpose(1, 0, 2) for x in (values, keys))
    scores = (queries * scale).transpose(1, 0, 2) @ keys.transpose(0, 2, 1)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    distances = position * is_causal + np.arange(tokens)[:, None] - np.arange(len(rows))
    scores = scores if bias is None else scores + bias.take(len(cache) - 1 - distances, axis=1, mode="clip")
    scores = np.where((distances >= 0) & (distances < reach), scores, _LOWEST_SCORE) if is_causal else scores
    sink = np.reshape(_LOWEST_SCORE if sinks is None else sinks, (-1, 1, 1)).astype(scores.dtype)
    weights = np.exp(scores - (peak := np.maximum(scores.max(-1, keepdims=True, initial=_LOWEST_SCORE), sink)))
    mixed: Array = weights / (weights.sum(-1, keepdims=True) + np.exp(sink - peak)) @ values
    return mixed.transpose(1, 0, 2).reshape(tokens, -1)


@primitive(_attention_in_numpy)
def cached_attention(
    queries: Value,
    cache: Value,
    position: Value,
    count: Value,
    *extras: Value,
    scale: float,
    reach: int,
    softcap: float,
    is_causal: bool = True,
) -> TensorType:
    """Computes grouped-query attention, from [tokens, heads, width] to [tokens, heads × width].

    The query heads of one KV head are contiguous. Unless it `is_causal`, every token attends to the first `position`
    rows of the cache, and the tokens' own positions start at 0.

    `reach` is the length of the sliding window. With a `softcap` of c, a score s becomes c × tanh(s / c).

    The `extras` may have a bias [heads, distances], of which a score gets column context − 1 + key − query, and sinks
    [heads]: one more score in each softmax, for a value of zero.
    """
    (tokens, heads, width), (context, row) = queries.shape, cache.static_shape
    shared, rest = divmod(row, 2 * int(width))
    require(shared and not rest and heads % shared == 0, f"{queries.type} does not fit {cache.type}")
    shapes = (heads,), (heads, context if is_causal else 2 * context - 1)
    require(all(x.shape in shapes for x in extras), "the bias or the sinks do not fit the heads")
    return TensorType(queries.dtype, (tokens, heads * width))


def shared_heads(attention: Value) -> int:
    """Returns the number of KV heads."""
    queries, cache, *_ = attention.operands
    return cache.static_shape[1] // (2 * queries.static_shape[2])


@cached_attention.decomposition
def _attention_by_a_loop(
    queries: Value,
    cache: Value,
    position: Value,
    count: Value,
    *extras: Value,
    scale: float,
    reach: int,
    softcap: float,
    is_causal: bool,
) -> Value:
    """Loops over the cache positions in use, so that the work follows the sequence length.

    This is an online softmax: it keeps the running maximum, and rescales its sums whenever that grows.
    """
    (tokens, heads, width), (context, row) = queries.static_shape, cache.static_shape
    shared, size, (bias, sinks) = row // (2 * width), min(_KEYS_AT_A_TIME, context), bias_and_sinks(extras)
    rows = (queries * scale).transpose((1, 0, 2)).reshape((shared, -1, width))
    numbers, zero = constant([n % tokens for n in range(rows.static_shape[1])], I32), constant(0, I32)
    own = (position + numbers if is_causal else numbers).reshape((1, -1, 1))
    first, end = (maximum(position - (reach - 1), 0), position + count) if is_causal else (zero, position)

    def take_keys(state: list[Value]) -> list[Value]:
        start, peak, total, mixed = state
        places = start + iota((size,), 0)
        taken = select(places.reshape((size, 1)) < end, gather(cache, places, axis=0), 0)
        halves = taken.reshape((size, 2 * shared, width))
        scores = matmul(rows, halves[:, shared:].transpose((1, 2, 0)))
        scores = softcap * tanh(scores / softcap) if softcap else scores
        if bias is not None:
            columns = (places - own[:, :tokens] + (context - 1)).reshape((tokens, size))
            scores += gather(bias, columns, axis=1).reshape(scores.shape)
        is_seen = (places <= own) & (places > own - reach) if is_causal else places.reshape((1, 1, size)) < end
        raised = maximum(peak, max_(select(is_seen, scores, _LOWEST_SCORE), [2]))
        weights, kept = select(is_seen, exp(scores - raised), 0), exp(peak - raised)
        mixed = mixed * kept + matmul(weights, halves[:, :shared].transpose((1, 0, 2)))
        return [start + size, raised, total * kept + sum_(weights, [2]), mixed]

    by_row, dtype = (*rows.shape[:2], 1), queries.dtype
    sums = [full(by_row, _LOWEST_SCORE, dtype), full(by_row, 0, dtype), full(rows.shape, 0, dtype)]
    if sinks is not None:
        sums[:2] = broadcast(sinks.reshape((heads, 1)), shape=(heads, tokens)).reshape(by_row), full(by_row, 1, dtype)
    *_, total, mixed = while_loop([first, *sums], lambda now: now[0] < end, take_keys)
    return (mixed / total).reshape((heads, tokens, width)).transpose((1, 0, 2)).reshape((tokens, -1))
