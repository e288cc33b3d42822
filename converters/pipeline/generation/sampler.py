"""Chooses the next token as transformers' logits processors do. c/sampler.h does the same, with the same draws."""

import secrets
from collections.abc import Collection, Sequence

import numpy as np

from converters.engines.isolation import EngineError
from converters.formats.generation_config import GenerationConfig, Sampling
from converters.importers.samples.given import invalid
from converters.ir import Array
from converters.ir.types import F32, F64

_WORD = 2**64


def _within(tokens: Collection[int], scores: Array) -> list[int]:
    return [token for token in tokens if 0 <= token < len(scores)]


def constrained(
    logits: Array, tokens: Sequence[int], new: int, is_last: bool, config: GenerationConfig, stops: Collection[int]
) -> Array:
    """Applies the configuration's forced and forbidden tokens. `tokens` is the context, which ends in `new` ones."""
    scores, banned = logits.copy(), config.never_chosen(list(stops))
    has_forced_bos = config.forced_bos_token_id is not None and len(tokens) - new == 1
    if size := config.no_repeat_ngram_size:
        tail = tokens[len(tokens) - size + 1 :]
        banned += [tokens[at] for at in range(size - 1, len(tokens)) if tokens[at - size + 1 : at] == tail]
    banned += stops if len(tokens) < config.min_length or new < config.min_new_tokens else []
    banned += config.begin_suppress_tokens if new == int(has_forced_bos) else []
    scores[_within(banned, scores)] = -np.inf
    forced = config.forced_bos_token_id if len(tokens) == 1 else None
    if is_last and config.forced_last_token is not None:
        forced = config.forced_last_token
    return scores if forced is None else np.where(np.arange(len(scores)) == forced, 0, -np.inf).astype(F32)


class Sampler:
    def __init__(self, sampling: Sampling, seed: int | None = None) -> None:
        temperature, top_k, top_p, min_p, penalty = self._sampling = sampling
        if not (0 <= temperature < np.inf and top_k >= 0 and (seed is None or seed >= 0)):
            raise invalid("The temperature, top-k and the seed must be 0 or more.")
        if not (0 <= top_p <= 1 and 0 <= min_p <= 1):
            raise invalid("Top-p and min-p must be from 0 to 1.")
        if not 0 < penalty < np.inf:
            raise invalid("The repetition penalty must be above 0.", "A penalty of 1 has no effect.")
        self._state = secrets.randbits(64) if seed is None else int(seed)

    def probabilities(self, logits: Array, tokens: Sequence[int]) -> Array:
        """Returns each token's chance to be chosen after `tokens`."""
        temperature, top_k, top_p, min_p, penalty = self._sampling
        scores = logits.astype(F32)
        if penalty != 1:
            seen = scores[repeated := _within(set(tokens), scores)]
            scores[repeated] = np.where(seen < 0, seen * F32.type(penalty), seen / F32.type(penalty))
        if not np.isfinite(best := scores.max()):
            raise EngineError("the logits are NaN or infinite, or every token is forbidden.")
        if not temperature:
            return np.asarray(np.arange(len(scores)) == scores.argmax(), F64)
        with np.errstate(over="ignore"):
            weights = np.exp((scores.astype(F64) - best) / temperature)
        if 0 < top_k < len(scores):
            weights[scores < np.partition(scores, -top_k)[-top_k]] = 0
        if top_p < 1:
            order = (kept := np.flatnonzero(weights))[np.argsort(-scores[kept], kind="stable")]
            mass = np.cumsum(weights[order])
            weights[order[1:][mass[:-1] >= top_p * mass[-1]]] = 0
        weights[weights < min_p] = 0  # The likeliest token's weight is 1.
        return np.asarray(weights / weights.sum())

    def choose(self, logits: Array, tokens: Sequence[int]) -> int:
        mass = np.cumsum(self.probabilities(logits, tokens))
        return int(np.searchsorted(mass, self._uniform() * mass[-1], side="right"))

    def _uniform(self) -> float:
        """Returns SplitMix64's next number, scaled to lie from 0 to below 1."""
        x = self._state = (self._state + 0x9E3779B97F4A7C15) % _WORD
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
        x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
        return ((x ^ x >> 31) >> 11) / 2**53
