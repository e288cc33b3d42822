"""Runs a model on ONNX Runtime for calibration. Only summaries of its tensors leave the helper process."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.isolation import engine_process
from converters.engines.onnx.runtimes import open_session
from converters.engines.reference import Arrays
from converters.ir import Array
from converters.ir.ops import Window
from converters.ir.symbols import static
from converters.ir.types import F32, F64, U32, ceil_divide

# A float's first bits are its bin, so bins are 3% wide, and need no range to be known first.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)
DEEPEST_PART = 2048  # Time and memory for second moments then grow in step with a layer's depth.
_ROWS_AT_A_TIME = 512
_SHARE_OF_FIRST_TOKEN = 0.1
_ROWS_FOR_AN_INPUT = 32  # More rows for each of a layer's inputs improve the moments no further.


@dataclass(frozen=True)
class Histogram:
    """The non-empty bins of a tensor, in rising order. `low` and `high` are exact, and NaN if any value is."""

    values: Array
    counts: Array
    low: float
    high: float


@dataclass(frozen=True)
class Patches:
    """Says which rows a product multiplies by its weights: the windows of an image, or the rows of a matrix."""

    window: Window | None = None
    groups: int = 1
    is_text: bool = False  # The rows are a text's tokens.

    def depth(self, channels: int) -> int:
        return channels // self.groups * math.prod(self.window.sizes if self.window else ())

    def some_of(self, x: Array, most: int, random: np.random.Generator) -> Array:
        """Returns up to `most` rows, as [groups, rows, depth]."""
        if not x.size:
            return np.zeros((self.groups, 0, self.depth(x.shape[-1])), x.dtype)
        if self.is_text:
            return _with_first_token(x.reshape(-1, x.shape[-1])[:most])[None]
        window = self.window or Window.plain((1,))
        x = x if self.window else x.reshape(1, -1, x.shape[-1])
        shape = (len(x), *map(static, window.output_space(x.shape[1:-1])))
        count, padded = math.prod(shape), np.pad(x, [(0, 0), *window.pads, (0, 0)])
        batch, *places = np.unravel_index(np.sort(random.choice(count, min(count, most), replace=False)), shape)
        taps = np.indices(window.sizes).reshape(window.rank, 1, -1)
        at = [one[:, None] * window.strides[n] + taps[n] * window.dilations[n] for n, one in enumerate(places)]
        rows: Array = padded[(batch[:, None], *at)].reshape(
            len(batch), taps.shape[-1], self.groups, x.shape[-1] // self.groups
        )
        return rows.transpose(2, 0, 1, 3).reshape(self.groups, len(batch), self.depth(x.shape[-1]))


def _with_first_token(rows: Array) -> Array:
    """Gives the first row a fixed share of the power.

    Every later token attends to the first, so its errors reach them all. In some layers its values are also a
    thousand times larger than theirs, and would be all that the moments describe.
    """
    first, others = (float(np.square(x, dtype=F64).sum()) for x in (rows[:1], rows[1:]))
    factor = math.sqrt(_SHARE_OF_FIRST_TOKEN * others / first) if first and 0 < others < math.inf else 1
    return np.concatenate([rows[:1] * factor, rows[1:]])


@dataclass
class Moments:
    """The sums of the products of a layer's inputs. Only the blocks along the diagonal are kept, for a deep layer."""

    parts: list[Array]  # Each is [groups, depth of the part, depth of the part].
    rows: int

    def add(self, rows: Array) -> None:
        rows = np.ascontiguousarray(rows)  # With its groups innermost, NumPy's product is 20 times slower.
        for number, own in enumerate(np.array_split(rows, ceil_divide(rows.shape[-1], DEEPEST_PART), axis=-1)):
            products = (own[0].T @ own[0])[None] if len(own) == 1 else own.swapaxes(1, 2) @ own
            if self.rows:
                self.parts[number] += products
            else:
                self.parts.append(products)
        self.rows += rows.shape[1]


def second_moments(
    model: Path, samples: Sequence[Arrays], patches: Mapping[str, Patches], most_rows: int
) -> dict[str, Moments]:
    """Sums over up to about `most_rows` rows of each output, spread evenly over the samples."""
    return engine_process(_second_moments, model, samples, patches, most_rows)


def _second_moments(
    model: Path, samples: Sequence[Arrays], patches: Mapping[str, Patches], most_rows: int
) -> dict[str, Moments]:
    session, random = open_session(model), np.random.default_rng(0)
    found, waiting = {name: Moments([], 0) for name in patches}, {name: list[Array]() for name in patches}
    for number, sample in enumerate(samples, 1):
        for name, x in zip(patches, session.run(list(patches), dict(sample)), strict=True):
            each = ceil_divide(min(most_rows, _ROWS_FOR_AN_INPUT * patches[name].depth(x.shape[-1])), len(samples))
            waiting[name].append(patches[name].some_of(x.astype(F32, copy=False), each, random))
            if number == len(samples) or sum(rows.shape[1] for rows in waiting[name]) >= _ROWS_AT_A_TIME:
                if (rows := np.concatenate(waiting[name], axis=1)).size:
                    found[name].add(rows)
                waiting[name].clear()
    return found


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
