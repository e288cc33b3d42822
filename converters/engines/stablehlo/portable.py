"""Serializes StableHLO's portable artifacts. These run in a helper process, and need only jaxlib's smallest library."""

from pathlib import Path
from typing import Any


def _bindings() -> Any:
    from jaxlib.mlir._mlir_libs import _stablehlo  # Without the classes of its ops, which load slowly.

    return _stablehlo


def bindings_version() -> str:
    return str(_bindings().get_current_version())


def why_unwritable(version: str) -> str | None:
    oldest, newest = _bindings().get_minimum_version(), bindings_version()
    low, wanted, high = (tuple(map(int, text.split("."))) for text in (oldest, version, newest))
    if not low <= wanted <= high:
        return f"{version} is outside {oldest} to {newest}, the versions that can be written"
    try:
        serialize(b"module {}", version)
    except ValueError:
        return f"{version} is not a version of StableHLO"
    return None


def serialize(text: bytes, version: str) -> bytes:
    return bytes(_bindings().serialize_portable_artifact_str(text, version))


def check_same_program(text: Path, portable: Path, version: str) -> None:
    """Checks that the text serializes to the portable artifact, so that running one verifies both."""
    if serialize(text.read_bytes(), version) != portable.read_bytes():
        raise ValueError(f"{portable.name} and {text.name} hold different programs")
