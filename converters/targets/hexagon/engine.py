"""Runs a Hexagon bundle: its runner under the emulator, or its C on the host."""

import ctypes
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from converters.ir import Array, TensorType
from converters.isolation import EngineError, EngineUnavailable, describe_exit
from converters.targets.hexagon import ALIGNMENT


class UnknownInstruction(EngineError):
    pass


def emulator() -> tuple[list[str], str]:
    """Its command, and its version."""
    program = shutil.which("qemu-hexagon") or shutil.which("qemu-hexagon-static")
    if program is None:
        raise EngineUnavailable("qemu-hexagon is not installed.", "Install it with `apt-get install qemu-user`.")
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    version = found[1] if (found := re.search(r"version ((\d+)\.\d+)", banner)) else "0.0"
    # Before 8.1 its only CPU is v67, and it must be told so for a program built for any other.
    is_old = tuple(map(int, version.split("."))) < (8, 1)
    return [program, "-cpu", "v67"] if is_old else [program], version


def emulate(
    runner: Path, weights: Path, inputs: Sequence[Array], outputs: Sequence[TensorType]
) -> tuple[list[Array], list[int]]:
    """The outputs, and the packets of each step."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as stream:
        # A download loses the permission to execute, which QEMU asks for.
        shutil.copyfile(runner, program := Path(folder, "runner"))
        program.chmod(0o700)
        with weights.open("rb") as file:
            shutil.copyfileobj(file, stream)
        stream.writelines(array.tobytes() for array in inputs)
        stream.seek(0)
        done = subprocess.run([*emulator()[0], program], stdin=stream, capture_output=True, cwd=folder, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[:300]
        is_unknown = done.returncode == -signal.SIGILL or "decode" in said or "unhandled CPU exception" in said
        raise (UnknownInstruction if is_unknown else EngineError)(
            f"the runner {describe_exit(done.returncode)}. {said}"
        )
    results, offset = [], 0
    for type in outputs:
        results.append(np.frombuffer(done.stdout, type.dtype, type.size, offset).reshape(type.shape))
        offset += type.nbytes
    return results, np.frombuffer(done.stdout[offset:], np.uint32).tolist()


def _aligned_bytes(size: int) -> Array:
    block = np.full(size + ALIGNMENT, 0xA5, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]


def run_on_host(
    library: Path, header: Path, weights: Path, inputs: Sequence[Array], outputs: Sequence[TensorType]
) -> list[Array]:
    """Runs in the helper process."""
    sizes = {
        name: int(size)
        for name, size in re.findall(r"^#define MODEL_(\w+)_BYTES (\d+)$", header.read_text(), re.MULTILINE)
    }
    stored, workspace = _aligned_bytes(sizes["WEIGHTS"]), _aligned_bytes(sizes["WORKSPACE"])
    with weights.open("rb") as file:
        if file.readinto(stored.data) != stored.size:
            raise ValueError(f"{weights.name} is truncated")
    results = [np.empty(type.shape, type.dtype) for type in outputs]
    blocks = [ctypes.c_void_p(block.ctypes.data if block.size else 0) for block in (stored, workspace)]
    lists = [(ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays)) for arrays in (inputs, results)]
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # The library is built against no C library.
    if status := ctypes.CDLL(str(library)).model_run(*blocks, *lists):
        raise RuntimeError(f"model_run returned {status}")
    return results
