"""Runs a language model's StableHLO bundle on XLA, with its cache donated from each call to the next."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from converters.engines.engine import Run, Tensors
from converters.engines.isolation import isolated
from converters.engines.sessions import kept_open
from converters.engines.stablehlo.engine import StablehloEngine
from converters.engines.stablehlo.module import opened
from converters.engines.stablehlo.xla import compiled, on_device
from converters.formats.artifacts import STABLEHLO_PORTABLE, WEIGHTS, WEIGHTS_INDEX
from converters.ir import Array, TensorType
from converters.report import DECODE, PREFILL, RESET


@dataclass(frozen=True)
class LanguageEngine(StablehloEngine):
    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        with self.session(outputs) as call:
            return Run(list(map(call, samples)), self.describe())

    @contextmanager
    def session(self, outputs: Sequence[TensorType]) -> Iterator[Callable[[Tensors], Tensors]]:
        with kept_open(isolated, _loaded, self.folder) as remote:
            yield lambda inputs: remote(_Model.call, inputs)


def _as_main(portable: bytes, name: str) -> bytes:
    """XLA compiles a module's `main`."""
    with opened(portable) as module:
        for function in list(module.module.body.operations):
            if function.name.value == name:
                function.attributes["sym_name"] = module.ir.StringAttr.get("main")
            else:
                function.operation.erase()
        module.module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


class _Model:
    """Lives in the helper process."""

    def __init__(self, folder: Path) -> None:
        portable = (folder / STABLEHLO_PORTABLE).read_bytes()
        self._function = cache(lambda name: compiled(_as_main(portable, name)))
        places = json.loads((folder / WEIGHTS_INDEX).read_bytes())
        mapped = (np.memmap(folder / WEIGHTS, x["dtype"], "r", x["offset"], tuple(x["shape"])) for x in places)
        self._weights, self._state = on_device(mapped), list[Any]()

    def call(self, inputs: Tensors) -> list[Array]:
        tokens, position, count, is_prefill = inputs
        if position == 0:
            self._state = self._function(RESET).execute([])
        own = on_device([tokens, position, count] if is_prefill else [tokens[:1], position])
        function = self._function(PREFILL if is_prefill else DECODE)
        logits, *self._state = function.execute([*self._weights, *own, *self._state])
        return [np.asarray(logits)]


def _loaded(folder: Path) -> AbstractContextManager[_Model]:
    return nullcontext(_Model(folder))
