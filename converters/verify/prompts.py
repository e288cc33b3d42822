"""Chooses prompts for a language model, and has the source's own runtime continue them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError, auxiliary_process
from converters.engines.reference import Arrays, Reference
from converters.formats.tokenizer import Tokenizer
from converters.importers.decoder import Decoder
from converters.ir import Array
from converters.ir.types import F32, F64
from converters.manifest.language import TOKEN_IDS, LanguageModel
from converters.verify.seeded import SEED

DECODED_TOKENS = 32
_BEYOND_A_CHUNK = 5  # So that prefill also runs after a past, and with fewer tokens than it has room for.
_TEXT = (
    "The harbour pilot climbed aboard at dawn, checked the tide table twice, and asked the captain how much water the "
    "ship drew. Ten metres, she said, and 4,200 tonnes of grain. He nodded, and explained that the channel "
)


def centered(logits: Array, like: Array | None = None) -> Array:
    """Subtracts the median of `like`, by default of the logits themselves.

    What all of a token's logits have in common changes no probability, and in GPT-2 it is most of their size.
    """
    middle = np.median(np.nan_to_num((logits if like is None else like).astype(F64)), axis=-1, keepdims=True)
    return np.asarray(logits.astype(F64) - middle)


def _encoded(folder: Path, text: str) -> list[int]:
    return Tokenizer(folder).encode(text)


def _seeded_prompts(language: LanguageModel, folder: Path, beyond: int = 0) -> list[list[int]]:
    """Returns a prompt of real text if there is a tokenizer, since random tokens give attention little to do."""
    length = min(language.prefill_chunk + _BEYOND_A_CHUNK, max(language.context_length // 2, 1))
    if beyond:
        length = max(length, min(beyond + _BEYOND_A_CHUNK, language.context_length - 1))
    with suppress(EngineError):
        if (ids := auxiliary_process(_encoded, folder, _TEXT)) and max(ids) < language.vocabulary:
            return [np.resize(ids, length).tolist()]
    return [np.random.default_rng(SEED).integers(0, language.vocabulary, length).tolist()]


def given_prompts(samples: Sequence[Arrays] | None, language: LanguageModel) -> list[list[int]]:
    """Returns a prompt for each row of the samples' token ids. Raises ConversionError."""
    if not samples:
        return []
    name, most = language.token_input, language.context_length
    if name not in samples[0] and TOKEN_IDS in samples[0]:  # These were texts. Each leaves room for new tokens.
        return [
            x for sample in samples for x in given_prompts([{name: sample[TOKEN_IDS][:, : most - most // 4]}], language)
        ]
    if len(samples) > 1:
        return [prompt for sample in samples for prompt in given_prompts([sample], language)]
    ids = np.asarray(samples[0].get(name, ()))
    if ids.dtype.kind not in "iu" or not ids.size or not ids.ndim or ids.shape[-1] > most:
        message = f'With "llm", the samples must have "{name}": prompts of 1 to {most:,} integers, one in each row.'
        raise ConversionError(error(Code.INVALID_INPUTS, message, "The other inputs are not needed."))
    if ids.min() < 0 or ids.max() >= language.vocabulary:
        message = f'"{name}" has ids outside the vocabulary of {language.vocabulary:,}.'
        raise ConversionError(error(Code.INVALID_INPUTS, message, "Use the model's own tokenizer."))
    prompts: list[list[int]] = ids.reshape(-1, ids.shape[-1]).tolist()
    return prompts


def completed_prompts(
    given: list[list[int]], decoder: Decoder, language: LanguageModel, folder: Path
) -> list[list[int]]:
    """Adds a prompt if none is given, or if none reaches the lengths from which the graph behaves differently."""
    longest = max(decoder.lengths.critical, default=0)
    is_enough = longest < max(map(len, given), default=0)
    return given if is_enough else [*given, *_seeded_prompts(language, folder, beyond=longest)]


@dataclass
class Transcript:
    """The source's continuation of one prompt, with its logits."""

    prompt: Sequence[int]
    decoded: list[int] = field(default_factory=list)
    logits: dict[int, Array] = field(default_factory=dict)  # By the position of the token that they follow.
    watched: dict[str, list[Array]] = field(default_factory=dict)  # Each watched tensor's row for each token.


def transcribe(
    reference: Reference, decoder: Decoder, prompt: Sequence[int], steps: int, forced: Sequence[int] = ()
) -> Transcript:
    """Decodes `steps` tokens, the `forced` ones or else greedily. The prompt is one call if the model allows that."""
    assert reference.session
    transcript, outputs, position = Transcript(prompt), dict[str, Array](), 0
    pieces = [[token] for token in prompt] if decoder.inputs.takes_one_token else [prompt]
    with reference.session() as call:
        while pieces:
            outputs = call(decoder.feeds(piece := pieces.pop(0), position, outputs))
            rows = outputs[decoder.logits].reshape(-1, outputs[decoder.logits].shape[-1])
            position += len(piece)
            transcript.logits |= zip(range(position - len(rows), position), rows.astype(F32), strict=True)
            for name, axis in decoder.watched.items():
                transcript.watched.setdefault(name, []).extend(
                    np.moveaxis(outputs[name], axis, 0).reshape(len(piece), -1)
                )
            if not pieces and (done := len(transcript.decoded)) < steps:
                transcript.decoded.append(forced[done] if forced else int(rows[-1].argmax()))
                pieces.append(transcript.decoded[-1:])
    return transcript


def steps_after(prompt: Sequence[int], language: LanguageModel) -> int:
    return min(DECODED_TOKENS, language.context_length - len(prompt))
