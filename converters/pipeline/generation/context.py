"""A loaded language model, and the tokens that it has taken in. c/language.h does the same in C."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from numbers import Integral
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.engines.bundle import Session
from converters.engines.language import calls_for, encoding
from converters.importers.samples.given import invalid
from converters.ir import Array
from converters.ir.types import F32
from converters.manifest.language import GIVEN_EMBEDDING, LOGITS, LanguageModel
from converters.targets.bundles import open_bundle, read_manifest


def language_of(folder: Path) -> LanguageModel:
    if (language := read_manifest(folder).language) is None:
        message = f"The bundle in {folder} is not a language model."
        raise ConversionError(error(Code.NOT_A_DECODER, message, "Convert the model with --option llm=true."))
    return language


def _token_ids(given: Sequence[int], vocabulary: int, may_be_embeddings: bool = False) -> list[int]:
    if not len(given):
        raise invalid("The prompt has no tokens.")
    for token in given:
        if not isinstance(token, Integral) or not (GIVEN_EMBEDDING if may_be_embeddings else 0) <= token < vocabulary:
            message = f"{token!r} is not a token id: the vocabulary has 0 to {vocabulary - 1}."
            raise invalid(message, "Give one flat list, from the model's own tokenizer.")
    return list(map(int, given))


class Context:
    """A language model's context. Its methods raise ConversionError for bad arguments, and then change nothing."""

    def __init__(self, language: LanguageModel, call: Session) -> None:
        self.language, self._call = language, call
        self.tokens: list[int] = []
        self._embeddings: dict[int, Array] = {}  # By position, since they may have to be taken in again.
        self._taken = 0  # How many of the tokens the state on the device stands for.
        self._is_long = self._is_encoded = False

    def encode(self, source: Sequence[int] | Array) -> None:
        """Runs the encoder on token ids, audio samples or a tensor, and empties the context."""
        if (encoder := self.language.encoder) is None:
            raise invalid("The model has no encoder, so it takes no source.")
        if encoder.kind == "tokens":
            array = np.array(_token_ids(list(source), self.language.vocabulary))
        elif (array := np.asarray(source)).dtype.kind != "f" or not np.isfinite(array).all():
            raise invalid("The source must be finite floats.")
        if encoder.kind == "tensor":
            if array.squeeze().shape != tuple(size for size in encoder.shape if size != 1):
                raise invalid(f"The source has the shape {list(array.shape)}, and the encoder takes {encoder.shape}.")
            array = array.reshape(encoder.shape)
        elif array.ndim != 1:
            raise invalid(f"The source has the shape {list(array.shape)}.", "Give one channel, as a flat array.")
        elif len(array) > encoder.shape[0]:
            unit = "tokens" if encoder.kind == "tokens" else "samples"
            message = f"The source has {len(array):,} {unit}, and the encoder takes {encoder.shape[0]:,}."
            raise invalid(message, "Give it in parts.")
        self.rewind(0)
        self._call(*encoding(array, encoder))
        self._is_encoded = True

    def rewind(self, length: int) -> None:
        """Keeps the first tokens. A model with recurrent state takes them in again at the next `prefill`."""
        if not 0 <= length <= len(self.tokens):
            raise invalid(f"The context has {len(self.tokens):,} tokens, so it can't be rewound to {length:,}.")
        if length < self._taken:
            self._taken = 0 if self.language.is_recurrent else length
        del self.tokens[length:]
        self._embeddings = {position: row for position, row in self._embeddings.items() if position < length}

    def prefill(self, token_ids: Sequence[int], embeddings: Array | None = None) -> Array:
        """Appends tokens, and returns the logits after the last. `embeddings` has a row for each token that is -1."""
        language, length = self.language, len(self.tokens)
        tokens = self._checked(token_ids, length)
        given = self._by_position(tokens, embeddings)
        tokens, rows = self.tokens + tokens, self._embeddings | given
        is_long = len(tokens) > (language.long_rope_after or len(tokens))
        start, self._taken = self._taken if is_long == self._is_long else 0, 0
        dense = None
        if rows:
            unused = np.zeros(language.embedding_width or 0, F32)
            dense = np.array([rows.get(position, unused) for position in range(start, len(tokens))])
        *_, outputs = starmap(self._call, calls_for(tokens[start:], start, language, dense))
        self.tokens, self._embeddings, self._taken, self._is_long = tokens, rows, len(tokens), is_long
        return outputs[LOGITS]

    def start(self, prompt: Sequence[int], embeddings: Array | None = None) -> Array:
        """Makes `prompt` the whole context, and returns the logits after it. Only its new tokens are computed."""
        tokens, kept = self._checked(prompt, 0), 0
        self._by_position(tokens, embeddings)
        while kept < min(len(tokens) - 1, len(self.tokens)) and self.tokens[kept] == tokens[kept] != GIVEN_EMBEDDING:
            kept += 1
        self.rewind(kept)
        return self.prefill(tokens[kept:], embeddings)

    def _checked(self, token_ids: Sequence[int], position: int) -> list[int]:
        language = self.language
        if language.encoder and not self._is_encoded:
            raise invalid("The model has an encoder, which has been given no source.")
        tokens = _token_ids(token_ids, language.vocabulary, may_be_embeddings=bool(language.embedding_width))
        if not language.takes_tokens and max(tokens) >= 0:
            hint = "Give each token as -1, with its embedding, to the `prefill` of converters.context."
            raise invalid("The model has no embedding table, so it takes no token ids.", hint)
        if (length := position + len(tokens)) > language.context_length:
            message = f"The prompt has {length:,} tokens, and the context holds {language.context_length:,}."
            raise invalid(message, 'Shorten it, or convert the model with a larger "context_length".')
        return tokens

    def _by_position(self, tokens: Sequence[int], embeddings: Array | None) -> dict[int, Array]:
        positions = [len(self.tokens) + n for n, token in enumerate(tokens) if token == GIVEN_EMBEDDING]
        if embeddings is None and not positions:
            return {}
        if not (width := self.language.embedding_width):
            raise invalid("The model takes no embeddings.")
        if (rows := np.array(() if embeddings is None else embeddings, F32)).shape != (len(positions), width):
            message = f"The embeddings have the shape {list(rows.shape)}, and {[len(positions), width]} is needed."
            raise invalid(message, "Give one row for each token that is -1.")
        return dict(zip(positions, rows, strict=True))


@contextmanager
def open_context(folder: Path) -> Iterator[Context]:
    language = language_of(folder)
    with open_bundle(folder).session() as call:
        yield Context(language, call)
