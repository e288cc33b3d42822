"""Reads samples: an .npz file, or images, sounds, texts or arrays in a folder, in an archive or alone."""

import itertools
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, error, first_few, warning
from converters.engines.reference import Arrays
from converters.formats.archives import unpack_archive
from converters.formats.npz import load_array, load_arrays
from converters.formats.recognition import head_of
from converters.formats.sample_files import CLASS_NAMES, LABELS, SUFFIXES, SampleFiles, sample_files
from converters.importers.decoder_inputs import SOURCE_INPUTS
from converters.importers.samples.given import GivenSamples, Interface, UnreadableSample, invalid
from converters.importers.samples.stored import StoredSample
from converters.ir import Array

Samples = Path | Mapping[str, Array] | None

_LABELS_ARRAY = "labels"
_MOST_NAMED = 10
_FILES_AT_A_TIME = 16


def read_samples(inputs: Path | Mapping[str, Array], interface: Interface, scratch: Path) -> GivenSamples:
    """Reads the samples. Those from single files are kept in `scratch`. Raises ConversionError."""
    if interface.takes_prompts and (encoded := [x for x in interface.inputs if x.name in SOURCE_INPUTS.values()]):
        interface = replace(interface, inputs=encoded)  # The samples of an encoder-decoder are what its encoder takes.
    if isinstance(inputs, Path) and (folder := _folder_of(inputs, interface, scratch / "samples")):
        return _read_folder(folder, interface, scratch)
    arrays = dict(load_arrays(inputs) if isinstance(inputs, Path) else inputs)
    is_input = any(one.name == _LABELS_ARRAY for one in interface.inputs)
    labels = None if is_input else arrays.pop(_LABELS_ARRAY, None)
    return GivenSamples(stacked=arrays, labels=None if labels is None else _checked_labels(np.asarray(labels)))


def _checked_labels(labels: Array) -> Array:
    if labels.dtype.kind not in "iub":
        raise invalid(f"The labels are {labels.dtype} values.", "Give the number of each sample's class, from 0.")
    return labels.reshape(-1).astype(np.int64)


def _is_npz(path: Path, interface: Interface) -> bool:
    """True for a zip of arrays that are named for inputs, or are meant to be. In another, each array is a sample."""
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if len(names) < len(archive.namelist()):
            return False
        are_named = any(re.fullmatch(r"arr_\d+", name) or name in (x.name for x in interface.inputs) for name in names)
        return are_named or len(interface.inputs) != 1 or len({*names} - {_LABELS_ARRAY}) < 2
    return head_of(path).startswith(b"PK")


def _suffix_by_content(path: Path, interface: Interface) -> str | None:
    """An upload has no name."""
    from converters.importers.samples.images import is_image

    head = head_of(path)
    if head.startswith(b"\x93NUMPY") or head[8:12] == b"WAVE":
        return ".wav" if head[8:12] == b"WAVE" else ".npy"
    takes_tokens = any(one.dtype.kind == "i" and one.dtype.itemsize >= 4 for one in interface.inputs)
    return ".png" if is_image(path) else ".txt" if head and (takes_tokens or interface.takes_prompts) else None


def _folder_of(path: Path, interface: Interface, folder: Path) -> Path | None:
    """Returns a folder with the samples, or None if they are to be read as an .npz file."""
    if path.is_dir():
        return path
    if not path.is_file() or _is_npz(path, interface):
        return None
    folder.mkdir()
    if unpack_archive(path, folder) is None:
        if (suffix := _suffix_by_content(path, interface)) is None:
            return None
        is_named = any(suffix in own and path.suffix.lower() in own for own in SUFFIXES.values())
        shutil.copyfile(path, folder / (path.name if is_named else f"sample{suffix}"))
    return folder


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise invalid(f'"{path.name}" is not UTF-8 text.', "Save it in that encoding.") from None


def _shown(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _class_folders(names: Sequence[str]) -> list[str]:
    folders = [_shown(Path(name).parent.name) for name in names]
    return folders if any(folders) else []


def _array_loader(path: Path, interface: Interface) -> Callable[[], dict[str, Array]]:
    """An .npz file names its arrays. An .npy file needs a model with one input, which is checked before it is read."""
    if path.suffix.lower() == ".npz":
        return lambda: dict(load_arrays(path))
    name = interface.only_input(interface.inputs, "The .npy files").name
    return lambda: {name: load_array(path)}


def _array_reader(interface: Interface) -> Callable[[Path], dict[str, Array]]:
    ranks = {one.name: len(one.dims) for one in interface.inputs if one.dims}

    def read(path: Path) -> dict[str, Array]:
        load = _array_loader(path, interface)
        try:
            arrays = load()
        except ConversionError as failure:
            raise UnreadableSample(failure.diagnostics[0].message) from None
        return {name: x[None] if x.ndim + 1 == ranks.get(name) else x for name, x in arrays.items()}

    return read


def _rows_of(read: Callable[[Path], Arrays], folder: Path, names: Sequence[str]) -> Iterator[Arrays]:
    """Reads the files on all cores. Raises a ConversionError that names those that can't be used."""

    def attempt(name: str) -> Arrays | str:
        try:
            return read(folder / name)
        except (UnreadableSample, OSError) as failure:
            return f'The sample "{_shown(name)}" can\'t be read: {str(failure).rstrip(".")}.'

    failures = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        for start in range(0, len(names), _FILES_AT_A_TIME):
            for row in threads.map(attempt, names[start : start + _FILES_AT_A_TIME]):
                if isinstance(row, str):
                    failures.append(error(Code.INVALID_INPUTS, row, "Remove it, or save it again."))
                elif not failures:
                    yield row
            if len(failures) >= _MOST_NAMED:
                break
    if failures:
        raise ConversionError(*failures[:_MOST_NAMED])


def _batch_of(row: Arrays, interface: Interface) -> int:
    """Returns the model's batch, if the row is a batch of one."""
    for one in interface.inputs:
        dims, shape = one.dims or (), np.shape(row.get(one.name, ()))
        if len(dims) == len(shape) > 1 and shape[0] == 1 and isinstance(dims[0], int):
            return max(dims[0], 1)
    return 1


def _in_batches(rows: Iterable[Arrays], interface: Interface, given: GivenSamples) -> Iterator[Arrays]:
    remaining, shapes = iter(rows), None
    for first in remaining:
        given.batch = size = _batch_of(first, interface)
        batch, shapes = (
            [first, *itertools.islice(remaining, size - 1)],
            shapes or {k: x.shape for k, x in first.items()},
        )
        for row in batch:
            if (own := {name: x.shape for name, x in row.items()}) != shapes:
                message = f"The samples differ in their names or shapes: {shapes} and {own}."
                raise invalid(message, f"Give them all one shape. The model takes {interface.listing}.")
        yield first if size == 1 else {k: np.vstack([batch[n % len(batch)][k] for n in range(size)]) for k in first}


def _read_rows(folder: Path, files: SampleFiles, interface: Interface, given: GivenSamples) -> Iterable[Arrays]:
    paths = [folder / name for name in files.samples]
    if files.kind == "text":
        from converters.importers.samples.texts import encoded

        contents = [_text_of(path) for path in paths]
        texts, given.are_texts = [content.strip() for content in contents], True
        if len(texts) == 1:
            lines = {n: line.strip() for n, line in enumerate(contents[0].split("\n"), 1) if line.strip()}
            texts, given.names, given.folders = [*lines.values()], [f"{given.names[0]}:{n}" for n in lines], []
        if not (texts and all(texts)):
            empty = given.names[texts.index("")] if texts else _shown(files.samples[0])
            raise invalid(f'The sample "{empty}" is empty.', "Remove it.")
        return encoded(texts, interface)
    if files.kind == "image":
        from converters.importers.samples.images import image_reader

        read, given.pictures = image_reader(interface), paths
    elif files.kind == "sound":
        from converters.importers.samples.sounds import sound_reader

        read, given.preprocess = sound_reader(interface, paths)
    else:
        read = _array_reader(interface)
    return _rows_of(read, folder, files.samples)


def _read_folder(folder: Path, interface: Interface, scratch: Path) -> GivenSamples:
    files = sample_files(folder)
    unread = first_few([f'"{_shown(name)}"' for name in files.unread])
    if files.kind is None:
        hint = f"Save {unread} as JPEG or WAV." if unread else "Samples are images, WAV, .txt, .npy or .npz files."
        raise invalid("The folder or archive holds no samples.", hint)
    if files.kind == "array" and len(files.samples) == 1:  # It may stack any number of samples.
        load = _array_loader(folder / files.samples[0], interface)
        given = read_samples(load(), interface, scratch)
    else:
        given = GivenSamples(names=list(map(_shown, files.samples)), folders=_class_folders(files.samples))
        rows = _read_rows(folder, files, interface, given)
        batches = rows if interface.takes_prompts else _in_batches(rows, interface, given)
        given.samples = [StoredSample.of(x, scratch / f"sample-{number}") for number, x in enumerate(batches)]
    if LABELS in files.labels:
        given.labels = _checked_labels(load_array(folder / files.labels[LABELS]))
    if CLASS_NAMES in files.labels:
        given.class_names = _text_of(folder / files.labels[CLASS_NAMES]).rstrip().split("\n")
    if unread:
        message = f"These samples are in a format that is not read: {unread}."
        given.notes.append(warning(Code.SAMPLES_SKIPPED, message, "Save them as JPEG or WAV."))
    return given
