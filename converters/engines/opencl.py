"""Runs an Adreno bundle: builds its own host code, and calls that on the OpenCL device at hand."""

import _ctypes
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.isolation import EngineError, EngineUnavailable, isolated
from converters.engines.mesa import INSTALL_MESA, MESA_SETTING, Mesa, helper_for
from converters.engines.zig import build_folder, pointers_to, zig
from converters.formats.artifacts import (
    C_HEADER,
    C_SOURCE,
    OPENCL_KERNELS,
)
from converters.ir import Array, TensorType

_NO_DEVICE = 3  # MODEL_NO_DEVICE
_DEFAULT_DEVICE = 1  # CL_DEVICE_TYPE_DEFAULT
_INSTALL = "Run `apt-get install pocl-opencl-icd ocl-icd-libopencl1`, or the bundle's benchmark on a phone."


class _Config(ctypes.Structure):
    _fields_ = (
        ("folder", ctypes.c_char_p),
        ("kernels", ctypes.c_char_p),
        ("kernels_bytes", ctypes.c_size_t),
        ("weights", ctypes.c_void_p),
        ("weights_bytes", ctypes.c_size_t),
        ("cache_folder", ctypes.c_char_p),
        ("opencl_library", ctypes.c_char_p),
        ("timed", ctypes.c_int),
        ("context", ctypes.c_void_p),
        ("queue", ctypes.c_void_p),
    )


class _Error(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("opencl_status", ctypes.c_int), ("message", ctypes.c_char * 1024))


def find_clang() -> str | None:
    """PoCL brings one with a version in its name."""
    return next(
        filter(None, map(shutil.which, ["clang", *(f"clang-{version}" for version in range(25, 13, -1))])), None
    )


def check_without_double(clang: str, out: Path, opencl_c: str) -> None:
    """The verifying device may well have doubles, and so would accept what Adreno doesn't."""
    language = [
        "-x",
        "cl",
        f"-cl-std=CL{opencl_c}",
        "-target",
        "spir64",
        "-Xclang",
        "-cl-ext=-cl_khr_fp64",
    ]
    with (out / OPENCL_KERNELS).open("rb") as kernels:
        command = [clang, *language, "-fsyntax-only", "-fno-caret-diagnostics", "-"]
        done = subprocess.run(command, stdin=kernels, capture_output=True, check=False)
    if done.returncode or b"double" in done.stderr:  # A double literal is only a warning.
        raise EngineError(
            f"{OPENCL_KERNELS} is not OpenCL C without doubles: {done.stderr.decode(errors='replace')[:1500]}"
        )


@dataclass(frozen=True)
class OpenClEngine(Engine):
    folder: Path
    opencl_c: str  # The version of the language.
    halves: HalfPrecision | None
    prefix: str

    @property
    def half_precision(self) -> HalfPrecision | None:
        return self.halves

    def describe(self) -> str:
        return "model.c on an OpenCL device"

    def validate(self) -> None:
        if clang := find_clang():
            check_without_double(clang, self.folder, self.opencl_c)

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        mesa, folder = Mesa.find(), self.folder.resolve()
        with _host_library(folder) as library:
            results, said = None, ""
            if not (mesa and os.environ.get(MESA_SETTING) == "verify"):
                results, said = isolated(_call, library, folder, self.prefix, samples, outputs)
            if results is None and mesa:
                results, said = helper_for(mesa)(_call_from, mesa.root, library, folder, self.prefix, samples, outputs)
        if results is None:
            hint = INSTALL_MESA if "cl_khr_fp16" in said else _INSTALL
            raise EngineUnavailable(f"{said[0].upper()}{said[1:]}.", hint)
        checked = "checked by clang without doubles" if find_clang() else "not checked for doubles: no clang"
        where = "" if "adreno" in said.lower() else ", which is no Adreno"
        return Run(results, f'model.c on the OpenCL device "{said}"{where}; kernels {checked}')


@contextmanager
def _host_library(bundle: Path) -> Iterator[Path]:
    machine = os.uname().machine
    flags = ["-std=c11", "-O0", "-fno-sanitize=undefined", "-g0", "-fPIC"]
    with build_folder(bundle / C_SOURCE, bundle / C_HEADER) as folder:
        zig(folder, "cc", "-target", f"{machine}-linux-gnu.2.34", *flags, "-c", C_SOURCE, "-o", "model.o")
        # Linking no C library saves building zig's stubs of it. The helper process has one loaded.
        zig(folder, "cc", "-target", f"{machine}-linux-none", "-nostdlib", "-shared", "model.o", "-o", "model.so")
        yield folder / "model.so"


@cache
def keep_opencl_warm() -> None:
    """PoCL drops its compiler's state with its last context, and takes a second to load it again."""
    with suppress(OSError):
        ctypes.CDLL("libOpenCL.so.1").clCreateContextFromType(None, ctypes.c_uint64(_DEFAULT_DEVICE), None, None, None)


def _call(
    path: Path, out: Path, prefix: str, samples: Sequence[Tensors], outputs: Sequence[TensorType]
) -> tuple[list[list[Array]] | None, str]:
    """Runs in the helper process. Gives the outputs and the device's name, or why there is no device."""
    keep_opencl_warm()
    library, model, error = ctypes.CDLL(str(path)), ctypes.c_void_p(), _Error()
    create, run, destroy, name_of = (library[f"{prefix}_{x}"] for x in ("create", "run", "destroy", "device_name"))
    name_of.restype = ctypes.c_char_p
    results = [[np.empty(type.shape, type.dtype) for type in outputs] for _ in samples]
    try:
        config = _Config(folder=os.fsencode(out))
        code = create(ctypes.byref(config), ctypes.byref(model), ctypes.byref(error))
        for inputs, own in zip(samples, results, strict=True):
            code = code or run(model, pointers_to(inputs), pointers_to(own), ctypes.byref(error))
        if code == _NO_DEVICE:
            return None, error.message.decode(errors="replace")
        if code:
            raise RuntimeError(error.message.decode(errors="replace"))
        return results, name_of(model).decode(errors="replace")
    finally:
        destroy(model)
        _ctypes.dlclose(library._handle)


def _call_from(
    working_folder: Path, path: Path, out: Path, prefix: str, samples: Sequence[Tensors], outputs: Sequence[TensorType]
) -> tuple[list[list[Array]] | None, str]:
    os.chdir(working_folder)
    return _call(path, out, prefix, samples, outputs)
