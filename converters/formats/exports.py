"""Tells by their names which files of a folder make up one language model."""

import re
from collections.abc import Collection
from dataclasses import dataclass

# Optimum's names come first, and then onnxruntime-genai's. A suffix such as "_fp16" marks a variant of the same model.
_ENCODERS = "encoder_model", "encoder"
_EMBEDDERS = "embed_tokens", "embedding"
_DECODERS = "decoder_model_merged", "decoder_with_past_model", "decoder", "model"
_WITHOUT_PAST = "decoder_model"
_NAME = re.compile(
    rf"({'|'.join((*_DECODERS[:2], _WITHOUT_PAST, *_ENCODERS, *_EMBEDDERS, *_DECODERS[2:]))})(_\w+)?\.onnx"
)


@dataclass(frozen=True)
class LanguageFiles:
    decoder: str  # It takes the past keys and values.
    first_decoder: str | None = None  # It starts a sequence, and computes the keys and values for cross-attention.
    encoder: str | None = None
    embedder: str | None = None  # It turns token ids into the embeddings that the decoder takes.

    @property
    def names(self) -> list[str]:
        return [name for name in (self.decoder, self.first_decoder, self.encoder, self.embedder) if name]


def language_files(names: Collection[str], chosen: str | None = None) -> LanguageFiles | None:
    """Returns the parts of the language model among a folder's file names, or None if they name no decoder.

    `chosen` is any one of its files, and selects a variant. Without it, the variant is the one with no suffix.
    """
    if chosen and not (found := _NAME.fullmatch(chosen)):
        return None
    suffix = (found[2] if chosen and found else "") or ""

    def first_of(*stems: str) -> str | None:
        return next((name for stem in stems if (name := f"{stem}{suffix}.onnx") in names), None)

    is_decoder = chosen is not None and chosen.removesuffix(f"{suffix}.onnx") in _DECODERS
    if (decoder := chosen if is_decoder else first_of(*_DECODERS)) is None:
        return None
    if encoder := first_of(*_ENCODERS):
        is_split = decoder.startswith(_DECODERS[1])
        return LanguageFiles(decoder, first_of(_WITHOUT_PAST) if is_split else None, encoder)
    return LanguageFiles(decoder, embedder=first_of(*_EMBEDDERS))
