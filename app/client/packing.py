"""Packs a model with the files that belong to it, or a folder of samples, so that each travels as one upload."""

import mmap
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from converters.formats.model_config import OPERATOR_FUNCTIONS, config_files, stays_in_folder
from converters.formats.sample_files import SUFFIXES, sample_files
from converters.formats.tokenizer import tokenizer_files

_PLAIN_MODELS = {".onnx", ".tflite", ".lite", ".mlir", ".mlirbc", ".stablehlo", ".tosa"}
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


def model_files(model: Path, inputs: Path | None, option_sets: Iterable[Mapping[str, Any]]) -> dict[str, Path]:
    """Returns the model and all that goes with it, by the name that each has in an archive."""
    suffix = model.suffix.lower()
    others = {name: model.parent / name for name in _external_data_files(model)}
    others |= {path.name: path for path in _companions(model, inputs, option_sets) if suffix in _PLAIN_MODELS}
    return {model.stem.lstrip(".") + (suffix if suffix in _PLAIN_MODELS else ".onnx"): model, **others}


def input_files(inputs: Path) -> dict[str, Path]:
    """Returns the samples and their labels. A folder's other files stay on this machine."""
    if not inputs.is_dir():
        return {inputs.name: inputs}
    found = sample_files(inputs)
    files = {name: inputs / name for name in (*found.samples, *found.labels.values())}
    return files | dict.fromkeys(found.unread, Path("/dev/null"))  # The server warns of these, and needs only names.


@contextmanager
def _as_tar(files: Mapping[str, Path]) -> Iterator[Path]:
    """The tar's bytes depend only on the names and the contents."""
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        with tarfile.open(fileobj=file, mode="w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
            for name, path in (files or {".empty": Path("/dev/null")}).items():
                (info := tarfile.TarInfo(name)).size = path.stat().st_size
                with path.open("rb") as source:
                    archive.addfile(info, source)
        file.flush()
        yield Path(file.name)


@contextmanager
def packed_model(model: Path, inputs: Path | None, option_sets: Iterable[Mapping[str, Any]]) -> Iterator[Path]:
    files = model_files(model, inputs, option_sets)
    with _as_tar(files) if len(files) > 1 else nullcontext(model) as path:
        yield path


@contextmanager
def packed_inputs(inputs: Path) -> Iterator[Path]:
    """A single sample goes into a tar too, so that it keeps its name."""
    is_sample = any(inputs.suffix.lower() in own - {".npz"} for own in SUFFIXES.values())
    with _as_tar(input_files(inputs)) if inputs.is_dir() or is_sample else nullcontext(inputs) as path:
        yield path
