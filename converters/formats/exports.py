"""Tells by their names which files of a folder make up one model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

# Optimum's names come first, and then onnxruntime-genai's. A suffix such as "_fp16" marks a variant of the same model.
_ENCODERS = "encoder_model", "encoder"
_EMBEDDERS = "embed_tokens", "embedding"
_DECODERS = "decoder_model_merged", "decoder_with_past_model", "decoder", "model"
_WITHOUT_PAST = "decoder_model"
_NAME = re.compile(
    rf"({'|'.join((*_DECODERS[:2], _WITHOUT_PAST, *_ENCODERS, *_EMBEDDERS, *_DECODERS[2:]))})(_\w+)?\.onnx"
)

# The words with which tools mark a copy of a model in another precision, or an optimized one.
_VARIANT = re.compile(
    r"[._-](b?f(p|loat)?(16|32)|u?int\d+|q\d\w*|w\d(a\d+)?|bnb4|qdq|quant[a-z]*|opt(imized)?|o\d|sim(plified)?|op\d+"
    r"|half|merged|dynamic|static|v\d+)(?![a-z0-9])"
)
_MOST_PARTS = 16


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


def language_files_with(chosen: str, names: Collection[str]) -> LanguageFiles:
    """Returns the files that are read when a user names one. A whole model is read alone, whatever lies beside it."""
    files = language_files(names, chosen)
    return files if files and (files.encoder or files.decoder == chosen) else LanguageFiles(chosen)


def entry_files(names: Sequence[str]) -> list[str] | None:
    """Returns the files that are the parts of one model, or None if any of them may be a variant of another.

    Parts lie in one folder and have one format. Optimum's merged decoder only repeats the two beside it.
    """
    paths = [PurePosixPath(name) for name in names]
    if {_WITHOUT_PAST, _DECODERS[1]} <= {path.stem for path in paths}:
        paths = [path for path in paths if path.stem != _DECODERS[0]]
    if len({(path.parent, path.suffix) for path in paths}) != 1 or len(paths) > _MOST_PARTS:
        return None
    models = {_VARIANT.sub("", path.stem.lower()) for path in paths}
    is_extended = any(re.match(rf"{re.escape(a)}[._-](?!with_past)", b) for a in models for b in models)
    return list(map(str, paths)) if len(models) == len(paths) and not is_extended else None
