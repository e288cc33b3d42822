"""Runs a language model's graphs under Qualcomm's emulation, with the code of the bundle's own example."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from converters.engines.bundle import start_of
from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.hexagon.qnn import compiler_options, describe_emulation
from converters.engines.hexagon.qnn_generate import Model, open_step
from converters.engines.isolation import engine_process
from converters.engines.reference import Arrays
from converters.engines.sessions import kept_open
from converters.ir import Array, TensorType
from converters.manifest import Manifest


def _loaded(folder: Path, calls: list[dict[str, Any]], provider: dict[str, str]) -> AbstractContextManager[Model]:
    return nullcontext(Model(calls, partial(open_step, folder, provider=provider, emulates=True)))


def _call(model: Model, entry: str, inputs: Arrays, outputs: Sequence[str], turn: int) -> list[Array]:
    model.run(entry, inputs, turn % len(model.fitting(entry, inputs)))
    return [model.tensors[name] for name in outputs]


@dataclass(frozen=True)
class QnnLanguageEngine(Engine):
    folder: Path
    arch: str
    soc_model: int
    vtcm_mb: int | None
    manifest: Manifest
    most_seconds: float

    @property
    def half_precision(self) -> HalfPrecision:
        return "arithmetic"

    @property
    def affordable_calls(self) -> int:
        """At least one for each tier."""
        assert self.manifest.qnn
        tiers = len({call.positions for call in self.manifest.qnn.calls})
        return max(int(self.most_seconds / max(self.manifest.emulation_estimate_seconds or 0, 1e-3)), tiers)

    def describe(self) -> str:
        return f"{describe_emulation()}, on the graphs compiled anew, since it can't load shared weights"

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        with self.session(outputs) as call:
            return Run(list(map(call, samples)), self.describe())

    def run_for_verdict(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        """Takes the tiers that fit in turn, so that a short text runs them all."""
        with self.session(outputs, takes_turns=True) as call:
            return Run(list(map(call, samples)), self.describe())

    @contextmanager
    def session(
        self, outputs: Sequence[TensorType], takes_turns: bool = False
    ) -> Iterator[Callable[[Tensors], Tensors]]:
        manifest, turns = self.manifest, Counter[str]()
        assert manifest.qnn
        self.describe()
        calls, provider = manifest.qnn.model_dump()["calls"], compiler_options(self.arch, self.soc_model, self.vtcm_mb)

        def call(inputs: Tensors) -> Tensors:
            given = dict(zip((info.name for info in manifest.inputs), inputs, strict=True))
            name, entry = next(pair for pair in manifest.entries.items() if pair[1].number == inputs[-1])
            own = {key: start_of(given[key], shape) for key, shape in entry.inputs.items()}
            results = dict(zip(entry.outputs, remote(_call, name, own, entry.outputs, turns[name]), strict=True))
            turns[name] += takes_turns
            pairs = zip(manifest.outputs, outputs, strict=True)
            return [np.resize(results.get(info.name, 0), type.static_shape).astype(type.dtype) for info, type in pairs]

        with kept_open(engine_process, _loaded, self.folder.absolute(), calls, provider) as remote:
            yield call
