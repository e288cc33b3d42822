"""Exports a .pt2 file to ONNX with the user's PyTorch, and checks the export against PyTorch's results."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.formats.artifacts import EXPORTED_MODEL
from converters.formats.npz import load_arrays
from converters.pipeline.comparing import differences_from

PYTHON_VARIABLE = "LOWERDECK_TORCH_PYTHON"

_EXPORTER = Path(__file__).with_name("exporter.py")
_HAS_PYTORCH = "import importlib.util as u; raise SystemExit(not all(map(u.find_spec, ('torch', 'onnxscript'))))"
_EXPORT_YOURSELF = "Export the model with torch.onnx.export yourself, and convert that."


def _python_with_pytorch() -> str:
    chosen = os.environ.get(PYTHON_VARIABLE)
    for python in filter(None, map(shutil.which, [chosen] if chosen else [sys.executable, "python", "python3"])):
        if subprocess.run([python, "-c", _HAS_PYTORCH], capture_output=True, check=False).returncode == 0:
            return python
    message = (
        f"A .pt2 file needs the packages torch and onnxscript, and {chosen or 'the Python on the PATH'} lacks one."
    )
    hint = f"Run `pip install onnxscript` in PyTorch's environment. Activate that, or set {PYTHON_VARIABLE}."
    raise ConversionError(error(Code.MISSING_EXTRA, message, hint))


def export_to_onnx(model: Path, out: Path) -> Path:
    """Writes the ONNX file into `out` and returns its path. Raises ConversionError."""
    python, exported = _python_with_pytorch(), out / EXPORTED_MODEL
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (link := folder / "model.pt2").symlink_to(model.absolute())  # PyTorch requires this suffix.
        command: list[str | Path] = [python, _EXPORTER, link, exported, folder]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            message = f"PyTorch can't export {model.name} to ONNX: {_first_error(done.stderr)}"
            raise ConversionError(error(Code.EXPORT_FAILED, message, _EXPORT_YOURSELF))
        sides = (sorted(folder.glob(f"{side}_*.npz")) for side in ("inputs", "outputs"))
        runs = [[list(load_arrays(path).values()) for path in pair] for pair in zip(*sides, strict=True)]
        if found := differences_from(exported, [(inputs, outputs) for inputs, outputs in runs]):
            message = f"PyTorch's export of {model.name} to ONNX does not compute what PyTorch does: {found}"
            hint = f"The fault lies before the conversion. Call eval() before torch.export. {_EXPORT_YOURSELF}"
            raise ConversionError(error(Code.EXPORT_MISMATCH, message, hint))
    return exported


def _first_error(said: str) -> str:
    """Extracts the first error from a traceback, since the later ones only wrap it."""
    found = re.search(r"\w+Error: .*", said)
    return (found[0] if found else said.strip().rpartition("\n")[2] or "it printed no error")[:600]
