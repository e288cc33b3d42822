"""Reads and writes named arrays in NumPy's `.npz` format."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from converters.diagnostics import Code, ConversionError, error
from converters.ir import Array
from converters.ir.types import BF16, F32
from converters.limits import current_limits, over_limit

_DAMAGE = OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, TokenError


def load_array(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[no-any-return]
    except _DAMAGE as failure:
        message = f"Can't read {path.name} as an .npy file: {failure}."
        raise ConversionError(error(Code.INVALID_INPUTS, message, "Write it with numpy.save.")) from None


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
    except _DAMAGE as failure:
        message = f"Can't read the sample inputs as an .npz file: {failure}."
        hint = "Write them with numpy.savez(path, **{input_name: array}), or give a folder of samples."
        raise ConversionError(error(Code.INVALID_INPUTS, message, hint)) from None


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes what `numpy.savez` would. That function can't take names such as "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.astype(F32) if array.dtype == BF16 else np.asarray(array)  # .npy has no bfloat16.
                np.lib.format.write_array(member, plain, allow_pickle=False)
