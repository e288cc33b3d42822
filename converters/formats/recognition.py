"""Recognises a file by its content, since uploads have no file name."""

import mmap
import re
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path

MODEL_SUFFIXES = ".onnx", ".tflite", ".lite", ".mlir", ".mlirbc", ".stablehlo", ".tosa"

_EXPORT_FROM_PYTORCH = "Load it in PyTorch and export it with torch.onnx.export."
_WITH_TRANSFORMERS = (
    "The service runs no model's Python code. On your own machine, `lowerdeck convert {} --target TARGET --out DIR` "
    "exports it with your transformers, with or without --server."
)
_TRANSFORMERS_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_GGUF = "a GGUF file", _WITH_TRANSFORMERS.format("FILE")
_EXPORT_FROM_KERAS = "Convert it with: keras.saving.load_model(PATH).export('model.onnx', format='onnx')"
_SAVED_MODEL = (
    "a TensorFlow SavedModel",
    "Convert it with: python -m tf2onnx.convert --saved-model FOLDER --output model.onnx",
)
_DLC = "a Qualcomm container (.dlc)", "It is converted already. Send the ONNX or TFLite file that it was made from."
_FAILED_DOWNLOAD = re.compile(
    rb'(?:\{"error":\s*")?((?:Entry|Repository|Revision) not found|(?:404: )?Not Found|Invalid username or password'
    rb"|Access to model [!-~]{1,200} is restricted|Unauthorized)"
)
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
    return any(_EXPORTED_PROGRAM.fullmatch(name) for name in names_in_zip(path))


def is_gguf(path: Path) -> bool:
    return head_of(path).startswith(b"GGUF")


def has_transformers_weights(files: Collection[str]) -> bool:
    return "config.json" in files and any(map(_TRANSFORMERS_WEIGHTS.fullmatch, files))


def names_in_zip(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return []


def foreign_files(names: Iterable[str]) -> tuple[str, str] | None:
    """Recognises another framework's model by the names of the files in a folder or an archive."""
    files = {name.rpartition("/")[2] for name in names}
    if not files.isdisjoint(("saved_model.pb", "saved_model.pbtxt")):
        return _SAVED_MODEL
    if "model.weights.h5" in files or any(name.endswith(".keras") for name in files):
        return "a Keras model", _EXPORT_FROM_KERAS
    if not any(name.lower().endswith(MODEL_SUFFIXES) for name in files):  # A repository may hold an export too.
        if has_transformers_weights(files):
            return "a Hugging Face model, with weights but no graph", _WITH_TRANSFORMERS.format("FOLDER")
        if any(name.endswith(".gguf") for name in files):
            return "a GGUF file in a folder", _GGUF[1]
    return _DLC if any(name.startswith("dlc.metadata") for name in files) else None


def foreign_folder(folder: Path) -> tuple[str, str] | None:
    return foreign_files(path.name for path in folder.iterdir())


def _tensorflow_format(path: Path, head: bytes) -> tuple[str, str] | None:
    """A SavedModel starts as an ONNX model does, with a version of 1. Its graphs' tags then tell it apart."""
    if re.match(rb"\x08\x01\x12[\x80-\xff]{0,4}.\x0a", head, re.DOTALL) and _search(path, rb"\x22\x05(serve|train)"):
        return _SAVED_MODEL
    if head[:1] == b"\x0a" and re.search(rb"\x12\x0bPlaceholder|\x12\x05Const|\x12\x04NoOp", head):
        line = "python -m tf2onnx.convert --graphdef MODEL.pb --inputs INPUT:0 --outputs OUTPUT:0 --output model.onnx"
        return "a frozen TensorFlow graph", f"Convert it with: {line}"
    return None


def foreign_format(path: Path) -> tuple[str, str] | None:
    """Recognises files that users mistake for a model. Returns what the file is, and a hint."""
    head = head_of(path)
    if found := _tensorflow_format(path, head):
        return found
    if re.fullmatch(rb"ET\d\d", head[4:8]):
        hint = "It is compiled already. Send the program before that step: torch.export.save(program, 'model.pt2')."
        return "an ExecuTorch program (.pte)", hint
    if said := _FAILED_DOWNLOAD.match(head):
        hint = "Check the file's address and your access, and download it with curl --fail."
        return f'a server\'s answer "{said[1].decode()}"', hint
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's .ort format", "Send the .onnx file that it was made from."
    if head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") < 1 << 28:
        hint = f"If its folder has a config.json, convert that folder. {_WITH_TRANSFORMERS.format('FOLDER')}"
        return "a safetensors file, which holds weights but no graph", f"{hint} Otherwise use torch.onnx.export."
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
        return "an HDF5 file, most likely a Keras model", _EXPORT_FROM_KERAS
    if is_gguf(path):
        return _GGUF
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)", head, re.IGNORECASE):
        return "a web page or XML", "Download the raw file instead of the page that shows it."
    return None
