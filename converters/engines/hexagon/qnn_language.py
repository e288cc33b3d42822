"""Runs a language model's graphs under Qualcomm's emulation, with the code of the bundle's own example."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from converters.engines.bundle import call_selected_entry
from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.hexagon.qnn import COMPILED_ANEW, compiler_options, describe_emulation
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
        return f"{describe_emulation()}, {COMPILED_ANEW}"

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

        def call(entry: str, inputs: Arrays, names: Sequence[str]) -> Tensors:
            results = remote(_call, entry, inputs, names, turns[entry])
            turns[entry] += takes_turns
            return results

        with kept_open(engine_process, _loaded, self.folder.absolute(), calls, provider) as remote:
            yield lambda inputs: call_selected_entry(manifest, inputs, outputs, call)
