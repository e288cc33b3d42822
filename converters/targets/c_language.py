"""Adds a language model's parts to a C bundle: its lines of model.h, an example, and the cost of each entry point."""

from collections.abc import Sequence
from string import Template

from converters.formats.artifacts import GENERATE_EXAMPLE
from converters.manifest import Manifest
from converters.manifest.language import EntryCost, LanguageModel
from converters.targets.c_bundle import SHARED_CODE


def language_lines(manifest: Manifest) -> str:
    """Returns a language model's lines of model.h. The manifest must already list the kernels."""
    if (language := manifest.language) is None:
        return ""
    sizes = {
        "CONTEXT_LENGTH": language.context_length,
        "PREFILL_CHUNK": language.prefill_chunk,
        "VOCABULARY": language.vocabulary,
    }
    stops = "".join(f" {token}," for token in _within_vocabulary(language))
    return "\n".join(
        [
            "\n",
            "/* A language model. One run takes `count` tokens, of which the first is at `position`, into its",
            " * cache, and gives the logits after the last. The entry point `decode` takes one token, more quickly. */",
            *(f"#define MODEL_{name} {size}" for name, size in sizes.items()),
            f"#define MODEL_STOP_TOKENS{stops} /* Those that end an answer, for an initializer. */",
        ]
    )


def _within_vocabulary(language: LanguageModel) -> Sequence[int]:
    return [token for token in language.stop_tokens if 0 <= token < language.vocabulary]


def example_files(manifest: Manifest, api: str, header: str) -> dict[str, str]:
    """Returns the example that generates text. `api` is the prefix of the functions that `header` declares."""
    template = Template((SHARED_CODE / f"{GENERATE_EXAMPLE}.in").read_text())
    return {GENERATE_EXAMPLE: template.substitute(api=api, header=header)} if manifest.language else {}


def note_entry_costs(manifest: Manifest) -> None:
    def total(figures: Sequence[int | None]) -> int | None:
        return None if None in figures else sum(filter(None, figures))

    for entry in dict.fromkeys(kernel.entry for kernel in manifest.kernels):
        if manifest.language and entry:
            own = [kernel for kernel in manifest.kernels if kernel.entry == entry]
            bytes_moved, packets = total([x.bytes_moved for x in own]), total([x.packets for x in own])
            manifest.language.entries[entry] = EntryCost(steps=len(own), bytes_moved=bytes_moved, packets=packets)
