"""Exports a Hugging Face model to ONNX with the user's transformers. An export that passed its check is kept."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.client.progress import Progress
from app.pytorch.checking import export_difference
from app.pytorch.python import python_with, run_exporter
from converters.diagnostics import Code, ConversionError, error
from converters.engines.caches import cache_folder

_EXPORTER = Path(__file__).with_name("in_transformers")
# The exporter's package is imported by its path, so that nothing else of this project gets onto the user's sys.path.
_RUN_MODULE = (
    "import runpy, sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
    f"runpy.run_module('{_EXPORTER.name}.' + sys.argv.pop(1), run_name='__main__')"
)
_IMPLIED_OPTIONS = "options.json"
_KEPT_SECONDS = 7 * 24 * 3600
_EXPORT_YOURSELF = "Upgrade transformers, or export the model to ONNX in another way and convert that."


@dataclass(frozen=True)
class Export:
    folder: Path

    @property
    def model(self) -> Path:
        """What the converter takes: the only ONNX file, or else the folder."""
        first, *others = self.folder.glob("*.onnx")
        return self.folder if others else first

    def with_implied(self, options: Mapping[str, Any], has_samples: bool) -> dict[str, Any]:
        """Adds `llm` for a generative model, and for any other the sizes that neither options nor samples give."""
        implied = json.loads((self.folder / _IMPLIED_OPTIONS).read_bytes())
        if "llm" in implied:
            return {**implied, **options}
        given = {key: dict(options.get(key, {})) for key in ("dims", "max_dims")}
        if has_samples or options.get("dynamic") or options.get("input_shapes"):
            return dict(options)
        named = {*given["dims"], *given["max_dims"]}
        added = {key: {dim: n for dim, n in sizes.items() if dim not in named} for key, sizes in implied.items()}
        return {**options, **{key: sizes | given[key] for key, sizes in added.items() if sizes}}


def _kept_exports() -> Path:
    if (folder := cache_folder("lowerdeck/exports")) is None:
        raise OSError("there is no writable folder to export the model into. Set XDG_CACHE_HOME to one.")
    return folder


def _remove_unused(exports: Path) -> None:
    for folder in exports.iterdir():
        with suppress(OSError):  # Another conversion may be removing it.
            if folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(folder)


def export_hugging_face(model: Path, progress: Progress, uses_cache: bool = True) -> Export:
    """Exports a folder, a GGUF file or a name on the hub. Raises ConversionError."""
    is_gguf = model.is_file() or model.suffix == ".gguf"
    packages = ["torch", "transformers", "onnx", *(["gguf", "accelerate"] if is_gguf else [])]
    python = python_with(packages, "A GGUF file" if is_gguf else "A Hugging Face model")
    run: list[str | Path] = [python, "-c", _RUN_MODULE, _EXPORTER.parent]

    progress("Finding the model", 0, 0)
    failure = f"{model} is neither on this machine nor to be had from the Hugging Face hub"
    hint = "Check the name. A private or gated model needs `hf auth login`."
    said = run_exporter([*run, "locate", model.absolute() if model.exists() else model], failure, hint)
    place, code = said.splitlines()[-1], [path.read_bytes() for path in sorted(_EXPORTER.glob("*.py"))]
    kept = _kept_exports() / hashlib.sha256(b"".join([place.encode(), *code])).hexdigest()[:32]
    if uses_cache and kept.is_dir():
        kept.touch()
        return Export(kept)

    _remove_unused(kept.parent)
    with tempfile.TemporaryDirectory(dir=kept.parent) as expected:
        (export := Path(expected, "export")).mkdir()
        progress("Exporting with transformers", 0, 0)
        run_exporter([*run, "export", place, export, expected], f"{model} can't be exported to ONNX", _EXPORT_YOURSELF)
        progress("Checking the export", 0, 0)
        if found := export_difference(export, Path(expected)):
            message = f"The export of {model} to ONNX does not compute what transformers does: {found}"
            hint = f"The fault lies before the conversion. {_EXPORT_YOURSELF}"
            raise ConversionError(error(Code.EXPORT_MISMATCH, message, hint))
        if not uses_cache:
            shutil.rmtree(kept, ignore_errors=True)
        try:
            export.rename(kept)
        except OSError:
            if not kept.is_dir():  # Otherwise another conversion has just made the same export.
                raise
    return Export(kept)
