"""Adds a language model's parts to a C bundle: its lines of the headers, and the cost of each entry point."""

import math
from collections.abc import Sequence
from string import Template

from converters.manifest import Manifest
from converters.manifest.language import (
    COUNT,
    EMBEDDINGS,
    LOGITS,
    POSITION,
    PROMPT_END,
    SOURCE,
    SOURCE_LENGTH,
    TOKEN_IDS,
    EntryCost,
    LanguageModel,
)
from converters.targets.c_bundle import SHARED_CODE

_OWN_NAMES = TOKEN_IDS, POSITION, COUNT, PROMPT_END, EMBEDDINGS, SOURCE, SOURCE_LENGTH, LOGITS


def _constants(language: LanguageModel) -> dict[str, int | str | None]:
    constants: dict[str, int | str | None] = {
        "CONTEXT_LENGTH": language.context_length,
        "PREFILL_CHUNK": language.prefill_chunk,
        "VOCABULARY": language.vocabulary,
        "EMBEDDING_WIDTH": language.embedding_width,
        "TAKES_ONLY_EMBEDDINGS": None if language.takes_tokens else 1,
        "IS_RECURRENT": 1 if language.is_recurrent else None,
        "LONG_ROPE_AFTER": language.long_rope_after,
    }
    if encoder := language.encoder:
        constants |= {
            "SOURCE_TYPE": "int32_t" if encoder.kind == "tokens" else "float",
            "SOURCE_CAPACITY": math.prod(encoder.shape),
            "SOURCE_LEAST": math.prod(encoder.shape) if encoder.kind == "tensor" else 1,
            "SAMPLE_RATE": encoder.sample_rate,
            "START_TOKEN": encoder.start_token,
        }
    return constants


def language_lines(manifest: Manifest) -> str:
    """Returns a language model's lines of model.h."""
    if (language := manifest.language) is None:
        return ""
    constants = _constants(language)
    for side, infos in (("INPUT", manifest.inputs), ("OUTPUT", manifest.outputs)):
        constants |= {f"{x.name.upper()}_{side}": number for number, x in enumerate(infos) if x.name in _OWN_NAMES}
    stops = "".join(f" {token}," for token in language.stop_tokens if 0 <= token < language.vocabulary)
    return "\n".join(
        [
            "\n",
            "/* A language model. One run takes `count` tokens, of which the first is at `position`, into its",
            " * cache, and gives the logits after the last. The entry point `decode` takes one token, more quickly. */",
            *(f"#define MODEL_{name} {value}" for name, value in constants.items() if value is not None),
            f"#define MODEL_STOP_TOKENS{stops} /* Those that end an answer, for an initializer. */",
        ]
    )


def language_declarations(manifest: Manifest, api: str) -> str:
    """Declares a language model's functions, whose names start with `api`."""
    template = Template((SHARED_CODE / "language_api.h.in").read_text())
    return template.substitute(api=api) + "\n" if manifest.language else ""


def note_entry_costs(manifest: Manifest) -> None:
    def total(figures: Sequence[int | None]) -> int | None:
        return None if None in figures else sum(filter(None, figures))

    for entry in dict.fromkeys(kernel.entry for kernel in manifest.kernels):
        if manifest.language and entry:
            own = [kernel for kernel in manifest.kernels if kernel.entry == entry]
            bytes_moved, packets = total([x.bytes_moved for x in own]), total([x.packets for x in own])
            manifest.language.entries[entry] = EntryCost(steps=len(own), bytes_moved=bytes_moved, packets=packets)
