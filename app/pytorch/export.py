"""Exports a .pt2 file to ONNX with the user's PyTorch, and checks the export against PyTorch's results."""

import tempfile
from pathlib import Path

from app.pytorch.checking import saved_runs
from app.pytorch.python import python_with, run_exporter
from converters.diagnostics import Code, ConversionError, error
from converters.formats.artifacts import EXPORTED_MODEL
from converters.pipeline.comparing import differences_from

_EXPORTER = Path(__file__).with_name("exporter.py")
_EXPORT_YOURSELF = "Export the model with torch.onnx.export yourself, and convert that."


def export_to_onnx(model: Path, out: Path) -> Path:
    """Writes the ONNX file into `out` and returns its path. Raises ConversionError."""
    python, exported = python_with(["torch", "onnxscript"], "A .pt2 file"), out / EXPORTED_MODEL
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (link := folder / "model.pt2").symlink_to(model.absolute())  # PyTorch requires this suffix.
        failure = f"PyTorch can't export {model.name} to ONNX"
        run_exporter([python, _EXPORTER, link, exported, folder], failure, _EXPORT_YOURSELF)
        if found := differences_from(exported, saved_runs(folder)):
            message = f"PyTorch's export of {model.name} to ONNX does not compute what PyTorch does: {found}"
            hint = f"The fault lies before the conversion. Call eval() before torch.export. {_EXPORT_YOURSELF}"
            raise ConversionError(error(Code.EXPORT_MISMATCH, message, hint))
    return exported
