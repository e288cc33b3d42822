"""Runs a model on ONNX Runtime for calibration. Only summaries of its tensors leave the helper process."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.isolation import engine_process
from converters.engines.onnx.runtimes import open_session
from converters.engines.reference import Arrays
from converters.ir import Array
from converters.ir.types import F32, F64, U32

# A float's first bits are its bin, so bins are 3% wide, and need no range to be known first.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)


@dataclass(frozen=True)
class Histogram:
    """The non-empty bins of a tensor, in rising order. `low` and `high` are exact, and NaN if any value is."""

    values: Array
    counts: Array
    low: float
    high: float


def observe(
    model: Path, samples: Sequence[Arrays], averaged: Container[str]
) -> tuple[dict[str, Histogram], dict[str, Array]]:
    """Returns a histogram of each output, or for those in `averaged`, the mean over the samples."""
    return engine_process(_observe, model, samples, averaged)


def _observe(
    model: Path, samples: Sequence[Arrays], averaged: Container[str]
) -> tuple[dict[str, Histogram], dict[str, Array]]:
    session = open_session(model)
    names = [output.name for output in session.get_outputs()]
    counts = {name: np.zeros(_BINS, np.int64) for name in names if name not in averaged}
    ends = dict.fromkeys(counts, (np.inf, -np.inf))
    means: dict[str, Array] = {}
    for sample in samples:
        for name, x in zip(names, session.run(names, dict(sample)), strict=True):
            if name in averaged:
                means[name] = means.get(name, 0) + np.nan_to_num(x.astype(F64)) / len(samples)  # NaN if it is empty.
            else:
                counts[name] += np.bincount(x.reshape(-1).view(U32) >> _DROPPED_BITS, minlength=_BINS)
                ends[name] = x.min(initial=ends[name][0]), x.max(initial=ends[name][1])
    return {name: _histogram(counts[name], *map(float, ends[name])) for name in counts}, means


def _histogram(counts: Array, low: float, high: float) -> Histogram:
    bins = np.flatnonzero(counts).astype(U32)
    with np.errstate(invalid="ignore"):
        middles = ((bins << _DROPPED_BITS) + (1 << (_DROPPED_BITS - 1))).view(F32).astype(F64)
    order = np.argsort(middles)
    if not bins.size:  # Its data-dependent size was 0 on every sample.
        return Histogram(np.zeros(1), np.ones(1, np.int64), 0, 0)
    return Histogram(np.clip(middles[order], low, high), counts[bins][order], low, high)
