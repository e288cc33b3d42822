"""The texts on which a language model is calibrated, and the others on which its loss is measured."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.isolation import EngineError, auxiliary_process
from converters.engines.reference import Arrays, Call, Reference
from converters.formats.tokenizer import Tokenizer
from converters.importers.decoder import Decoder
from converters.ir import Array
from converters.manifest.language import LanguageModel
from converters.quantizer.added_samples import split
from converters.verify.prompts import given_prompts

Text = list[int]

_MOST_TOKENS, _MOST_WORK = 8192, 1.2e12  # To calibrate on. The work is in multiply-adds.
_WRITTEN_LENGTH, _TOGETHER = 128, 64
_FEWEST_MEASURED, _MOST_MEASURED = 256, 2048  # Tokens.
_LONGEST_PIECE = 512
_COMMON_TOKENS = 4000  # A written text starts with one of the first so many, which tokenizers keep for common ones.


def _encoded(folder: Path) -> tuple[Text, Text]:
    """Returns the tokens that start every text, and those of our sample of prose."""
    tokenizer, prose = Tokenizer(folder), Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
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
    empty = {name: x for name, x in decoder.feeds([0], 0, {}).items() if name in decoder.presents}
    earlier = {decoder.presents[name]: x for name, x in empty.items()}
    feeds = [decoder.feeds([0], position, earlier) for position in range(length - 1)]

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


def _up_to(texts: Sequence[Text], tokens: int) -> list[Text]:
    return [text for text, start in zip(texts, np.cumsum([0, *map(len, texts)]), strict=False) if start < tokens]


@dataclass(frozen=True)
class Texts:
    calibration: Sequence[Text]
    measured: Sequence[Text]
    description: str  # Of the measured ones, for the report.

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
        with suppress(EngineError):
            markers, prose = auxiliary_process(_encoded, folder)
        if max(prose, default=0) >= language.vocabulary:
            markers, prose = [], []
        calibration, measured = split(given, len(given) // 4)
        description = "held-out prompts"
        if sum(map(len, measured)) < _FEWEST_MEASURED:
            piece = min(_LONGEST_PIECE, language.context_length)
            calibration, measured = given, [prose[at : at + piece] for at in range(0, len(prose) - 1, piece)]
            description = "English prose" if prose else "text that the model wrote"

        wanted = 0 if decoder.inputs.takes_one_token else int(min(_MOST_TOKENS, _MOST_WORK / weights))
        missing, spare = max(wanted - sum(map(len, calibration)), 0), 0 if measured else _FEWEST_MEASURED
        written = _written(reference, decoder, language, markers, missing + spare) if missing + spare else []
        measured = measured or _up_to(written[: max(len(written) // 2, 1)] if missing else written, spare)
        calibration = _up_to([*calibration, *written[len(measured) if spare else 0 :]], wanted)
        return cls(calibration, _up_to(measured, _MOST_MEASURED), description)
