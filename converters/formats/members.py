"""Chooses the model among the files of a folder or an archive."""

import os
import posixpath
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from converters.diagnostics import Code, ConversionError, error
from converters.formats.archives import unpack_archive
from converters.formats.exports import entry_files, language_files
from converters.formats.recognition import foreign_files, names_in_zip
from converters.manifest import MANIFEST_NAME
from converters.options import suggestion
from converters.report import REPORT_NAME

_FOLDER = "folder"


def models_in(path: Path, folder: Path, wanted: str | None, suffixes: Collection[str], llm: bool = False) -> list[Path]:
    """Returns the model in a folder, or in an archive that it unpacks into `folder`, or else `path` itself.

    Of a model with several files, that is one for each entry point, or with `llm` only the decoder's.
    """
    if path.is_dir():
        kind, names, folder = _FOLDER, list(files_in(path)), path
    else:
        if foreign_files(listed := names_in_zip(path)):  # Qualcomm's containers are zips whose checksums are wrong.
            _choose(listed, wanted, suffixes, "zip", llm)
        if (unpacked := unpack_archive(path, folder)) is None:
            return [path]
        kind, names = unpacked
    return [folder / name for name in _choose(names, wanted, suffixes, kind, llm)]


def files_in(folder: Path) -> Iterator[str]:
    """Yields the names of a folder's files, without hidden folders and the bundles that were made in it."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if Path(parent) != folder and {MANIFEST_NAME, REPORT_NAME} <= set(files):
            folders.clear()
        else:
            yield from (Path(parent, name).relative_to(folder).as_posix() for name in files)


def _decoders(models: Sequence[str], chosen: str | None = None) -> Iterator[str]:
    """Yields the decoder of each folder that has one, or of the language model to which `chosen` belongs."""
    for parent in dict.fromkeys(map(posixpath.dirname, [chosen] if chosen else models)):
        siblings = [posixpath.basename(name) for name in models if posixpath.dirname(name) == parent]
        if files := language_files(siblings, chosen and posixpath.basename(chosen)):
            yield posixpath.join(parent, files.decoder)


def _choose(names: Sequence[str], wanted: str | None, suffixes: Collection[str], kind: str, llm: bool) -> list[str]:
    what = kind if kind == _FOLDER else "archive"
    visible = sorted(name for name in names if not any(part.startswith(".") for part in name.split("/")))
    models = chosen = [name for name in visible or names if PurePosixPath(name).suffix.lower() in suffixes]
    if wanted and "," in wanted and not llm and not any(name.endswith(wanted) for name in names):
        return list(dict.fromkeys(x for one in wanted.split(",") for x in _choose(names, one, suffixes, kind, llm)))
    if wanted is not None:
        wanted = posixpath.normpath(wanted.replace("\\", "/"))
        chosen = [name for name in names if name == wanted] or [x for x in names if x.endswith(f"/{wanted}")]
        if not chosen:
            message = f'Option "archive_member": the {what} has no "{wanted}".'
            raise ConversionError(error(Code.INVALID_OPTION, message, suggestion(wanted, models[:20])))
    if llm and (wanted is None or len(chosen) == 1):
        chosen = list(_decoders(models, wanted and chosen[0])) or chosen
    if len(chosen) == 1:
        return chosen
    if wanted is None and not llm and (parts := entry_files(chosen)):
        return parts
    if chosen:
        message = f"The {what} holds {len(chosen)} models: {', '.join(chosen[:20])}."
        hint = f'Choose one with the option "archive_member", such as --option archive_member={chosen[0]}.'
        hint += "" if llm else " A list of them, with commas, becomes the entry points of one bundle."
        raise ConversionError(error(Code.AMBIGUOUS_ARCHIVE, message, hint))
    if foreign := foreign_files(names):
        message = f"The {kind if kind == _FOLDER else 'file'} is {foreign[0]}."
        raise ConversionError(error(Code.UNSUPPORTED_FORMAT, message, foreign[1]))
    message = f"The {kind if kind == _FOLDER else f'{kind} archive'} holds no {', '.join(sorted(suffixes))} file. "
    message += f"It has: {', '.join(visible[:10]) or 'nothing'}."
    hint = 'Export the model as ONNX. If it is there under another name, give that as the option "archive_member".'
    raise ConversionError(error(Code.UNSUPPORTED_FORMAT, message, hint))
