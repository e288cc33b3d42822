"""Finds the class of each sample from the name of its folder."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from converters.diagnostics import first_few


class NoLabels(Exception):
    """The folders are no classes. The message says why."""


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _synonyms(number: int, name: str) -> list[str]:
    return re.split(r",|(?<=^n\d{8}) ", re.sub(rf"^{number}[ :\t]+", "", name.strip()))  # A line may have its number.


def _numbers_by_name(names: Sequence[str]) -> dict[str, int]:
    """A class also goes by each of its synonyms and by its WordNet id, as in "n01440764 tench, Tinca tinca"."""
    pairs = {(_key(part), number) for number, name in enumerate(names) for part in _synonyms(number, name)}
    uses = Counter(key for key, _ in pairs)
    return {key: number for key, number in pairs if uses[key] == 1} | {_key(x): n for n, x in enumerate(names)}


def classes_of(
    folders: Sequence[str], class_names: Sequence[str], classes: int, are_listed: bool
) -> tuple[list[int], str]:
    """Returns the class of each folder, and how they were found. Raises NoLabels.

    `are_listed` says that the names came with the samples, so the folders are not meant to count in any other order.
    """
    distinct, known = sorted(set(folders)), _numbers_by_name(class_names) if len(class_names) == classes else {}
    if "" in distinct:
        raise NoLabels("some samples lie in no folder")
    if not (unknown := [name for name in distinct if _key(name) not in known]):
        return [known[_key(name)] for name in folders], "the folders' names"
    numbers = {name: int(found[1]) for name in distinct if (found := re.fullmatch(r"([0-9]+)([ _-].*)?", name))}
    if len(numbers) == len(distinct) > 1 and max(numbers.values()) < classes:
        return [numbers[name] for name in folders], "the folders' numbers"
    if len(distinct) == classes and len(unknown) == classes and not are_listed:
        return [distinct.index(name) for name in folders], "the folders' alphabetical order"
    if known:
        raise NoLabels(f"the model has no class {first_few([f'{name!r}' for name in unknown])}")
    if class_names:
        raise NoLabels(f"there are {len(class_names):,} names for the model's {classes:,} classes")
    raise NoLabels(f"the {len(distinct):,} folders are not the model's {classes:,} classes, nor their numbers")
