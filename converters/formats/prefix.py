"""Replaces the prefix "model", with which a bundle's C is written, by another."""

import re

DEFAULT_PREFIX = "model"

_QUOTED = r'"(?:\\.|[^"\\\n])*"'
_STEM = r"(?:\b|(?<=\blib))model(?=_)|\bMODEL(?=_)"  # Matches model_run, libmodel_skel.so and MODEL_OK.
_ALONE = r"\bmodel\b(?!\.[ch]\b)"  # Matches the type and the CMake target.


def _replaced(pattern: str, text: str, prefix: str) -> str:
    """Replaces the matches that are the default prefix. Any other match stays."""
    stems = {DEFAULT_PREFIX: prefix, DEFAULT_PREFIX.upper(): prefix.upper()}
    return re.sub(pattern, lambda match: stems.get(match[0], match[0]), text)


def prefixed_prose(text: str, prefix: str) -> str:
    """Replaces the prefix in prose or in a file name."""
    return _replaced(_STEM, text, prefix)


def prefixed_code(text: str, prefix: str) -> str:
    """Replaces the prefix in C or CMake. Quoted text in a comment stays, since it is a user's tensor or node name."""

    def replace(match: re.Match[str]) -> str:
        if match["comment"]:
            return _replaced(f"{_QUOTED}|{_STEM}", match[0], prefix)
        return _replaced(_STEM if match["string"] else f"{_STEM}|{_ALONE}", match[0], prefix)

    if prefix == DEFAULT_PREFIX:
        return text
    return re.sub(rf"(?P<comment>/\*.*?\*/)|(?P<string>{_QUOTED})|[\w.]+", replace, text, flags=re.DOTALL)


def prefixed_guide(text: str, prefix: str) -> str:
    """Replaces the prefix in Markdown, including its code blocks."""
    parts = re.split(r"(```(?:c|cmake)\n.*?```)", text, flags=re.DOTALL)
    return "".join((prefixed_code if n % 2 else prefixed_prose)(part, prefix) for n, part in enumerate(parts))
