"""Turns users' names into folder names that are safe, and distinct on any file system.

A name keeps its folder when other names are added, removed or reordered, unless two names would collide.
"""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from app.text import stored_name

_LONGEST_BYTES = 100
_RESERVED = {"batch.json", "junit.xml", "summary.md", "summary.json", "summary.svg"}


def _short_hash(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]


def _folder(name: str) -> str:
    """Replaces punctuation with underscores, and appends a hash if the name loses more than that or is reserved."""
    name = unicodedata.normalize("NFC", name)
    whole = re.sub(r"[^\w.+=@-]+", "_", name)
    folder = whole.encode()[-_LONGEST_BYTES:].decode(errors="ignore")
    loses_more = folder != whole or not re.sub(r"\w", "", name).isascii()
    folder = folder.strip(".-") or "_"
    return f"{folder}-{_short_hash(name)}" if loses_more or folder.lower() in _RESERVED else folder


def folders_for(names: Sequence[str]) -> list[str]:
    wanted = {name: _folder(name) for name in names}
    claims = Counter(folder.casefold() for folder in wanted.values())
    folders, taken = list[str](), set[str]()
    for name in names:
        folder = stem = wanted[name] if claims[wanted[name].casefold()] == 1 else f"{wanted[name]}-{_short_hash(name)}"
        number = len(folders)
        while folder.casefold() in taken:  # The same name was given twice.
            number += 1
            folder = f"{stem}-{number}"
        taken.add(folder.casefold())
        folders.append(folder)
    return folders


def job_folders(model_names: Sequence[str], option_sets: Sequence[str]) -> Callable[[int, str, str], str]:
    """Returns a function from a model's number, a target and an option set to the folder of that job."""
    of_models = folders_for(list(map(stored_name, model_names)))
    of_sets = dict(zip(option_sets, folders_for(option_sets), strict=True))
    return lambda number, target, option_set: f"{of_models[number]}/{target}/{of_sets[option_set]}"
