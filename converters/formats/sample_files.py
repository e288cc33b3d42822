"""Finds the samples in a folder by their names."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Kind = Literal["image", "sound", "array", "text"]
CLASS_NAMES, LABELS = "labels.txt", "labels.npy"

# The first kind that a folder has is its samples. A data set of images also has text files, which describe them.
SUFFIXES: dict[Kind, set[str]] = {
    "image": {".jpg", ".jpeg", ".png", ".heic", ".heif", ".avif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm"},
    "sound": {".wav"},
    "array": {".npy", ".npz"},
    "text": {".txt"},
}
_UNREAD_MEDIA = {".dng", ".cr2", ".nef", ".arw", ".jxl", ".mp3", ".m4a", ".flac", ".ogg", ".opus", ".aac"}


@dataclass(frozen=True)
class SampleFiles:
    kind: Kind | None
    samples: list[str]  # Paths within the folder, sorted.
    labels: dict[str, str]  # The path of CLASS_NAMES and of LABELS, where the folder has them.
    unread: list[str]  # Photographs and recordings in formats that are not read.


def _files_in(folder: Path) -> Iterator[Path]:
    """Yields the visible files. It follows links, and leaves out the bundles that were written there."""
    seen = set[Path]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen or (seen and {"report.json", "ir"} <= {*names, *folders}):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name).relative_to(folder) for name in names if not name.startswith("."))


def _natural_order(path: Path) -> list[list[str | int]]:
    """Compares runs of digits as numbers, so that img2 comes before img10."""
    return [[int(x) if n % 2 else x for n, x in enumerate(re.split("([0-9]+)", part))] for part in path.parts]


def sample_files(folder: Path) -> SampleFiles:
    paths = sorted(_files_in(folder), key=lambda path: (_natural_order(path), path))
    deepest_first = sorted(paths, key=lambda path: -len(path.parts))
    labels = {x.name.lower(): x.as_posix() for x in deepest_first if x.name.lower() in (CLASS_NAMES, LABELS)}
    unread = [x.as_posix() for x in paths if x.suffix.lower() in _UNREAD_MEDIA]
    for kind, suffixes in SUFFIXES.items():
        if found := [x.as_posix() for x in paths if x.suffix.lower() in suffixes and x.name.lower() not in labels]:
            return SampleFiles(kind, found, labels, unread)
    return SampleFiles(None, [], labels, unread)
