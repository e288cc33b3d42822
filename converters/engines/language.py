"""Turns tokens into calls of a language model's entry points. c/language.h does the same in C."""

from collections.abc import Iterator, Sequence

import numpy as np

from converters.engines.bundle import EntryCall
from converters.ir import Array
from converters.ir.types import F32, I32
from converters.manifest.language import (
    COUNT,
    DECODE,
    EMBEDDINGS,
    ENCODE,
    POSITION,
    PREFILL,
    PROMPT_END,
    SOURCE,
    SOURCE_LENGTH,
    TOKEN_IDS,
    Encoder,
    LanguageModel,
)


def _padded(rows: Array, length: int) -> Array:
    return np.pad(rows, [(0, length - len(rows)), *[(0, 0)] * (rows.ndim - 1)])


def encoding(source: Array, encoder: Encoder) -> EntryCall:
    """Returns the call that encodes a list of tokens, a list of audio samples or a tensor. It must fit."""
    if encoder.kind == "tokens":
        length = np.array(len(source), I32)
        return EntryCall(ENCODE, {SOURCE: _padded(source.astype(I32), encoder.shape[0]), SOURCE_LENGTH: length})
    return EntryCall(ENCODE, {SOURCE: _padded(source.astype(F32), encoder.shape[0])})


def calls_for(
    tokens: Sequence[int], position: int, language: LanguageModel, embeddings: Array | None = None
) -> Iterator[EntryCall]:
    """Splits tokens that start at `position` into chunks for prefill. A single token goes through decode.

    `embeddings` has a row for each token, which counts where the token is `GIVEN_EMBEDDING`.
    """
    by_token = {TOKEN_IDS: np.array(tokens, I32)}
    if width := language.embedding_width:
        by_token[EMBEDDINGS] = np.zeros((len(tokens), width), F32) if embeddings is None else embeddings.astype(F32)
    end = {PROMPT_END: np.array(position + len(tokens), I32)} if language.long_rope_after else {}
    for start in range(0, len(tokens), chunk := language.prefill_chunk):
        own = {name: x[start : start + chunk] for name, x in by_token.items()}
        place = {POSITION: np.array(position + start, I32), **end}
        if (count := len(own[TOKEN_IDS])) == 1:
            yield EntryCall(DECODE, own | place)
        else:
            whole = {name: _padded(x, chunk) for name, x in own.items()}
            yield EntryCall(PREFILL, {**whole, **place, COUNT: np.array(count, I32)})
