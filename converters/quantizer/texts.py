"""The texts on which a language model is calibrated, and the others on which its loss is measured."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.isolation import EngineError, auxiliary_process
from converters.engines.reference import Arrays, Call, Reference
from converters.formats.tokenizer import Tokenizer
from converters.importers.decoder import Decoder, Prompt
from converters.ir import Array
from converters.manifest.language import LanguageModel
from converters.quantizer.added_samples import split
from converters.verify.prompts import given_prompts, seeded_source, seeded_tokens, transcriber

Text = list[int]

_MOST_TOKENS, _MOST_WORK = 8192, 1.2e12  # To calibrate on. The work is in multiply-adds.
_WRITTEN_LENGTH, _TOGETHER = 128, 64
_FEWEST_MEASURED, _MOST_MEASURED = 256, 2048  # Tokens.
_LONGEST_PIECE = 512
_MOST_ANSWERS, _LONGEST_ANSWER = 32, 64
_PROSE = Path(__file__).with_name("prose.txt")
_COMMON_TOKENS = 4000  # A written text starts with one of the first so many, which tokenizers keep for common ones.


def _encoded(folder: Path) -> tuple[Text, Text]:
    """Returns the tokens that start every text, and those of our sample of prose."""
    tokenizer, prose = Tokenizer(folder), _PROSE.read_text(encoding="utf-8")
    return tokenizer.encode("")[:1], tokenizer.encode(prose)


def _sampled(logits: Array, random: np.random.Generator) -> Array:
    weights = np.exp(np.nan_to_num(logits - logits.max(-1, keepdims=True), nan=0)).cumsum(-1)
    return np.asarray((weights < random.random((len(logits), 1)) * weights[:, -1:]).sum(-1))


@dataclass(frozen=True)
class _Writer:
    """Has the float model write texts side by side. It runs in the helper process, where the caches then stay."""

    first_feeds: Sequence[Arrays]  # What one text's call takes besides the ids and the caches, for each position.
    caches: Arrays
    presents: dict[str, str]
    names: tuple[str, str]  # Of the ids and of the logits.
    starts: Array  # [texts, tokens]

    def __call__(self, call: Call) -> list[Text]:
        random, texts = np.random.default_rng(0), list(self.starts.T)

        def for_all(x: Array) -> Array:
            return np.repeat(x, len(self.starts), axis=0) if x.ndim > 1 else x

        caches = {name: for_all(x) for name, x in self.caches.items()}
        for position, feeds in enumerate(self.first_feeds):
            ids = texts[position][:, None].astype(self.starts.dtype)
            outputs = call({**{name: for_all(x) for name, x in feeds.items()}, **caches, self.names[0]: ids})
            caches = {name: outputs[present] for name, present in self.presents.items()}
            if position + 1 == len(texts):
                texts.append(_sampled(outputs[self.names[1]].reshape(len(ids), -1).astype(np.float32), random))
        written: list[Text] = np.stack(texts, axis=1).tolist()
        return written


def _written(reference: Reference, decoder: Decoder, language: LanguageModel, markers: Text, tokens: int) -> list[Text]:
    """Returns about so many tokens of text that the model samples itself, or fewer if it takes one text at a time."""
    length, ids = min(_WRITTEN_LENGTH, language.context_length), decoder.inputs.ids
    count, random, texts = -(-tokens // length), np.random.default_rng(0), list[Text]()
    empty = {name: x for name, x in decoder.feeds(Prompt([0]), 0, {}).items() if name in decoder.presents}
    earlier = {decoder.presents[name]: x for name, x in empty.items()}
    feeds = [decoder.feeds(Prompt([0]), position, earlier) for position in range(length - 1)]

    def write(together: int) -> list[Text]:
        assert reference.session
        firsts = random.integers(min(_COMMON_TOKENS, language.vocabulary), size=together)
        starts = np.array([[*markers, first] for first in firsts], ids.dtype)
        with reference.session() as session:
            return session.host(_Writer(feeds, empty, dict(decoder.presents), (ids.name, decoder.logits), starts))

    with suppress(EngineError):
        while len(texts) < count:
            texts += write(min(count - len(texts), _TOGETHER))
    return texts or [text for _ in range(min(count, _TOGETHER // 8)) for text in write(1)]


def _answered(
    reference: Reference, decoder: Decoder, language: LanguageModel, prompts: Sequence[Prompt], stops: Collection[int]
) -> Iterator[Prompt]:
    """Yields each prompt with the float model's own greedy continuation, up to a stop token."""
    with transcriber(reference, decoder) as transcribe:
        for prompt in prompts:
            steps = min(_LONGEST_ANSWER, language.context_length - len(prompt))
            answer = transcribe(prompt, steps, stops=stops).decoded
            rows = prompt.embeddings
            if rows is not None and (more := decoder.embedded(Prompt(answer))[1]) is not None:
                rows = np.concatenate([rows, more])
            yield Prompt([*prompt.tokens, *answer], prompt.source, rows)


def _sentences(folder: Path) -> list[Text]:
    tokenizer, prose = Tokenizer(folder), _PROSE.read_text(encoding="utf-8")
    return [tokenizer.encode(sentence) for sentence in re.split(r"(?<=[.?!])\s+", prose.strip())]


def _prompts_without_samples(language: LanguageModel, folder: Path) -> tuple[list[Prompt], str]:
    """Returns what a model that can't write by itself is given to answer, and a description of the answers."""
    if (encoder := language.encoder) is None:
        return [Prompt(seeded_tokens(min(_LONGEST_ANSWER, language.context_length // 2), language, folder))], "seeded"
    with suppress(EngineError):
        sentences = auxiliary_process(_sentences, folder) if encoder.kind == "tokens" else []
        if sentences and max(map(max, sentences)) < language.vocabulary:
            return [Prompt([encoder.start_token], np.array(x[: encoder.shape[0]])) for x in sentences], "English prose"
    return [Prompt([encoder.start_token], seeded_source(language, folder, _LONGEST_ANSWER))], "seeded"


def _up_to(texts: Iterable[Prompt], tokens: int) -> list[Prompt]:
    """Takes texts until they have so many tokens."""
    taken, remaining = list[Prompt](), iter(texts)
    while sum(map(len, taken)) < tokens and (text := next(remaining, None)) is not None:
        taken.append(text)
    return taken


@dataclass(frozen=True)
class Texts:
    calibration: Sequence[Prompt]
    measured: Sequence[Prompt]
    description: str  # Of the measured ones, for the report.

    @classmethod
    def _of_answers(
        cls, given: list[Prompt], reference: Reference, decoder: Decoder, language: LanguageModel, folder: Path
    ) -> "Texts":
        """Has the model answer the samples. Nothing is calibrated on seeded inputs, which are unlike any real ones."""
        prompts, kind = (given, "held-out") if given else _prompts_without_samples(language, folder)
        stops = () if kind == "seeded" else language.stop_tokens
        answers = list(_answered(reference, decoder, language, prompts[:_MOST_ANSWERS], stops))
        calibration, measured = split(answers, max(len(answers) // 4, 1))
        return cls([] if decoder.inputs.takes_one_token else calibration, measured, f"its answers to {kind} inputs")

    @classmethod
    def of(
        cls,
        samples: Sequence[Arrays] | None,
        reference: Reference,
        decoder: Decoder,
        language: LanguageModel,
        folder: Path,
        weights: int,
    ) -> "Texts":
        """Takes the user's prompts first. The model writes whatever is missing, and our prose measures the loss."""
        given, markers, prose = given_prompts(samples, language), list[int](), list[int]()
        if language.encoder or not language.takes_tokens:
            return cls._of_answers(given, reference, decoder, language, folder)
        with suppress(EngineError):
            markers, prose = auxiliary_process(_encoded, folder)
        if max(prose, default=0) >= language.vocabulary:
            markers, prose = [], []
        calibration, measured = split(given, len(given) // 4)
        description = "held-out prompts"
        if sum(map(len, measured)) < _FEWEST_MEASURED:
            piece = min(_LONGEST_PIECE, language.context_length)
            calibration, measured = given, [Prompt(prose[at : at + piece]) for at in range(0, len(prose) - 1, piece)]
            description = "English prose" if prose else "text that the model wrote"

        wanted = 0 if decoder.inputs.takes_one_token else int(min(_MOST_TOKENS, _MOST_WORK / weights))
        missing, spare = max(wanted - sum(map(len, calibration)), 0), 0 if measured else _FEWEST_MEASURED
        texts = _written(reference, decoder, language, markers, missing + spare) if missing + spare else []
        written = list(map(Prompt, texts))
        measured = measured or _up_to(written[: max(len(written) // 2, 1)] if missing else written, spare)
        calibration = _up_to([*calibration, *written[len(measured) if spare else 0 :]], wanted)
        return cls(calibration, _up_to(measured, _MOST_MEASURED), description)
