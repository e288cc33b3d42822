"""Turns tokens into calls of a language model's entry points. c/language.h does the same in C."""

from collections.abc import Iterator, Sequence

import numpy as np

from converters.engines.bundle import EntryCall
from converters.ir.types import I32
from converters.manifest import COUNT, DECODE, POSITION, PREFILL, TOKEN_IDS, LanguageModel


def calls_for(tokens: Sequence[int], position: int, language: LanguageModel) -> Iterator[EntryCall]:
    """Splits tokens that start at `position` into chunks for prefill. A single token goes through decode."""
    for start in range(0, len(tokens), language.prefill_chunk):
        own = np.array(tokens[start : start + language.prefill_chunk], I32)
        place = {POSITION: np.array(position + start, I32)}
        if own.size == 1:
            yield EntryCall(DECODE, {TOKEN_IDS: own, **place})
        else:
            chunk = np.pad(own, (0, language.prefill_chunk - own.size))
            yield EntryCall(PREFILL, {TOKEN_IDS: chunk, **place, COUNT: np.array(own.size, I32)})
