"""Packs an ONNX model with its external weights and its tokenizer, so that all travel as one upload."""

import mmap
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from converters.diagnostics import ConversionError
from converters.formats.tokenizer import tokenizer_files


def _external_data_files(model: Path) -> list[str]:
    """Lists an ONNX model's external data files. A broken model has none here, and the server reports the fault."""
    with model.open("rb") as file:
        if file.read(1) != b"\x08":
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.find(b"\x0a\x08location\x12") < 0:  # Most models thus need no import of onnx, and no parse.
                return []
    from converters.formats.onnx.loading import parse_model, stored_tensors
    from converters.formats.onnx.tensors import WeightFiles, external_files, stays_in_folder

    try:
        locations = [x for x in external_files(stored_tensors(parse_model(WeightFiles(model)))) if isinstance(x, str)]
    except ConversionError:
        return []
    return sorted(name for name in locations if stays_in_folder(name) and (model.parent / name).is_file())


@contextmanager
def packed(model: Path, with_tokenizer: bool = False) -> Iterator[Path]:
    """Yields a tar of the model and its files, or the model if it needs none. The tar's bytes are reproducible."""
    others = {name: model.parent / name for name in _external_data_files(model)}
    if with_tokenizer and model.suffix.lower() == ".onnx":
        others |= {path.name: path for path in tokenizer_files(model.parent)}
    if not others:
        yield model
        return
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        with tarfile.open(fileobj=file, mode="w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
            for name, path in {f"{model.stem.lstrip('.')}.onnx": model, **others}.items():
                (info := tarfile.TarInfo(name)).size = path.stat().st_size
                with path.open("rb") as source:
                    archive.addfile(info, source)
        file.flush()
        yield Path(file.name)
