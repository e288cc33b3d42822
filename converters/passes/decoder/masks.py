"""Learns what an attention's mask does by evaluating it, at both ends of the context and in its middle."""

from dataclasses import dataclass

import numpy as np

from converters.ir import Array, Value
from converters.ir.types import F32, F64, compact
from converters.passes import decline_unless
from converters.passes.attention import MASKED
from converters.passes.decoder.lengths import Lengths

_ROUNDINGS = 4  # ALiBi's bias may be written as slope × position, whose differences are then only nearly equal.


@dataclass(frozen=True)
class Mask:
    reach: int  # The length of the sliding window.
    bias: Array | None = None  # As `cached_attention` takes it.
    is_offset: bool = False  # It adds something to all the scores of a token, which only sinks would notice.


def _by_head(mask: Value, lengths: Lengths, past: int, tokens: int, source: int | None = None) -> Array:
    """Returns the mask as [heads, tokens, keys], with one head if all have the same."""
    added = lengths.value_at(mask, past, tokens, source)
    added = np.maximum(added.reshape(-1, tokens, added.shape[-1]), np.finfo(added.dtype).min)
    return added[:1] if len(compact(added)) == 1 or (added == added[:1]).all() else added


def _require_by_distance(added: Array, expected: Array, is_seen: Array | bool, size: Array) -> None:
    allowed = _ROUNDINGS * np.finfo(size.dtype).eps * np.abs(size).max(where=size > MASKED, initial=0)
    is_alike = (np.abs(added - expected) <= allowed) | (np.maximum(added, expected) <= MASKED)
    decline_unless(is_alike.all(where=is_seen), "its scores get a bias that does not follow from the distance alone")


def causal_mask(mask: Value, lengths: Lengths) -> Mask:
    """Describes a decoder's mask. Raises Declined."""
    last = _by_head(mask, lengths, lengths.context - 1, 1)[:, 0]
    by_key = last.astype(F64) - last[:, -1:]
    reach, is_offset = int((by_key > MASKED).any(0).sum()), False
    for past, tokens in lengths.probes:
        added, distance = (
            _by_head(mask, lengths, past, tokens),
            past + np.arange(tokens)[:, None] - np.arange(past + tokens),
        )
        own = added[:, distance == 0][..., None]
        is_seen, shifted = (distance >= 0) & (distance < reach), added.astype(F64) - own
        is_causal = (own > np.finfo(own.dtype).min / 2).all() and ((shifted > MASKED).any(0) == is_seen).all()
        decline_unless(is_causal, "its mask is not causal, with or without a sliding window")
        _require_by_distance(shifted, by_key.take(lengths.context - 1 - distance, 1, mode="clip"), is_seen, last)
        is_offset |= bool(own.any())
    if not (within := by_key[:, -reach:]).any():
        return Mask(reach, None, is_offset)
    return Mask(
        reach, np.pad(np.maximum(within, MASKED), [(0, 0), (lengths.cache_rows - reach, 0)]).astype(F32), is_offset
    )


def open_mask(mask: Value, lengths: Lengths, keys: int, rows: int, is_across: bool) -> Mask:
    """Describes a mask that hides nothing, over at most so many keys in a cache of so many rows. Raises Declined.

    It is that of cross-attention if `is_across`, and otherwise an encoder's own, which may have a bias.
    """
    sources = dict.fromkeys((lengths.longest_source, min(lengths.longest_source, 3), 1))
    if is_across:
        probed = (_by_head(mask, lengths, *probe, source) for probe in lengths.probes for source in sources)
        decline_unless(not any(x.any() for x in probed), "its scores get a mask or a bias")
        return Mask(rows)
    squares = [lengths.value_at(mask, 0, 1, source) for source in sources]
    if not any(compact(x).any() for x in squares):
        return Mask(rows)
    whole, *smaller = (x.reshape(-1, x.shape[-1], x.shape[-1]) for x in squares)
    decline_unless((whole > MASKED).all(), "its mask hides keys")
    by_distance = np.concatenate([whole[:, :0:-1, 0], whole[:, 0]], axis=1)
    for added in (whole, *smaller):
        places = np.arange(added.shape[-1])
        _require_by_distance(added, by_distance[:, keys - 1 + places - places[:, None]], True, whole)
    return Mask(rows, np.pad(by_distance, [(0, 0), (rows - keys, rows - keys)]).astype(F32))
