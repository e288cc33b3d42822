"""How far a quantized model's outputs are from the float model's, as wholes and part by part."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from converters.engines.reference import Arrays
from converters.ir import Array, Graph, Value, ops
from converters.ir.types import F64, is_float
from converters.report import PartLoss, QuantizationLoss
from converters.verify.figures import class_axis, cosine, differences, largest, top1_agreement
from converters.verify.output_layout import computing_ops

_MOST_PARTS = 16
_CONFIDENT_SCORE = 0.5


@dataclass(frozen=True)
class _Part:
    op: Value
    mask: Array | None  # None for the whole output.

    def of(self, stacked: Array) -> Array:
        return stacked if self.mask is None else stacked[:, self.mask]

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


def _noise(part: _Part, actual: Array, expected: Array) -> float:
    """The power of the error as a share of the signal's. Of integers, such as classes, the share that differs."""
    if not is_float(expected.dtype):
        return float(np.mean(actual != expected)) if expected.size else 0
    with np.errstate(all="ignore"):
        error = float(np.square(differences(actual, expected)).sum())
        signal = float(np.square(expected[np.abs(expected) < 1e30].astype(F64)).sum())
    if part.op.prim is ops.sigmoid:  # A detector that finds nothing has next to no signal, and has lost nothing.
        signal = max(signal, len(expected) * _CONFIDENT_SCORE**2)
    return 0 if error == 0 else error / signal if signal and math.isfinite(error) else math.inf


def decibels(noise: float) -> float | None:
    return round(-10 * math.log10(noise), 2) if 0 < noise < math.inf else None


class Loss:
    def __init__(self, imported: Graph) -> None:
        self._outputs = imported.outputs
        self._parts = {name: _parts_of(x) for name, x in imported.outputs.items() if x.size}

    def _stacked(self, runs: Sequence[Arrays]) -> dict[str, Array]:
        return {name: np.stack([run[name] for run in runs]) for name in self._parts}

    def noises(self, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> Mapping[str, float]:
        """By a description of each part."""
        got, want = self._stacked(actual), self._stacked(expected)
        return {
            f'output "{name}"' + ("" if part.mask is None else f" at {part.place}"): _noise(
                part, part.of(got[name]), part.of(want[name])
            )
            for name, parts in self._parts.items()
            for part in parts
        }

    def worst(self, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> float:
        return max(self.noises(actual, expected).values(), default=0)

    def by_output(self, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> list[QuantizationLoss]:
        got, want = self._stacked(actual), self._stacked(expected)
        return [self._of_output(name, got[name], want[name]) for name in self._parts]

    def _of_output(self, name: str, got: Array, want: Array) -> QuantizationLoss:
        def figures(part: _Part) -> dict[str, float | None]:
            own, theirs = part.of(got), part.of(want)
            return {
                "snr_db": decibels(_noise(part, own, theirs)),
                "max_abs_error": largest(np.abs(differences(own, theirs))),
                "cosine": cosine(own, theirs) if is_float(theirs.dtype) else None,
            }

        parts = self._parts[name]
        whole = parts[0] if parts[0].mask is None else _Part(self._outputs[name], None)
        loss = QuantizationLoss(name=name, **figures(whole))
        if (axis := class_axis(name, self._outputs[name])) is not None and parts[0].mask is None:
            loss.top1_agreement = round(top1_agreement(got, want, axis + 1), 6)
        for part in (part for part in parts if part.mask is not None):
            node = part.op.origins[0].node if part.op.origins else None
            loss.parts.append(PartLoss(place=part.place, node=node, **figures(part)))
        return loss
