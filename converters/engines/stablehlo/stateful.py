"""Runs a StableHLO bundle with state or several entry points on XLA. Each call donates the state to the next."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from converters.engines.bundle import call_selected_entry
from converters.engines.engine import Run, Tensors
from converters.engines.isolation import engine_process
from converters.engines.reference import Arrays
from converters.engines.sessions import kept_open
from converters.engines.stablehlo.engine import StablehloEngine
from converters.engines.stablehlo.module import opened
from converters.engines.stablehlo.xla import compiled, on_device
from converters.formats.artifacts import STABLEHLO_PORTABLE, WEIGHTS, WEIGHTS_INDEX
from converters.ir import Array, TensorType
from converters.manifest import Manifest
from converters.manifest.language import RESET


@dataclass(frozen=True)
class StatefulEngine(StablehloEngine):
    manifest: Manifest = field(kw_only=True)

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        with self.session(outputs) as call:
            return Run(list(map(call, samples)), self.describe())

    @contextmanager
    def session(self, outputs: Sequence[TensorType]) -> Iterator[Callable[[Tensors], Tensors]]:
        with kept_open(
            engine_process, _loaded, self.folder, bool(self.manifest.state or self.manifest.language)
        ) as remote:
            yield lambda inputs: call_selected_entry(
                self.manifest, inputs, outputs, lambda entry, own, names: remote(_Model.call, entry, own, names)
            )


def _as_main(portable: bytes, name: str) -> bytes:
    """Keeps only one function and names it `main`, which is the one that XLA compiles."""
    with opened(portable) as module:
        for function in list(module.module.body.operations):
            if function.name.value == name:
                function.attributes["sym_name"] = module.ir.StringAttr.get("main")
            else:
                function.operation.erase()
        module.module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


class _Model:
    """A loaded bundle and its state, in the helper process."""

    def __init__(self, folder: Path, has_state: bool) -> None:
        portable = (folder / STABLEHLO_PORTABLE).read_bytes()
        self._function = cache(lambda name: compiled(_as_main(portable, name)))
        places = json.loads((folder / WEIGHTS_INDEX).read_bytes())
        mapped = (np.memmap(folder / WEIGHTS, x["dtype"], "r", x["offset"], tuple(x["shape"])) for x in places)
        self._weights, self._state = on_device(mapped), self._function(RESET).execute([]) if has_state else []

    def call(self, entry: str, inputs: Arrays, outputs: Sequence[str]) -> list[Array]:
        results = self._function(entry).execute([*self._weights, *on_device(inputs.values()), *self._state])
        self._state = results[len(outputs) :]
        return list(map(np.asarray, results[: len(outputs)]))


def _loaded(folder: Path, has_state: bool) -> AbstractContextManager[_Model]:
    return nullcontext(_Model(folder, has_state))
