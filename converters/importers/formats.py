"""Recognises files by content, and says what a file is when it is not a model that we read."""

import mmap
import re
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.importers.archives import is_checkpoint
from converters.importers.source import Cut, Source

_EXPORT_FROM_PYTORCH = "Load it in PyTorch and export it with torch.onnx.export."
_HLO = {"stablehlo", "chlo", "vhlo"}
_MLIR_TEXT = re.compile(rb'(\xef\xbb\xbf)?\s*(//|[#!][\w.]+\s*=|"?(builtin\.)?module\b|"?func[. ])')


def open_source(path: Path, cut: Cut | None = None) -> Source:
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as failure:
        raise ConversionError(error(Code.UNREADABLE_FILE, f"Can't read the model: {failure.strerror}.")) from None
    if not head:
        hint = "Check the export or download that made it."
        raise ConversionError(error(Code.EMPTY_FILE, "The model file is empty.", hint))
    if head.startswith(b"version https://git-lfs"):
        message = "The file is a Git LFS pointer, not the model that it points to."
        hint = "Run `git lfs pull`. In GitHub Actions, check out with `lfs: true`."
        raise ConversionError(error(Code.GIT_LFS_POINTER, message, hint))
    if mlir := _mlir_source(path, head):
        if cut:
            message = "cut_inputs and cut_outputs take ONNX models only: tensors in MLIR have no names."
            raise ConversionError(error(Code.INVALID_OPTION, message, "Export the part that you want."))
        return mlir
    if foreign := _foreign_format(path, head):
        what, hint = foreign
        raise ConversionError(
            error(Code.UNSUPPORTED_FORMAT, f"The file is {what}, not an ONNX, StableHLO or TOSA model.", hint)
        )

    from converters.importers.onnx import OnnxSource

    return OnnxSource(path, cut or Cut())


def _mlir_source(path: Path, head: bytes) -> Source | None:
    is_bytecode, is_text = head.startswith(b"ML\xefR"), bool(_MLIR_TEXT.match(head))
    if head[4:8] == b"TOSA":
        dialects = {"tosa"}
    elif is_bytecode or is_text:
        dialects = _dialects(path, is_bytecode)
    elif head[:1] != b"\x08" and head[2:4] == bytes(2) and _search(path, rb"ML\xefR.{1,2}StableHLO_v"):
        dialects = {"jax"}  # A flatbuffer around a portable artifact.
    else:
        return None
    if "tosa" in dialects and not dialects & _HLO:
        from converters.importers.tosa import TosaSource

        return TosaSource(path)
    if dialects and not dialects & (_HLO | {"jax"}):
        message = f"The file is MLIR in the dialect {', '.join(sorted(dialects))}, not StableHLO or TOSA."
        raise ConversionError(error(Code.UNSUPPORTED_FORMAT, message, "Lower it to one of those two first."))
    from converters.importers.stablehlo import StablehloSource

    return StablehloSource(path, is_jax_export="jax" in dialects)


def _search(path: Path, pattern: bytes) -> set[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return {found.decode(errors="replace") for found in re.findall(pattern, data, re.DOTALL)}


def _dialects(path: Path, is_bytecode: bool) -> set[str]:
    if is_bytecode:  # Its table of strings ends each with a zero.
        return _search(path, rb"\0(stablehlo|chlo|vhlo|tosa|mhlo|torch|linalg)(?=\0)")
    used = _search(path, rb'%[\w$.-]+(?::\d+)?\s*=\s*"?([a-z_]+)\.')
    return used - {"func", "arith", "tensor", "shape", "builtin"}


def _foreign_format(path: Path, head: bytes) -> tuple[str, str] | None:
    if head[4:8] == b"TFL3":
        return "a TFLite model", "Convert it with `python -m tf2onnx.convert --tflite`."
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's .ort format", "Send the .onnx file that it was made from."
    if head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") < 1 << 28:
        return "a safetensors file, which holds weights but no graph", _EXPORT_FROM_PYTORCH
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
