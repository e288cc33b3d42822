"""Recognises a file by its content, since uploads have no file name."""

import mmap
import re
import zipfile
from pathlib import Path

_EXPORT_FROM_PYTORCH = "Load it in PyTorch and export it with torch.onnx.export."
_MLIR_TEXT = re.compile(rb'(\xef\xbb\xbf)?\s*(//|[#!][\w.]+\s*=|"?(builtin\.)?module\b|"?func[. ])')
_EXPORTED_PROGRAM = re.compile(r"([^/]*/)?(archive_format|serialized_exported_program\.json)")
_HELPER_DIALECTS = {"func", "arith", "tensor", "shape", "builtin"}


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _search(path: Path, pattern: bytes) -> set[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return {found.decode(errors="replace") for found in re.findall(pattern, data, re.DOTALL)}


def mlir_dialects(path: Path) -> set[str] | None:
    """Returns the dialects of the file's ops, or None if the file is not MLIR."""
    head = head_of(path)
    if head.startswith(b"ML\xefR"):  # This is bytecode, whose string table ends each string with a zero.
        return _search(path, rb"\0(stablehlo|chlo|vhlo|tosa|mhlo|torch|linalg)(?=\0)")
    if _MLIR_TEXT.match(head):
        return _search(path, rb'%[\w$.-]+(?::\d+)?\s*=\s*"?([a-z_]+)\.') - _HELPER_DIALECTS
    return None


def is_jax_export(path: Path) -> bool:
    """True for a `jax.export` serialization, which is a flatbuffer around a portable artifact."""
    head = head_of(path)
    return head[:1] != b"\x08" and head[2:4] == bytes(2) and bool(_search(path, rb"ML\xefR.{1,2}StableHLO_v"))


def is_checkpoint(path: Path) -> bool:
    """True for a PyTorch checkpoint, which is a zip of one folder with a pickle called data.pkl."""
    return bool(re.match(rb"PK\x03\x04.{26}[^/]*/data\.pkl", head_of(path), re.DOTALL))


def is_pytorch_export(path: Path) -> bool:
    """True for a .pt2 file. It goes by the names in the zip, and opens no member."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(_EXPORTED_PROGRAM.fullmatch(name) for name in archive.namelist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False


def foreign_format(path: Path) -> tuple[str, str] | None:
    """Recognises files that users mistake for a model. Returns what the file is, and a hint."""
    head = head_of(path)
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's .ort format", "Send the .onnx file that it was made from."
    if head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") < 1 << 28:
        return "a safetensors file, which holds weights but no graph", _EXPORT_FROM_PYTORCH
    if is_pytorch_export(path):
        hint = (
            "Loading one can run code, so the service never does. `lowerdeck convert` exports it with your own PyTorch."
        )
        return "a PyTorch export (.pt2)", hint
    if is_checkpoint(path):
        return "a PyTorch checkpoint", _EXPORT_FROM_PYTORCH
    if re.match(rb"\x80[\x02-\x05]", head):
        return "a pickle, most likely a PyTorch checkpoint", _EXPORT_FROM_PYTORCH
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")) or head[257:262] == b"ustar":
        return "an archive within an archive", "Pack the model and its weights once."
    if head.startswith((b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd")):
        return "a 7z, rar or zstd archive", "Pack it as a zip, or as a tar with gzip, bzip2 or xz."
    if head.startswith(b"\x89HDF"):
        return "an HDF5 file, most likely a Keras model", "Export it with model.export(path, format='onnx')."
    if head.startswith(b"GGUF"):
        return "a GGUF file", "Export the original model to ONNX."
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)", head, re.IGNORECASE):
        return "a web page or XML", "Download the raw file instead of the page that shows it."
    return None
