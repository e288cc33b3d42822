"""How tokens become calls of a language model's entry points. c/language.h does the same in C."""

from collections.abc import Iterator, Sequence

import numpy as np

from converters.ir import Array
from converters.ir.types import I32
from converters.report import COUNT, IS_PREFILL, POSITION, TOKEN_IDS, LanguageModel


def calls_for(tokens: Sequence[int], position: int, language: LanguageModel) -> Iterator[dict[str, Array]]:
    """For tokens that follow so many others. A single one goes through decode."""
    for start in range(0, len(tokens), language.prefill_chunk):
        own = tokens[start : start + language.prefill_chunk]
        yield {
            TOKEN_IDS: np.pad(np.array(own, I32), (0, language.prefill_chunk - len(own))),
            POSITION: np.array(position + start, I32),
            COUNT: np.array(len(own), I32),
            IS_PREFILL: np.array(len(own) > 1),
        }
