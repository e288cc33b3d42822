"""Generates tokens with a bundle that `llm` made, on its target's engine."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import starmap
from numbers import Integral
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError
from converters.engines.language import calls_for
from converters.engines.reference import Arrays
from converters.ir import Array
from converters.ir.types import F64
from converters.manifest.language import LOGITS, TOKEN_IDS, LanguageModel
from converters.targets.bundles import open_bundle, read_manifest


def _invalid(message: str, hint: str | None = None) -> ConversionError:
    return ConversionError(error(Code.INVALID_INPUTS, message, hint))


def language_of(folder: Path) -> LanguageModel:
    if (language := read_manifest(folder).language) is None:
        message = f"The bundle in {folder} is not a language model."
        raise ConversionError(error(Code.NOT_A_DECODER, message, "Convert the model with --option llm=true."))
    return language


def _checked(token_ids: Sequence[int], language: LanguageModel) -> list[int]:
    if not len(token_ids):
        raise _invalid("The prompt has no tokens.")
    for token in token_ids:
        if not isinstance(token, Integral) or not 0 <= int(token) < language.vocabulary:
            message = f"{token!r} is not a token id: the vocabulary has 0 to {language.vocabulary - 1}."
            raise _invalid(message, "Give one flat list, from the model's own tokenizer.")
    if len(token_ids) > language.context_length:
        message = f"The prompt has {len(token_ids):,} tokens, and the context holds {language.context_length:,}."
        raise _invalid(message, 'Shorten it, or convert the model with a larger "context_length".')
    return list(map(int, token_ids))


def chooser(temperature: float, seed: int | None) -> Callable[[Array], int]:
    """Returns a token sampler, which is greedy at a temperature of 0."""
    if not 0 <= temperature < np.inf or (seed is not None and seed < 0):
        raise _invalid("The temperature and the seed must be 0 or more.")
    random = np.random.default_rng(seed)

    def choose(logits: Array) -> int:
        if np.isnan(logits).any():
            raise EngineError("the logits are NaN.")
        noise = temperature * random.gumbel(size=logits.size) if temperature else 0
        return int(np.argmax(logits.astype(F64) + noise))

    return choose


def generated_tokens(
    folder: Path, token_ids: Sequence[int], most: int, choose: Callable[[Array], int], stops: Collection[int] | None
) -> Iterator[int]:
    """Yields tokens up to and including one of `stops`, or until the context is full.

    `stops=None` means the model's own stop tokens.
    """
    language = language_of(folder)
    pending, position = _checked(token_ids, language), 0
    if most < 0:
        raise _invalid("The number of new tokens must be 0 or more.")
    with open_bundle(folder).session() as call:
        for _ in range(min(most, language.context_length - len(pending) + 1)):
            *_, outputs = starmap(call, calls_for(pending, position, language))
            position, pending = position + len(pending), [choose(outputs[LOGITS])]
            yield pending[0]
            if pending[0] in (language.stop_tokens if stops is None else stops):
                return


def last_logits(folder: Path, samples: Sequence[Arrays]) -> dict[str, Array]:
    """Implements `run` for a language model: returns the logits after each prompt, as [prompts, 1, vocabulary]."""
    language = language_of(folder)
    batches = [np.asarray(one.get(language.token_input, one.get(TOKEN_IDS, ()))) for one in samples]
    if any(ids.ndim != 2 or not ids.size for ids in batches):
        raise _invalid(f'A language model takes "{language.token_input}", as [prompts, tokens].')
    prompts, rows = [_checked(row, language) for ids in batches for row in ids.tolist()], []
    with open_bundle(folder).session() as call:
        for prompt in prompts:
            *_, outputs = starmap(call, calls_for(prompt, 0, language))
            rows.append([outputs[LOGITS]])
    return {language.logits_output: np.array(rows)}
