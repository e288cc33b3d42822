"""Runs a Hexagon bundle's plain C path on this machine, for a model that is too large to emulate."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.engine import Engine, Run, Tensors
from converters.engines.hexagon.toolchain import host_library
from converters.engines.isolation import isolated
from converters.engines.zig import pointers_to
from converters.formats.artifacts import C_HEADER, WEIGHTS
from converters.ir import Array, TensorType


@dataclass(frozen=True)
class HostEngine(Engine):
    folder: Path
    emulation_seconds: float  # The estimate that ruled the emulator out.
    prefix: str

    @property
    def is_bit_exact(self) -> bool:
        return True

    def describe(self) -> str:
        return f"the host build of model.c, plain C path (emulation would take about {self.emulation_seconds:.0f} s)"

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        with host_library(self.folder) as library:
            results = isolated(_run, library, self.folder, self.prefix, samples, outputs)
        return Run(results, self.describe())


def _aligned_bytes(size: int, alignment: int) -> Array:
    block = np.full(size + alignment, 0xA5, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def _run(
    library: Path, folder: Path, prefix: str, samples: Sequence[Tensors], outputs: Sequence[TensorType]
) -> list[list[Array]]:
    """Runs in the helper process."""
    weights, header = folder / WEIGHTS, (folder / C_HEADER).read_text()
    defined = re.findall(rf"^#define {prefix.upper()}_(\w+) (\d+)$", header, re.MULTILINE)
    sizes = {name: int(size) for name, size in defined}
    stored = _aligned_bytes(sizes["WEIGHTS_BYTES"], sizes["ALIGNMENT"])
    workspace = _aligned_bytes(sizes["WORKSPACE_BYTES"], sizes["ALIGNMENT"])
    with weights.open("rb") as file:
        if file.readinto(stored.data) != stored.size:
            raise ValueError(f"{weights.name} is truncated")
    results = [[np.empty(type.shape, type.dtype) for type in outputs] for _ in samples]
    blocks = [ctypes.c_void_p(block.ctypes.data if block.size else 0) for block in (stored, workspace)]
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # The library is built against no C library.
    model_run = ctypes.CDLL(str(library))[f"{prefix}_run"]
    for inputs, own in zip(samples, results, strict=True):
        if status := model_run(*blocks, pointers_to(inputs), pointers_to(own)):
            raise RuntimeError(f"model_run returned {status}")
    return results
