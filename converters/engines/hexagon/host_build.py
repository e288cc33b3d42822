"""A bundle's plain C path, loaded into this process. It is native code, so use it in a helper process."""

import ctypes
import itertools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from converters.engines.engine import Tensors
from converters.engines.hexagon.emulator import OTHER_WEIGHTS, SHORT_WEIGHTS
from converters.engines.isolation import EngineError
from converters.engines.zig import pointers_to
from converters.formats.artifacts import C_HEADER, WEIGHTS
from converters.ir import Array, TensorType
from converters.ir.types import rounded_up

_FILLER = 0xA5  # A caller's memory is not zeroed, so neither is this.
_MODEL_OTHER_WEIGHTS = 6  # The status that model.h declares.


class HostBuild:
    """The loaded model. Its workspace, inputs and outputs share one mapped file, which the emulator maps too."""

    def __init__(self, library: Path, folder: Path, prefix: str, outputs: Sequence[TensorType]) -> None:
        defined = re.findall(rf"^#define {prefix.upper()}_(\w+) (\d+)\b", (folder / C_HEADER).read_text(), re.MULTILINE)
        self.constants = sizes = {name: int(size) for name, size in defined}
        self.weights_path, self._output_types = folder / WEIGHTS, outputs
        if self.weights_path.stat().st_size < sizes["WEIGHTS_BYTES"]:
            raise EngineError(SHORT_WEIGHTS)
        self._weights = np.memmap(self.weights_path, mode="r") if sizes["WEIGHTS_BYTES"] else None

        lengths = [sizes["WORKSPACE_BYTES"], *(sizes[f"INPUT_{n}_BYTES"] for n in range(sizes["INPUT_COUNT"]))]
        lengths += [type.nbytes for type in outputs]
        *self.offsets, total = itertools.accumulate((rounded_up(x + 1, sizes["ALIGNMENT"]) for x in lengths), initial=0)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115  (lives as long as the model)
        self.memory = np.asarray(np.memmap(self.file, mode="w+", shape=total))
        self.memory[:] = _FILLER
        self.workspace, *edges = (self.memory[at : at + x] for at, x in zip(self.offsets, lengths, strict=True))
        self.inputs, self.outputs = edges[: sizes["INPUT_COUNT"]], edges[sizes["INPUT_COUNT"] :]

        loaded = ctypes.CDLL(str(library))
        self._run_step = loaded[f"{prefix}_run_step"]
        if "STATE_BYTES" in sizes:
            loaded[f"{prefix}_reset_state"](ctypes.c_void_p(self.memory.ctypes.data))
        addresses = [0 if self._weights is None else self._weights.ctypes.data, self.memory.ctypes.data]
        self._arguments = [*map(ctypes.c_void_p, addresses), pointers_to(self.inputs), pointers_to(self.outputs)]

    def take(self, inputs: Tensors) -> None:
        for place, array in zip(self.inputs, inputs, strict=True):
            place[:] = np.frombuffer(array.tobytes(), np.uint8)

    def run_step(self, step: int) -> None:
        if status := self._run_step(step, *self._arguments):
            raise EngineError(OTHER_WEIGHTS if status == _MODEL_OTHER_WEIGHTS else f"model_run returned {status}")

    def results(self) -> list[Array]:
        pairs = zip(self.outputs, self._output_types, strict=True)
        return [place.view(type.dtype).reshape(type.shape).copy() for place, type in pairs]

    def run(self, inputs: Tensors) -> list[Array]:
        self.take(inputs)
        for step in range(self.constants["STEP_COUNT"]):
            self.run_step(step)
        return self.results()
