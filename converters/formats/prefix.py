"""The C of a bundle is written with the prefix "model". This gives it another."""

import re

DEFAULT_PREFIX = "model"

_QUOTED = r'"(?:\\.|[^"\\\n])*"'
_STEM = r"(?:\b|(?<=\blib))model(?=_)|\bMODEL(?=_)"  # As in model_run, libmodel_skel.so and MODEL_OK.
_ALONE = r"\bmodel\b(?!\.[ch]\b)"  # The type, and the CMake target.


def _replaced(pattern: str, text: str, prefix: str) -> str:
    """Whatever else the pattern matches stays."""
    stems = {DEFAULT_PREFIX: prefix, DEFAULT_PREFIX.upper(): prefix.upper()}
    return re.sub(pattern, lambda match: stems.get(match[0], match[0]), text)


def prefixed_prose(text: str, prefix: str) -> str:
    """For a file's name too."""
    return _replaced(_STEM, text, prefix)


def prefixed_code(text: str, prefix: str) -> str:
    """C or CMake. What a comment quotes is a user's name for a tensor or a node."""

    def replace(match: re.Match[str]) -> str:
        if match["comment"]:
            return _replaced(f"{_QUOTED}|{_STEM}", match[0], prefix)
        return _replaced(_STEM if match["string"] else f"{_STEM}|{_ALONE}", match[0], prefix)

    if prefix == DEFAULT_PREFIX:
        return text
    return re.sub(rf"(?P<comment>/\*.*?\*/)|(?P<string>{_QUOTED})|[\w.]+", replace, text, flags=re.DOTALL)


def prefixed_guide(text: str, prefix: str) -> str:
    """Markdown."""
    parts = re.split(r"(```(?:c|cmake)\n.*?```)", text, flags=re.DOTALL)
    return "".join((prefixed_code if n % 2 else prefixed_prose)(part, prefix) for n, part in enumerate(parts))
