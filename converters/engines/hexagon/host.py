"""Runs a Hexagon bundle's plain C path on this machine, for a model that is too large to emulate."""

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.engine import Engine, Run, Tensors
from converters.engines.hexagon.toolchain import host_library
from converters.engines.isolation import isolated
from converters.engines.sessions import kept_open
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
        with self.session(outputs) as call:
            return Run(list(map(call, samples)), self.describe())

    @contextmanager
    def session(self, outputs: Sequence[TensorType]) -> Iterator[Callable[[Tensors], Tensors]]:
        with (
            host_library(self.folder) as library,
            kept_open(isolated, _loaded, library, self.folder, self.prefix) as remote,
        ):
            yield lambda inputs: remote(_Model.run, inputs, outputs)


def _aligned_bytes(size: int, alignment: int) -> Array:
    block = np.full(size + alignment, 0xA5, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


class _Model:
    """Lives in the helper process."""

    def __init__(self, library: Path, folder: Path, prefix: str) -> None:
        weights, header = folder / WEIGHTS, (folder / C_HEADER).read_text()
        defined = re.findall(rf"^#define {prefix.upper()}_(\w+) (\d+)$", header, re.MULTILINE)
        sizes = {name: int(size) for name, size in defined}
        self._blocks = [_aligned_bytes(sizes[f"{name}_BYTES"], sizes["ALIGNMENT"]) for name in ("WEIGHTS", "WORKSPACE")]
        with weights.open("rb") as file:
            if file.readinto(self._blocks[0].data) != self._blocks[0].size:
                raise ValueError(f"{weights.name} is truncated")
        ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # The library is built against no C library.
        self._model_run = ctypes.CDLL(str(library))[f"{prefix}_run"]

    def run(self, inputs: Tensors, outputs: Sequence[TensorType]) -> list[Array]:
        results = [np.empty(type.shape, type.dtype) for type in outputs]
        blocks = [ctypes.c_void_p(block.ctypes.data if block.size else 0) for block in self._blocks]
        if status := self._model_run(*blocks, pointers_to(inputs), pointers_to(results)):
            raise RuntimeError(f"model_run returned {status}")
        return results


def _loaded(library: Path, folder: Path, prefix: str) -> AbstractContextManager[_Model]:
    return nullcontext(_Model(library, folder, prefix))
