"""Chooses prompts for a language model, and has the source's own runtime continue them."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from converters.engines.isolation import EngineError, auxiliary_process
from converters.engines.reference import Arrays, Call, Reference
from converters.formats.tokenizer import Tokenizer
from converters.importers.decoder import Decoder, Prompt
from converters.importers.decoder_inputs import EMBEDDINGS_INPUT
from converters.importers.samples.given import invalid
from converters.ir import Array
from converters.ir.types import F32, F64
from converters.manifest.language import GIVEN_EMBEDDING, TOKEN_IDS, LanguageModel
from converters.verify.seeded import SEED

DECODED_TOKENS = 32
_BEYOND_A_CHUNK = 5  # So that prefill also runs after a past, and with fewer tokens than it has room for.
_SOURCE_TOKENS, _VOICE_SECONDS = 150, 5  # The first is beyond the distance up to which T5's bias changes.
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


def seeded_tokens(length: int, language: LanguageModel, folder: Path) -> list[int]:
    """Returns real text if there is a tokenizer, since random tokens give attention little to do."""
    with suppress(EngineError):
        if (ids := auxiliary_process(_encoded, folder, _TEXT)) and max(ids) < language.vocabulary:
            return list(np.resize(ids, length).tolist())
    return list(np.random.default_rng(SEED).integers(0, language.vocabulary, length).tolist())


def _voice(samples: int, rate: int) -> Array:
    """Returns a few seconds of hummed syllables and then silence, whose spectrum has the range of speech."""
    random, seconds = np.random.default_rng(SEED), np.arange(min(samples, _VOICE_SECONDS * rate)) / rate
    pitch, formant = (np.interp(seconds, np.arange(32) / 4, random.uniform(*x, 32)) for x in ((90, 180), (400, 2500)))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    voice = sum(np.sin(n * phase) / n / (1 + ((n * pitch - formant) / 300) ** 2) for n in range(1, 32))
    sound = 0.3 * voice * np.sin(4 * np.pi * seconds) ** 2 + random.normal(0, 1e-3, len(seconds))
    return np.pad(sound, (0, samples - len(sound))).astype(F32)


def seeded_source(language: LanguageModel, folder: Path, tokens: int) -> Array | None:
    """Returns an input for the encoder, if there is one: so many tokens, a sound, or noise."""
    if (encoder := language.encoder) is None:
        return None
    if encoder.kind == "tokens":
        return np.array(seeded_tokens(min(tokens, encoder.shape[0]), language, folder))
    if encoder.sample_rate:
        return _voice(encoder.shape[0], encoder.sample_rate)
    return np.random.default_rng(SEED).standard_normal(encoder.shape, F32)


def _seeded_prompt(language: LanguageModel, folder: Path, beyond: int = 0) -> Prompt:
    length = min(language.prefill_chunk + _BEYOND_A_CHUNK, max(language.context_length // 2, 1))
    if beyond:
        length = max(length, min(beyond + _BEYOND_A_CHUNK, language.context_length - 1))
    tokens = seeded_tokens(length, language, folder)
    if language.encoder:
        tokens[0] = language.encoder.start_token
    if language.embedding_width:  # Some are given as embeddings, as an image's would be.
        tokens[1::3] = [-1 - token for token in tokens[1::3]]
    return Prompt(tokens, seeded_source(language, folder, _SOURCE_TOKENS))


def _rows_of_ids(sample: Arrays, name: str, most: int, language: LanguageModel) -> list[list[int]]:
    ids = np.asarray(sample.get(name, ()))
    if ids.dtype.kind not in "iu" or not ids.size or not ids.ndim or ids.shape[-1] > most:
        message = f'With "llm", the samples must have "{name}": prompts of 1 to {most:,} integers, one in each row.'
        raise invalid(message, "The other inputs are not needed.")
    if ids.min() < 0 or ids.max() >= language.vocabulary:
        message = f'"{name}" has ids outside the vocabulary of {language.vocabulary:,}.'
        raise invalid(message, "Use the model's own tokenizer.")
    return list(ids.reshape(-1, ids.shape[-1]).tolist())


def _rows_of_floats(sample: Arrays, name: str, shape: Sequence[int]) -> Array:
    """Returns the sample's array as [rows, *shape]. A size of -1 is any."""
    x = np.asarray(sample.get(name, ()))
    own = x.shape[-len(shape) :]
    if x.dtype.kind != "f" or len(own) < len(shape) or any(b not in (a, -1) for a, b in zip(own, shape, strict=True)):
        wanted = ", ".join(str(size).replace("-1", "tokens") for size in shape)
        raise invalid(f'With "llm", the samples must have "{name}": floats as [rows, {wanted}].', "Send only that.")
    return x.reshape(-1, *own)


def _prompts_in(sample: Arrays, language: LanguageModel) -> list[Prompt]:
    name, most, encoder = language.token_input, language.context_length, language.encoder
    if encoder and encoder.kind != "tokens":
        return [Prompt([encoder.start_token], x) for x in _rows_of_floats(sample, encoder.input, encoder.shape)]
    if encoder:
        name = next((x for x in (TOKEN_IDS, name) if x in sample and encoder.input not in sample), encoder.input)
        texts = {TOKEN_IDS: sample[name][:, : encoder.shape[0]]} if name == TOKEN_IDS else sample
        return [
            Prompt([encoder.start_token], np.array(x)) for x in _rows_of_ids(texts, name, encoder.shape[0], language)
        ]
    if language.embedding_width and EMBEDDINGS_INPUT in sample:
        rows = _rows_of_floats(sample, EMBEDDINGS_INPUT, (-1, language.embedding_width))[:, : most - 1]
        return [Prompt([GIVEN_EMBEDDING] * len(x), embeddings=x) for x in rows]
    if name not in sample and TOKEN_IDS in sample:  # This was a text. It leaves room for new tokens.
        sample = {name: sample[TOKEN_IDS][:, : most - most // 4]}
    return list(map(Prompt, _rows_of_ids(sample, name, most, language)))


def given_prompts(samples: Sequence[Arrays] | None, language: LanguageModel) -> list[Prompt]:
    """Returns a prompt for each row of the samples. With an encoder, that takes the row. Raises ConversionError."""
    return [prompt for sample in samples or () for prompt in _prompts_in(sample, language)]


def sample_of(prompt: Prompt, language: LanguageModel) -> Arrays:
    """Returns what a user would send, to have this prompt checked."""
    if language.encoder and prompt.source is not None:
        return {language.encoder.input: prompt.source[None]}
    if prompt.embeddings is not None:
        return {EMBEDDINGS_INPUT: prompt.embeddings[None]}
    return {language.token_input: np.abs([prompt.tokens])}


def completed_prompts(given: list[Prompt], decoder: Decoder, language: LanguageModel, folder: Path) -> list[Prompt]:
    """Adds a prompt unless one is given that reaches the lengths from which the graph behaves differently."""
    longest = max(decoder.lengths.critical, default=0)
    if not language.encoder and longest < max(map(len, given), default=0):
        return given
    # An encoder-decoder's given prompts have one token, and would leave prefill unchecked.
    seeded = _seeded_prompt(language, folder, beyond=longest)
    return [*given, replace(seeded, source=given[-1].source) if given else seeded]


@dataclass
class Transcript:
    """The source's continuation of one prompt, with its logits."""

    prompt: Prompt
    decoded: list[int] = field(default_factory=list)
    logits: dict[int, Array] = field(default_factory=dict)  # By the position of the token that they follow.
    in_float: dict[int, Array] = field(default_factory=dict)  # The same before it was quantized, if that is wanted.
    watched: dict[str, list[Array]] = field(default_factory=dict)  # Each watched tensor's row for each token.


def _continue(
    call: Call, decoder: Decoder, prompt: Prompt, steps: int, forced: Sequence[int], stops: Container[int]
) -> Transcript:
    transcript, outputs, position = Transcript(prompt), dict[str, Array](), 0
    pieces = [prompt[n : n + 1] for n in range(len(prompt))] if decoder.inputs.takes_one_token else [prompt]
    while pieces:
        outputs = call(decoder.feeds(piece := pieces.pop(0), position, outputs))
        rows = outputs[decoder.logits].reshape(-1, outputs[decoder.logits].shape[-1])
        position += len(piece)
        transcript.logits |= zip(range(position - len(rows), position), rows.astype(F32), strict=True)
        for name, axis in decoder.watched.items():
            transcript.watched.setdefault(name, []).extend(np.moveaxis(outputs[name], axis, 0).reshape(len(piece), -1))
        if not pieces and (done := len(transcript.decoded)) < steps:
            transcript.decoded.append(forced[done] if forced else int(rows[-1].argmax()))
            pieces += [] if transcript.decoded[-1] in stops else [prompt.followed_by(transcript.decoded[-1])]
    return transcript


@contextmanager
def transcriber(reference: Reference, decoder: Decoder) -> Iterator[Callable[..., Transcript]]:
    """Loads the source once, and yields a function of a prompt, a number of `steps`, and any `forced` tokens.

    That decodes so many tokens, the forced ones or else greedily, and ends early at one of `stops`. The prompt is one
    call if the model allows that.
    """

    def transcribe(
        prompt: Prompt, steps: int = 0, forced: Sequence[int] = (), stops: Container[int] = ()
    ) -> Transcript:
        if forced and decoder.inputs.source:  # As one graph, such a model would run its encoder in every call.
            whole = _continue(call, decoder, replace(prompt, tokens=[*prompt.tokens, *forced[:steps]]), 0, (), ())
            return replace(whole, prompt=prompt, decoded=list(forced[:steps]))
        return _continue(call, decoder, prompt, steps, forced, stops)

    with reference.loaded() as call:
        yield transcribe


def steps_after(prompt: Prompt, language: LanguageModel) -> int:
    return min(DECODED_TOKENS, language.context_length - len(prompt))
