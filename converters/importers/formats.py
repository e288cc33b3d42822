"""Lists the source formats. A format's own code is loaded only when a file of it is opened."""

import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.formats.members import models_in
from converters.formats.recognition import foreign_format, head_of, is_jax_export, mlir_dialects
from converters.importers.source import Cut, FileSource

_HLO_DIALECTS = {"stablehlo", "chlo", "vhlo"}


@dataclass(frozen=True)
class Evidence:
    """The facts that a file is recognised by, read once."""

    path: Path
    head: bytes
    dialects: set[str] | None  # It is None unless the file is MLIR.


@dataclass(frozen=True)
class Format:
    name: str
    title: str
    suffixes: tuple[str, ...]  # These identify the model in an archive.
    recognises: Callable[[Evidence], bool]
    opener: str  # The "module:name" of a function that takes the file's path and a Cut or None, and returns a Source.
    has_signatures: bool = False


def _is_tflite(file: Evidence) -> bool:
    return file.head[4:8] == b"TFL3"


def _is_tosa(file: Evidence) -> bool:
    if file.dialects is None:
        return file.head[4:8] == b"TOSA"
    return "tosa" in file.dialects and not file.dialects & _HLO_DIALECTS


def _is_stablehlo(file: Evidence) -> bool:
    if file.dialects is None:
        return is_jax_export(file.path)
    return not file.dialects or bool(file.dialects & _HLO_DIALECTS)


def _may_be_onnx(file: Evidence) -> bool:
    """True for any file that is not recognised as something else, since protobuf has no magic number."""
    return file.dialects is None and foreign_format(file.path) is None


# The first format that recognises a file opens it.
FORMATS = [
    Format(
        "tflite",
        "TFLite",
        (".tflite", ".lite"),
        _is_tflite,
        "converters.importers.tflite.source:open_tflite",
        has_signatures=True,
    ),
    Format("tosa", "TOSA", (".tosa", ".mlir", ".mlirbc"), _is_tosa, "converters.importers.tosa.source:open_tosa"),
    Format(
        "stablehlo",
        "StableHLO",
        (".stablehlo", ".mlir", ".mlirbc"),
        _is_stablehlo,
        "converters.importers.stablehlo.source:open_stablehlo",
    ),
    Format("onnx", "ONNX", (".onnx",), _may_be_onnx, "converters.importers.onnx.source:open_onnx"),
]


@contextmanager
def unpacked(upload: Path, member: str | None, llm: bool = False) -> Iterator[list[Path]]:
    """Yields the model's file, or one for each entry point. The upload is a file, a folder or an archive."""
    with tempfile.TemporaryDirectory() as folder:
        yield models_in(upload, Path(folder), member, {suffix for one in FORMATS for suffix in one.suffixes}, llm)


def find_format(path: Path) -> Format:
    """Returns the file's format. Raises a ConversionError that says what the file is instead."""
    try:
        head = head_of(path)
    except OSError as failure:
        raise ConversionError(error(Code.UNREADABLE_FILE, f"Can't read the model: {failure.strerror}.")) from None
    if not head:
        hint = "Check the export or download that made it."
        raise ConversionError(error(Code.EMPTY_FILE, "The model file is empty.", hint))
    if head.startswith(b"version https://git-lfs"):
        message = "The file is a Git LFS pointer, not the model that it points to."
        hint = "Run `git lfs pull`. In GitHub Actions, check out with `lfs: true`."
        raise ConversionError(error(Code.GIT_LFS_POINTER, message, hint))
    file = Evidence(path, head, mlir_dialects(path))
    for one in FORMATS:
        if one.recognises(file):
            return one
    if foreign := foreign_format(path):
        what, hint = foreign
        *titles, last = sorted(one.title for one in FORMATS)
        message = f"The file is {what}, not an {', '.join(titles)} or {last} model."
        raise ConversionError(error(Code.UNSUPPORTED_FORMAT, message, hint))
    message = f"The file is MLIR in the dialect {', '.join(sorted(file.dialects or ()))}, not StableHLO or TOSA."
    raise ConversionError(error(Code.UNSUPPORTED_FORMAT, message, "Lower it to one of those two first."))


def open_source(path: Path, cut: Cut | None = None) -> FileSource:
    format = find_format(path)
    if cut and cut.signature and not format.has_signatures:
        message = f'Option "signature" takes TFLite models only, and this one is {format.title}.'
        raise ConversionError(error(Code.INVALID_OPTION, message, "Leave it out."))
    opener: Callable[..., FileSource] = pkgutil.resolve_name(format.opener)
    return opener(path, cut)
