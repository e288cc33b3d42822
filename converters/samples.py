"""Arrays that users bring: reading them, and fitting them to a model's inputs."""

import zipfile
import zlib
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Array, DType, TensorType
from converters.ir.symbols import Size
from converters.ir.types import BF16, F32, is_float
from converters.limits import current_limits, over_limit
from converters.options import suggestion


def load_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            megabytes = current_limits().max_unpacked_mb
            if sum(member.file_size for member in archive.infolist()) > megabytes << 20:
                raise over_limit(f"Unpacked, the sample inputs are over {megabytes:,} MB.", "max_unpacked_mb")
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except (
        OSError,
        ValueError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        TokenError,
    ) as failure:
        message = f"Can't read the sample inputs as an .npz file: {failure}."
        hint = "Write them with numpy.savez(path, **{input_name: array})."
        raise ConversionError(error(Code.INVALID_INPUTS, message, hint)) from None


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As numpy.savez, which can't take names such as "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.astype(F32) if array.dtype == BF16 else np.asarray(array)  # The format lacks that type.
                np.lib.format.write_array(member, plain, allow_pickle=False)


def converted(array: Array, dtype: DType) -> Array | None:
    """The same values in another type, or None. Floats may round, but not overflow."""
    if array.dtype == dtype:
        return array
    if array.dtype in (BF16, np.dtype("V2")):  # An .npz keeps bfloat16 as plain bytes.
        array = array.view(BF16).astype(F32)
    if array.dtype.kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    kept = np.isfinite(result) == np.isfinite(array) if is_float(dtype) else result == array
    return result if kept.all() else None


def as_bfloat16(array: Array) -> Array:
    """Rounded, and still float32."""
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(BF16).astype(F32)


def _fits(shape: Sequence[int], wanted: Sequence[object]) -> bool:
    """An open dimension takes any size. The artifact checks how they relate."""
    return len(shape) == len(wanted) and all(
        n > 0 if isinstance(x, Size | str) else n == x for n, x in zip(shape, wanted, strict=True)
    )


def matched_to(
    types: Mapping[str, TensorType], arrays: Mapping[str, Array], bfloat16: Container[str] = ()
) -> dict[str, Array]:
    problems = [
        (f'"{name}" is not an input of the model.', suggestion(name, types)) for name in arrays if name not in types
    ]
    matched = {}
    for name, type in types.items():
        hint = f"Give {type.dtype} values of shape {list(type.shape)}."
        if name not in arrays:
            problems.append((f'Input "{name}" is missing.', hint))
        elif not _fits((array := np.asarray(arrays[name])).shape, type.shape):
            problems.append((f'Input "{name}" has shape {list(array.shape)}.', hint))
        elif (fitted := converted(array, type.dtype)) is None:
            problems.append((f'Input "{name}" holds {array.dtype} values that do not fit {type.dtype}.', hint))
        else:
            matched[name] = as_bfloat16(fitted) if name in bfloat16 else fitted
    if problems:
        raise ConversionError(*(error(Code.INVALID_INPUTS, message, hint) for message, hint in problems))
    return matched
