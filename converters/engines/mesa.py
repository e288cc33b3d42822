"""Mesa, as `make mesa` unpacks it: a compiler for Adreno that needs no GPU, and a software device that has halves.

It brings a newer C library than the system's, so whatever uses it starts through that library's loader.
"""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from converters.engines.ir3 import MachineCode, read_listing
from converters.engines.isolation import EngineLauncher, HelperProcess

MESA_FOLDER = Path(sys.prefix, "mesa")
MESA_SETTING = "ADRENO_MESA"  # "off" leaves Mesa out, and "verify" makes its software device the one that verifies.
INSTALL_MESA = "Run `make mesa`. It unpacks Mesa into .venv, and installs no system package."

_ANY_DEVICE, _BUILD_LOG = 0xFFFFFFFF, 0x1183


@dataclass(frozen=True)
class Mesa:
    root: Path  # Its programs must run in this folder.

    @classmethod
    def installed(cls) -> "Mesa | None":
        return cls(MESA_FOLDER) if (MESA_FOLDER / "installed").exists() else None

    @classmethod
    def find(cls) -> "Mesa | None":
        return None if os.environ.get(MESA_SETTING) == "off" else cls.installed()

    def launcher(self, gpu: int | None = None) -> EngineLauncher:
        """Returns the launcher for the software device, or for an Adreno such as 740, which only compiles."""
        loader = next(self.root.glob("usr/lib/*-linux-gnu/ld-linux*"))
        command = [str(loader), "--library-path", str(loader.parent)]
        environment = {"OCL_ICD_VENDORS": str(self.root / "etc/OpenCL/vendors"), "RUSTICL_ENABLE": "llvmpipe"}
        if gpu is not None:
            command += ["--preload", str(loader.with_name("libfreedreno_noop_drm_shim.so"))]
            environment |= {"RUSTICL_ENABLE": "freedreno", "FD_GPU_ID": str(gpu)}
            environment |= {"IR3_SHADER_DEBUG": "cs,nocache", "MESA_SHADER_CACHE_DISABLE": "true"}
            environment["FD_MESA_DEBUG"] = "serialc"  # Otherwise another thread compiles, after the build returns.
        return EngineLauncher(command, environment)

    def compile(self, source: str, builds: Sequence[str], gpu: int) -> list[MachineCode]:
        """Compiles one kernel for each of `builds`, the options that select it. Raises EngineError."""
        return helper_for(self, gpu)(_compile, self.root, source, builds)


@cache
def helper_for(mesa: Mesa, gpu: int | None = None) -> HelperProcess:
    return HelperProcess(mesa.launcher(gpu))


@cache
def _open_compiler() -> tuple[ctypes.CDLL, ctypes.c_void_p, ctypes.c_void_p]:
    opencl, platform, device = ctypes.CDLL("libOpenCL.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    opencl.clCreateContext.restype = opencl.clCreateProgramWithSource.restype = ctypes.c_void_p
    opencl.clGetPlatformIDs(1, ctypes.byref(platform), None)
    if opencl.clGetDeviceIDs(platform, ctypes.c_uint64(_ANY_DEVICE), 1, ctypes.byref(device), None):
        raise RuntimeError("Mesa shows no Adreno.")
    return opencl, device, ctypes.c_void_p(opencl.clCreateContext(None, 1, ctypes.byref(device), None, None, None))


@contextmanager
def _captured_stderr() -> Iterator[IO[str]]:
    usual = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(usual, 2)
            os.close(usual)


def _compile(root: Path, source: str, builds: Sequence[str]) -> list[MachineCode]:
    """Runs in the helper process."""
    os.chdir(root)
    return [read_listing(_log_of_build(source, options)) for options in builds]


def _log_of_build(source: str, options: str) -> str:
    opencl, device, context = _open_compiler()
    text, said = ctypes.c_char_p(source.encode()), ctypes.create_string_buffer(1 << 20)
    program = ctypes.c_void_p(opencl.clCreateProgramWithSource(context, 1, ctypes.byref(text), None, None))
    try:
        with _captured_stderr() as log:
            if opencl.clBuildProgram(program, 1, ctypes.byref(device), options.encode(), None, None):
                opencl.clGetProgramBuildInfo(program, device, _BUILD_LOG, ctypes.c_size_t(len(said)), said, None)
                raise RuntimeError(said.value.decode(errors="replace"))
            log.seek(0)
            return log.read()
    finally:
        opencl.clReleaseProgram(program)
