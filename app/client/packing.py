"""Packs a model with the files that belong to it, or a folder of samples, so that each travels as one upload."""

import mmap
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from converters.diagnostics import ConversionError
from converters.formats.exports import language_files_with
from converters.formats.members import files_in, models_in
from converters.formats.model_config import OPERATOR_FUNCTIONS, config_files, stays_in_folder
from converters.formats.recognition import MODEL_SUFFIXES
from converters.formats.sample_files import SUFFIXES, sample_files
from converters.formats.tokenizer import tokenizer_files

_EMPTY = Path("/dev/null")
_MOST_NAMES = 100
# In protobuf, an entry of a tensor's `external_data` starts with that field's tag and its length. Its key follows.
_EXTERNAL_DATA, _LOCATION = re.compile(rb"\x6a[\x80-\xff]?[\x00-\x7f]\Z"), b"\x0a\x08location\x12"


def _external_data_files(model: Path) -> list[str]:
    """Lists an ONNX model's external data files. It needs no parser, which the client's install lacks."""
    locations = set[str]()
    with model.open("rb") as file:
        if file.read(1) != b"\x08":
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            at = 0
            while (at := data.find(_LOCATION, at + 1)) > 0:
                start = at + len(_LOCATION)
                if _EXTERNAL_DATA.search(data[max(at - 3, 0) : at]) and len(size := data[start : start + 2]) == 2:
                    skipped, length = (1, size[0]) if size[0] < 128 else (2, size[0] - 128 + size[1] * 128)
                    locations.add(data[start + skipped : start + skipped + length].decode(errors="replace"))
    return sorted(name for name in locations if stays_in_folder(name) and (model.parent / name).is_file())


def _companions(model: Path, inputs: Path | None, option_sets: Iterable[Mapping[str, Any]]) -> list[Path]:
    """Returns the files beside the model that these jobs read."""
    folder, used = model.parent, {name for options in option_sets for name, value in options.items() if value}
    found = [folder / OPERATOR_FUNCTIONS] if (folder / OPERATOR_FUNCTIONS).is_file() else []
    has_raw_samples = inputs is not None and inputs.suffix.lower() != ".npz"
    if "llm" in used or has_raw_samples:
        found += tokenizer_files(folder, with_configs="llm" in used)
    return [*found, *config_files(folder)] if "preprocess" in used or has_raw_samples else found


def _parts(model: Path, option_sets: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the names of the other ONNX files of a language model, if one of these jobs reads them."""
    if not any(options.get("llm") for options in option_sets):
        return []
    files = language_files_with(model.name, [path.name for path in model.parent.glob("*.onnx")])
    return [name for name in files.names if name != model.name]


def _name_in_archive(model: Path) -> str:
    suffix = model.suffix.lower()
    return model.stem.lstrip(".") + (suffix if suffix in MODEL_SUFFIXES else ".onnx")


def _files_beside(model: Path, inputs: Path | None, option_sets: Sequence[Mapping[str, Any]]) -> dict[str, Path]:
    parts = _parts(model, option_sets)
    weights = [name for part in (model.name, *parts) for name in _external_data_files(model.with_name(part))]
    companions = _companions(model, inputs, option_sets) if model.suffix.lower() in MODEL_SUFFIXES else []
    return {name: model.parent / name for name in (*parts, *weights)} | {path.name: path for path in companions}


def _folder_files(folder: Path, inputs: Path | None, option_sets: Sequence[Mapping[str, Any]]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for options in option_sets:
        try:
            paths = models_in(folder, folder, options.get("archive_member"), MODEL_SUFFIXES, bool(options.get("llm")))
        except ConversionError:  # The server refuses that job for the same reason, and needs only names to do so.
            names = sorted(files_in(folder))
            models = [name for name in names if name.lower().endswith(MODEL_SUFFIXES)]
            files = dict.fromkeys((models or names)[:_MOST_NAMES], _EMPTY) | files
        else:
            for model in paths:
                own = {model.name: model, **_files_beside(model, inputs, [options])}
                files |= {(model.parent.relative_to(folder) / name).as_posix(): path for name, path in own.items()}
    return files


def model_files(model: Path, inputs: Path | None, option_sets: Sequence[Mapping[str, Any]]) -> dict[str, Path]:
    """Returns what these jobs read of a model's file or folder, by the name that each file has in an archive."""
    if model.is_dir():
        return _folder_files(model, inputs, option_sets)
    return {_name_in_archive(model): model, **_files_beside(model, inputs, option_sets)}


def member_option(model: Path, option_sets: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the option that tells the server which file the user named, if other ONNX files travel with it."""
    return {"archive_member": _name_in_archive(model)} if model.is_file() and _parts(model, option_sets) else {}


def input_files(inputs: Path) -> dict[str, Path]:
    """Returns the samples and their labels. A folder's other files stay on this machine."""
    if not inputs.is_dir():
        return {inputs.name: inputs}
    found = sample_files(inputs)
    files = {name: inputs / name for name in (*found.samples, *found.labels.values())}
    return files | dict.fromkeys(found.unread, _EMPTY)  # The server warns of these, and needs only names.


@contextmanager
def _as_tar(files: Mapping[str, Path]) -> Iterator[Path]:
    """The tar's bytes depend only on the names and the contents."""
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        with tarfile.open(fileobj=file, mode="w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
            for name, path in (files or {".empty": _EMPTY}).items():
                (info := tarfile.TarInfo(name)).size = path.stat().st_size
                with path.open("rb") as source:
                    archive.addfile(info, source)
        file.flush()
        yield Path(file.name)


@contextmanager
def packed_model(model: Path, inputs: Path | None, option_sets: Sequence[Mapping[str, Any]]) -> Iterator[Path]:
    files = model_files(model, inputs, option_sets)
    with _as_tar(files) if len(files) > 1 or model.is_dir() else nullcontext(model) as path:
        yield path


@contextmanager
def packed_inputs(inputs: Path) -> Iterator[Path]:
    """A single sample goes into a tar too, so that it keeps its name."""
    is_sample = any(inputs.suffix.lower() in own - {".npz"} for own in SUFFIXES.values())
    with _as_tar(input_files(inputs)) if inputs.is_dir() or is_sample else nullcontext(inputs) as path:
        yield path
