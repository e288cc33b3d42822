"""Rounds constants to integers."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from converters.engines.onnx.observing import Moments, Patches
from converters.engines.reference import Arrays
from converters.ir import Array, DType, Graph, Value, constant, ops
from converters.ir.types import F32, F64, I8, I32, highest
from converters.quantizer.error_feedback import rounded_with_feedback
from converters.quantizer.simulator import Simulator

_MOST_ROWS = 4096  # Of a layer's input, for its second moments.
_SMALLEST_SCALE = 1e-20
_FAINTEST = 2.0**-12  # The least scale, relative to the largest channel's. A finer one only makes the bias overflow.


@dataclass(frozen=True, eq=False)
class Rounded:
    """A symmetrically quantized constant."""

    stored: Array
    scale: Array  # Broadcasts.

    @classmethod
    def of(cls, real: Array, axis: int | None, dtype: DType = I8, least: Array | float = 0) -> "Rounded":
        """Quantizes per channel along `axis`, or per tensor if that is None, with scales of at least `least`."""
        others = tuple(other for other in range(real.ndim) if other != axis)
        peak = np.maximum(real.max(others, keepdims=True), -real.min(others, keepdims=True))
        peak = np.maximum(peak, peak.max() * _FAINTEST)
        scale = np.maximum(peak / highest(dtype), np.maximum(least, _SMALLEST_SCALE), dtype=F32)
        return cls(np.rint(real / scale).astype(dtype), scale)

    def dequantized(self) -> Value:
        zero = np.zeros(self.scale.shape, self.stored.dtype)
        return ops.dequantize(constant(self.stored), constant(self.scale), constant(zero))


def mean_result(product: Value, weights: Array, channel_means: Array) -> Array:
    """Returns the mean of each output channel, with these weights and no bias. Padding is ignored."""
    means = channel_means.reshape(-1).astype(F32)
    if product.prim is ops.matmul:
        return np.asarray((means @ weights).reshape(-1, weights.shape[-1]).mean(0))
    groups, window = product.attrs["groups"], product.attrs["window"]
    by_input = weights.sum(tuple(range(1, weights.ndim - 1))).reshape(groups, len(weights) // groups, -1)
    total = np.einsum("goi,gi->go", by_input, means.reshape(groups, -1)).reshape(-1)
    return np.asarray(total / np.prod(window.strides) if product.prim is ops.conv_transpose else total)


def bias_in_sums(bias: Array, unit: Array) -> Value:
    """Quantizes a bias to int32 at the accumulator's scale, as runtimes expect. It stays float if it doesn't fit."""
    with np.errstate(all="ignore"):
        whole = np.rint(bias.astype(F64) / unit)
    if not (np.abs(whole) < 2**30).all():
        return constant(bias, F32)
    return Rounded(whole.astype(I32), unit).dequantized()


def by_input_channel(product: Value, weights: Array) -> Array:
    """Views a product's weights as [groups, outputs, taps, inputs]."""
    if product.prim is ops.matmul:
        return weights.T[None, :, None]
    return weights.reshape(product.attrs["groups"], len(weights) // product.attrs["groups"], -1, weights.shape[-1])


def _digest(weights: Value) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(weights.array).data).digest()


class WeightRounder:
    """Rounds each constant once. The 8-bit weights of a layer get error feedback, from that layer's inputs."""

    def __init__(self, simulator: Simulator, samples: Sequence[Arrays]) -> None:
        self._simulator, self._samples = simulator, samples
        self._rounded: dict[tuple[Value, int | None, DType], Rounded] = {}
        self._by_content: dict[bytes, Rounded] = {}  # Another form of the graph has the same weights.

    def __call__(self, x: Value, axis: int | None, dtype: DType = I8) -> Rounded:
        if (x, axis, dtype) not in self._rounded:
            self._rounded[x, axis, dtype] = Rounded.of(x.array, axis, dtype)
        return self._rounded[x, axis, dtype]

    def prepare(self, graph: Graph, products: Iterable[Value]) -> None:
        """Rounds the weights of these convolutions and dense layers, unless several layers share them."""
        own = [op for op in products if op.prim is not ops.conv_transpose and graph.has_one_use(op.operands[1])]
        digests, waiting = {op: _digest(op.operands[1]) for op in own}, dict[tuple[Value, Patches], list[Value]]()
        for op in (op for op in own if digests[op] not in self._by_content):
            waiting.setdefault((op.operands[0], Patches(op.attrs.get("window"), op.attrs.get("groups", 1))), []).append(
                op
            )
        for key, moments in self._simulator.moments(graph, list(waiting), self._samples, _MOST_ROWS):
            self._by_content |= {digests[op]: self._with_feedback(op, moments) for op in waiting[key]}
        self._rounded |= {(op.operands[1], output_axis(op), I8): self._by_content[digests[op]] for op in own}

    def _with_feedback(self, product: Value, moments: Moments) -> Rounded:
        weights = product.operands[1].array
        nearest = Rounded.of(weights, output_axis(product))
        real, stored = by_input_channel(product, weights), np.empty(weights.shape, I8)
        scales = nearest.scale.reshape(len(real), -1, 1)
        rounded = rounded_with_feedback(real.reshape(*real.shape[:2], -1), scales, (-127, 127), moments)
        by_input_channel(product, stored)[...] = rounded.reshape(real.shape)
        return Rounded(stored, nearest.scale)


def output_axis(product: Value) -> int:
    """Returns the axis of a product's weights along which the output channels run."""
    return product.operands[1].rank - 1 if product.prim is ops.matmul else 0
