"""Measures how far a quantized model's outputs are from the float model's, as wholes and part by part."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel
from converters.ir import Array, Value, ops
from converters.ir.module import own_outputs
from converters.ir.types import is_float
from converters.report import PartLoss, QuantizationLoss
from converters.verify.figures import Sums, class_axis, top1_agreement
from converters.verify.output_layout import computing_ops

_Pairs = list[tuple[Array, Array]]  # One output of the quantized model and of the float one, for each run.
_MOST_PARTS = 16
_CONFIDENT_SCORE = 0.5
_MASK_VALUE = 1e30  # Values of this size are no signal.


@dataclass(frozen=True)
class _Part:
    op: Value
    mask: Array | None  # None for the whole output.

    def of(self, pairs: _Pairs) -> Iterator[tuple[Array, Array]]:
        return iter(pairs) if self.mask is None else ((got[self.mask], want[self.mask]) for got, want in pairs)

    @property
    def place(self) -> str:
        """The smallest box that holds it, as NumPy writes a slice."""
        assert self.mask is not None
        spans = []
        for at, length in zip(np.nonzero(self.mask), self.mask.shape, strict=True):
            spans.append(":" if (at.min(), at.max() + 1) == (0, length) else f"{at.min()}:{at.max() + 1}")
        return f"[{', '.join(spans)}]"


def _parts_of(output: Value) -> list[_Part]:
    numbers, computing = computing_ops(output)
    found = [int(number) for number in np.unique(numbers)]
    parts = [_Part(computing[n], np.broadcast_to(numbers == n, output.static_shape)) for n in found]
    parts = [part for part in parts if not part.op.is_constant]
    return parts if 1 < len(found) <= _MOST_PARTS and parts else [_Part(computing[found[0]], None)]


def _noise(part: _Part, pairs: _Pairs) -> float:
    """Returns the noise-to-signal power ratio. For integers, such as classes, returns the share that differs."""
    if not is_float(pairs[0][1].dtype):
        differing, size = np.sum([((got != want).sum(), want.size) for got, want in part.of(pairs)], axis=0)
        return float(differing / max(size, 1))
    sums = Sums.of(part.of(pairs), _MASK_VALUE)
    error, signal = sums.errors, sums.signal
    if part.op.prim is ops.sigmoid:  # A detector that finds nothing has next to no signal, and has lost nothing.
        signal = max(signal, len(pairs) * _CONFIDENT_SCORE**2)
    return 0 if error == 0 else error / signal if signal and math.isfinite(error) else math.inf


def decibels(noise: float) -> float | None:
    return round(-10 * math.log10(noise), 2) if 0 < noise < math.inf else None


class Loss:
    def __init__(self, model: BoundModel) -> None:
        """Finds the outputs' parts. Runs of other shapes than those of `model` are measured as wholes."""
        self._outputs = {name: model.graph.outputs[name] for name in own_outputs(model.module.main)}
        self._parts = {name: _parts_of(x) for name, x in self._outputs.items() if x.size}

    def _pairs(self, name: str, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> tuple[_Pairs, _Pairs, _Pairs]:
        """Sorts the runs: those of the usual shape, those of another, and those whose data decides unequal shapes."""
        found: tuple[_Pairs, _Pairs, _Pairs] = [], [], []
        for got, want in ((a[name], np.asarray(b[name])) for a, b in zip(actual, expected, strict=True)):
            found[2 if got.shape != want.shape else int(want.shape != self._outputs[name].shape)].append((got, want))
        if not (found[0] or found[1]):  # The values must be measured somehow, so as far as they overlap.
            for got, want in found[2]:
                overlap = tuple(map(slice, np.minimum(got.shape, want.shape)))
                found[1].append((got[overlap], want[overlap]))
        return found

    def noises(self, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> Mapping[str, float]:
        """Returns the noise of each part of each output, by a description of the part."""
        noises = {}
        for name, parts in self._parts.items():
            usual, others, unequal = self._pairs(name, actual, expected)
            if usual:
                for part in parts:
                    place = "" if part.mask is None else f" at {part.place}"
                    noises[f'output "{name}"{place}'] = _noise(part, usual)
            if others:
                place, whole = " at other sizes" if usual else "", _Part(parts[0].op, None)
                noises[f'output "{name}"{place}'] = _noise(whole, others)
            if unequal:
                errors = sum((got.size - want.size) ** 2 for got, want in unequal)
                signal = sum(np.size(run[name]) ** 2 for run in expected)
                noises[f'the size of output "{name}"'] = errors / max(signal, 1)
        return noises

    def worst(self, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> float:
        return max(self.noises(actual, expected).values(), default=0)

    def by_output(self, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> list[QuantizationLoss]:
        return [self._of_output(name, *self._pairs(name, actual, expected)[:2]) for name in self._parts]

    def _of_output(self, name: str, usual: _Pairs, others: _Pairs) -> QuantizationLoss:
        pairs = usual or others

        def figures(part: _Part) -> dict[str, float | None]:
            sums = Sums.of(part.of(pairs))
            return {
                "snr_db": decibels(_noise(part, pairs)),
                "max_abs_error": sums.peak if math.isfinite(sums.peak) else None,
                "cosine": sums.cosine if is_float(pairs[0][1].dtype) else None,
            }

        parts = self._parts[name] if usual else [_Part(self._outputs[name], None)]
        whole = parts[0] if parts[0].mask is None else _Part(self._outputs[name], None)
        loss = QuantizationLoss(name=name, **figures(whole))
        if usual and (axis := class_axis(name, self._outputs[name])) is not None and parts[0].mask is None:
            loss.top1_agreement = round(float(np.mean([top1_agreement(got, want, axis) for got, want in usual])), 6)
        for part in (part for part in parts if part.mask is not None):
            node = part.op.origins[0].node if part.op.origins else None
            loss.parts.append(PartLoss(place=part.place, node=node, **figures(part)))
        return loss
