"""Runs each sample of a padded QNN bundle on the smallest graph that holds it, as an application would."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters.engines.bundle import artifact_type
from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.padding import by_name
from converters.ir import Array, TensorType, Value
from converters.manifest import Manifest, Padding, QnnGraph, TensorInfo


def shaped_for(graph: QnnGraph, infos: Sequence[TensorInfo]) -> list[TensorInfo]:
    return [info.model_copy(update={"shape": graph.shapes.get(info.name, info.shape)}) for info in infos]


@dataclass(frozen=True)
class TieredEngine(Engine):
    """Takes and returns tensors at the largest tier's capacities, like any engine of a padded bundle."""

    manifest: Manifest
    tiers: Sequence[tuple[QnnGraph, Engine]]  # The largest comes first.

    @property
    def _largest(self) -> Engine:
        return self.tiers[0][1]

    @property
    def half_precision(self) -> HalfPrecision | None:
        return self._largest.half_precision

    def curve_error(self, op: Value) -> float:
        return self._largest.curve_error(op)

    @property
    def files(self) -> Collection[str]:
        return {name for _, engine in self.tiers for name in engine.files}

    def describe(self) -> str:
        return self._largest.describe()

    def seconds_per_sample(self, work: int) -> float:
        return self._largest.seconds_per_sample(work)

    @property
    def _padding(self) -> Padding:
        assert self.manifest.padding
        return self.manifest.padding

    def _tier_of(self, sample: Tensors) -> int:
        padding = self._padding
        stated = next(x for info, x in zip(self.manifest.inputs, sample, strict=True) if info.name == padding.sizes)
        sizes = by_name(padding.input_dimensions, stated)
        fits = [all(sizes[name] <= most for name, most in graph.capacities.items()) for graph, _ in self.tiers]
        return max((number for number, holds in enumerate(fits) if holds), default=0)

    def _enlarged(self, results: Tensors, outputs: Sequence[TensorType]) -> list[Array]:
        """Pads with zeros. If the run poisoned even its checks, the padding is poisoned too."""
        padding = self._padding
        checks = next(x for info, x in zip(self.manifest.outputs, results, strict=True) if info.name == padding.checks)

        def enlarged(x: Array, type: TensorType) -> Array:
            whole = np.full(type.static_shape, x.flat[0] if x.size and (checks < 0).any() else 0, x.dtype)
            whole[tuple(map(slice, x.shape))] = x
            return whole

        return list(map(enlarged, results, outputs))

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        chosen, results, runs = list(map(self._tier_of, samples)), dict[int, Tensors](), list[Run]()
        for tier in dict.fromkeys(chosen):
            (graph, engine), places = self.tiers[tier], [n for n, one in enumerate(chosen) if one == tier]
            parts = [(*map(slice, info.shape), ...) for info in shaped_for(graph, self.manifest.inputs)]
            cropped = [[x[part].copy() for x, part in zip(samples[n], parts, strict=True)] for n in places]
            runs.append(engine.run(cropped, list(map(artifact_type, shaped_for(graph, self.manifest.outputs)))))
            results |= {n: self._enlarged(own, outputs) for n, own in zip(places, runs[-1].outputs, strict=True)}
        return replace(runs[0], outputs=[results[n] for n in range(len(samples))])
