"""Runs an Adreno bundle: builds its own host code, and calls that on the OpenCL device at hand."""

import _ctypes
import ctypes
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.isolation import EngineError, EngineUnavailable, HelperProcess, engine_process
from converters.engines.mesa import INSTALL_MESA, MESA_SETTING, Mesa, helper_for
from converters.engines.sessions import Remote, kept_open
from converters.engines.zig import build_folder, pointers_to, zig
from converters.formats.artifacts import (
    C_HEADER,
    C_SOURCE,
    OPENCL_KERNELS,
    WEIGHTS,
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
    """Finds a clang. The one that comes with PoCL has a version in its name."""
    return next(
        filter(None, map(shutil.which, ["clang", *(f"clang-{version}" for version in range(25, 13, -1))])), None
    )


def check_without_double(clang: str, out: Path, opencl_c: str) -> None:
    """Checks that the kernels use no doubles, which the verifying device may accept but Adreno doesn't."""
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

    @property
    def files(self) -> Sequence[str]:
        return OPENCL_KERNELS, C_SOURCE, C_HEADER, WEIGHTS

    def describe(self) -> str:
        return "model.c on an OpenCL device"

    def validate(self) -> None:
        if clang := find_clang():
            check_without_double(clang, self.folder, self.opencl_c)

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        with self._on_a_device() as (remote, name):
            results = [remote(_Model.run, inputs, outputs) for inputs in samples]
        checked = "checked by clang without doubles" if find_clang() else "not checked for doubles: no clang"
        where = "" if "adreno" in name.lower() else ", which is not an Adreno"
        return Run(results, f'model.c on the OpenCL device "{name}"{where}; kernels {checked}')

    @contextmanager
    def session(self, outputs: Sequence[TensorType]) -> Iterator[Callable[[Tensors], Tensors]]:
        with self._on_a_device() as (remote, _):
            yield lambda inputs: remote(_Model.run, inputs, outputs)

    @contextmanager
    def _on_a_device(self) -> Iterator[tuple["Remote[_Model]", str]]:
        """Loads the model on the machine's OpenCL device, or else on Mesa's software device. Also yields its name."""
        mesa, folder, said = Mesa.find(), self.folder.resolve(), ""
        helpers: list[tuple[HelperProcess, Path | None]] = [(helper_for(mesa), mesa.root)] if mesa else []
        if not (mesa and os.environ.get(MESA_SETTING) == "verify"):
            helpers.insert(0, (engine_process, None))
        with _host_library(folder) as library:
            for helper, working_folder in helpers:
                with kept_open(helper, _created, library, folder, self.prefix, working_folder) as remote:
                    has_device, said = remote(_Model.device)
                    if has_device:
                        yield remote, said
                        return
        raise EngineUnavailable(f"{said[0].upper()}{said[1:]}.", INSTALL_MESA if "cl_khr_fp16" in said else _INSTALL)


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
    """Holds a context open. PoCL unloads its compiler with its last context, and takes a second to reload it."""
    with suppress(OSError):
        ctypes.CDLL("libOpenCL.so.1").clCreateContextFromType(None, ctypes.c_uint64(_DEFAULT_DEVICE), None, None, None)


class _Model:
    """A loaded bundle, in the helper process."""

    def __init__(self, path: Path, prefix: str, working_folder: Path | None) -> None:
        self._library, self._prefix, self._working_folder = ctypes.CDLL(str(path)), prefix, working_folder
        self._handle, self._error = ctypes.c_void_p(), _Error()

    def _call(self, name: str, *arguments: object) -> None:
        if self._working_folder:
            os.chdir(self._working_folder)
        keep_opencl_warm()
        code = self._library[f"{self._prefix}_{name}"](*arguments, ctypes.byref(self._error))
        if code and code != _NO_DEVICE:
            raise RuntimeError(self._error.message.decode(errors="replace"))

    def create(self, bundle: Path) -> None:
        self._call("create", ctypes.byref(_Config(folder=os.fsencode(bundle))), ctypes.byref(self._handle))

    def device(self) -> tuple[bool, str]:
        """Returns whether there is a device, and its name or the reason that there is none."""
        name_of = self._library[f"{self._prefix}_device_name"]
        name_of.restype = ctypes.c_char_p
        said: bytes = name_of(self._handle) if self._handle else self._error.message
        return bool(self._handle), said.decode(errors="replace")

    def run(self, inputs: Tensors, outputs: Sequence[TensorType]) -> list[Array]:
        results = [np.zeros(type.shape, type.dtype) for type in outputs]
        self._call("run", self._handle, pointers_to(inputs), pointers_to(results))
        return results

    def close(self) -> None:
        self._library[f"{self._prefix}_destroy"](self._handle)
        _ctypes.dlclose(self._library._handle)


@contextmanager
def _created(library: Path, bundle: Path, prefix: str, working_folder: Path | None) -> Iterator[_Model]:
    with closing(_Model(library, prefix, working_folder)) as model:
        model.create(bundle)
        yield model
