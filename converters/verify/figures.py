"""The figures by which people judge how close two results are."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from converters.ir import Array, Value, ops
from converters.ir.types import F64, is_float


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def largest(values: Array) -> float | None:
    return float(values.max(initial=0)) if np.isfinite(values).all() else None


def differences(actual: Array, expected: Array) -> Array:
    """Returns actual − expected. Equal infinities, and NaN on both sides, differ by 0."""
    with np.errstate(all="ignore"):
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        return np.where(same, 0, actual.astype(F64) - expected.astype(F64))


def snr_db(signal: Array, errors: Array) -> float | None:
    with np.errstate(all="ignore"):
        ratio = 20 * np.log10(np.divide(rms(signal[np.isfinite(signal)]), rms(errors)))
    return round(float(ratio), 2) if np.isfinite(ratio) else None


@dataclass
class Sums:
    """What the figures need of any number of results. They are added one at a time, which bounds the memory."""

    count: int = 0
    errors: float = 0  # The sum of their squares.
    peak: float = 0
    # The rest counts only the elements whose expected values are under the ceiling.
    counted: int = 0
    signal: float = 0
    own: float = 0
    overlap: float = 0

    @classmethod
    def of(cls, pairs: Iterable[tuple[Array, Array]], ceiling: float = np.inf) -> "Sums":
        """Takes pairs of an actual and an expected result."""
        sums = cls()
        for actual, expected in pairs:
            with np.errstate(all="ignore"):
                errors, wide = np.abs(differences(actual, expected)), expected.astype(F64)
                a, b = actual[kept := np.abs(wide) < ceiling].astype(F64), wide[kept]
                sums.count, sums.counted = sums.count + errors.size, sums.counted + b.size
                sums.errors += float(np.square(errors).sum())
                sums.peak = float(np.maximum(sums.peak, errors.max(initial=0)))
                sums.signal += float((b * b).sum())
                sums.own += float((a * a).sum())
                sums.overlap += float((a * b).sum())
        return sums

    @property
    def snr_db(self) -> float | None:
        with np.errstate(all="ignore"):
            ratio = 10 * np.log10(np.divide(self.signal, self.counted) / np.divide(self.errors, self.count))
        return round(float(ratio), 2) if np.isfinite(ratio) else None

    @property
    def cosine(self) -> float | None:
        with np.errstate(all="ignore"):
            similarity = self.overlap / np.sqrt(self.own) / np.sqrt(self.signal)
        return round(float(similarity), 8) if np.isfinite(similarity) else None


def class_axis(name: str, output: Value) -> int | None:
    """Guesses the class axis of a softmax, of a batch of vectors, or of an output whose name suggests scores."""
    shape, last = output.static_shape, output
    while last.prim in (ops.convert, ops.dequantize, ops.quantize):
        last = last.operands[0]
    if last.prim is ops.softmax and len(last.attrs["axes"]) == 1:
        axis: int = last.attrs["axes"][0]
    elif not is_float(last.dtype) or not shape or re.search("embed|hidden|feature|pool|box", name, re.IGNORECASE):
        return None
    elif len(shape) == 2 or shape[2:] == (1, 1):
        axis = 1
    elif re.search("logit|prob|class|score", name, re.IGNORECASE):
        axis = 1 if len(shape) == 4 else len(shape) - 1
    else:
        return None
    return axis if shape[axis] > 1 and output.size else None


def top1_agreement(actual: Array, expected: Array, axis: int) -> float:
    """Returns the share of rows with the same top class. If classes tie in the source's result, any of them counts."""
    chosen = np.take_along_axis(expected, actual.argmax(axis, keepdims=True), axis)
    return float(np.mean(~(chosen < expected.max(axis, keepdims=True))))
