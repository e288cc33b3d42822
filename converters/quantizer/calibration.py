"""Calibration: measures the range of each tensor, and chooses its scale and zero point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from converters.diagnostics import Code, ConversionError, NodeError
from converters.engines.onnx.observing import Histogram
from converters.engines.reference import Arrays
from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.builder import building
from converters.ir.ops import Quantization
from converters.ir.rewrite import substituted
from converters.ir.symbols import most_of
from converters.ir.types import F32, is_float, is_integer
from converters.options import Calibration
from converters.passes.value_ranges import Range, hull
from converters.quantizer.layers import Layer, Layers
from converters.quantizer.masks import is_added_to_logits
from converters.quantizer.ranges import METHODS, exact_grid_over, grid_over, without_flat_ends
from converters.quantizer.simulator import Simulator

CONTROL_FLOW = "it is a loop or a conditional"

_NO_BOUND = 2**24  # A size this large is unbounded, even after strides have reduced it.
_HEADROOM = 2  # 16 bits can spare one for inputs that go beyond the samples.
_MARGIN = 1.25  # The headroom in 8 bits, for outputs and scores. If clipped, the top classes would tie.
_UNLIKE = 8  # With ranges this far apart, one scale costs the smaller tensor three of its bits.


@dataclass
class Calibrated:
    layers: Layers
    bounds: Mapping[Value, Range]  # The ranges of the tensors that are not data.
    histograms: Mapping[Value, Histogram]  # For the data tensors, and for the slices that layers read.
    channel_means: Mapping[Value, Array]  # For the input of each layer with weights.
    sentinels: set[Value]  # Tensors that hold mask values such as −1e9.
    _ranges: dict[tuple[Value, Calibration], Range] = field(default_factory=dict)

    def seen(self, x: Value) -> Range:
        x, factor = self._measured(x)
        return (self.bounds[x] if x in self.bounds else METHODS["minmax"](self.histograms[x])).times(factor)

    def _measured(self, x: Value) -> tuple[Value, float]:
        factor = 1.0
        while x in self.layers.views and x not in self.histograms:
            x, own = self.layers.views[x]
            factor *= own
        return x, factor

    def why_float(self, layer: Layer) -> str | None:
        if layer.result.regions or layer.result.prim is ops.get_result:
            return CONTROL_FLOW
        if layer.kind == "other":
            return "it has no integer form"
        if self._sums_without_bound(layer):
            return "it sums along a dimension that has no bound, so no samples show its range"
        for x in (self.layers.root(x)[0] for x in (*layer.reads, layer.result) if x.dtype == F32):
            if x in self.sentinels:
                return "it works on a mask's stand-in for infinity"
            if x in self.bounds and not self.bounds[x].span < 2**15:
                return "it works on indices or sizes, which have no known range"
        return None

    def _sums_without_bound(self, layer: Layer) -> bool:
        """True if the layer sums over an unbounded dimension. Attention is exempt, since its weights add up to 1."""
        op = layer.core
        if op.prim is ops.matmul and not any(map(self._holds_probabilities, op.operands)):
            return most_of(op.operands[0].shape[-1]) >= _NO_BOUND
        is_sum = op.prim is ops.reduce and op.attrs["kind"] == "sum"
        return is_sum and any(most_of(op.operands[0].shape[axis]) >= _NO_BOUND for axis in op.attrs["axes"])

    def is_far_narrower_than_its_root(self, x: Value) -> bool:
        root, factor = self.layers.root(x)
        return 0 < self.seen(x).span * _UNLIKE < self.seen(root).span * factor

    def has_unlike_parts(self, layer: Layer) -> bool:
        if layer.result.prim is not ops.concat:
            return False
        spans = [1 if self._holds_probabilities(x) else self.seen(x).span for x in layer.reads]
        return len(spans) > 1 and 0 < min(spans) * _UNLIKE < max(spans)

    def _holds_probabilities(self, x: Value) -> bool:
        layer = self.layers.by_result.get(self.layers.root(x)[0])
        return layer is not None and layer.gives_probabilities

    def grid(self, x: Value, bits: int, method: Calibration) -> Quantization:
        x, factor = self._measured(x)
        if x in self.bounds:
            return exact_grid_over(self.bounds[x].times(factor), bits)
        if bits == 16:
            is_bounded = self._holds_probabilities(x) and x in self.layers.by_result
            return grid_over((Range(0, 1) if is_bounded else self.seen(x).times(_HEADROOM)).times(factor), bits)
        return grid_over(self._range(x, method).times(factor), bits)

    def _range(self, x: Value, method: Calibration) -> Range:
        if (x, method) not in self._ranges:
            self._ranges[x, method] = self._chosen_range(x, method)
        return self._ranges[x, method]

    def _chosen_range(self, x: Value, method: Calibration) -> Range:
        readers = [layer for layer, _ in self.layers.readers.get(x, ())]
        if x in self.layers.delivered:  # The samples may have no confident score, and the best score is what counts.
            return Range(0, 1) if self._holds_probabilities(x) else self.seen(x).times(_MARGIN)
        if any(layer.kind in ("softmax", "test") for layer in readers):
            return self.seen(x).times(_MARGIN)
        if len(readers) != 1 or readers[0].kind != "unary" or self.layers.root(readers[0].reads[0])[1] != 1:
            return METHODS[method](self.histograms[x])
        (reader,), seen = readers, self.seen(x)
        if reader.result not in self.layers.delivered:
            covered = METHODS[method](self.histograms[x])
        else:
            covered = hull([seen, Range(0, -seen.low)]) if reader.gives_probabilities else seen
        return without_flat_ends(covered, lambda points: evaluated(reader, points))


def evaluated(layer: Layer, points: Array) -> Array:
    with building():
        (result,) = substituted([layer.result], {layer.reads[0]: constant(points)})
    return result.array.reshape(-1)


def _known_bounds(layers: Layers) -> dict[Value, Range]:
    bounds = dict(layers.bounds)
    for layer in layers.all:
        if layer.kind == "cast" and layer.result not in bounds and is_integer((x := layer.core.operands[0]).dtype):
            bounds[layer.result] = Range.of_type(x.dtype)
    return bounds


def calibrate(layers: Layers, samples: Sequence[Arrays], simulator: Simulator) -> Calibrated:
    graph, bounds = layers.graph, _known_bounds(layers)
    slices = [op for op in layers.views if op.prim is ops.slice_]
    data = [x for x in (*layers.roots, *slices) if layers.root(x)[0] not in bounds]
    weighted = [layer.core for layer in layers.all if layer.kind == "product" and layer.core.operands[1].is_constant]
    with building():
        observed = {x: x.astype(F32) for x in data}
        means = {x: ops.mean(x, axes=range(x.rank - 1)) for x in (op.operands[0] for op in weighted)}
    histograms, channel_means = simulator.observe(graph, observed, means, samples)
    sentinels = layers.sentinels | {x for x, seen in histograms.items() if not max(-seen.low, seen.high) < 1e30}
    return Calibrated(layers, bounds, histograms, channel_means, sentinels)


def require_finite(graph: Graph, samples: Sequence[Arrays]) -> None:
    """Refuses samples with NaN or infinities, except −∞ in an additive mask. Raises ConversionError."""
    for name, x in graph.inputs.items():
        for number, sample in enumerate(samples if is_float(x.dtype) else ()):
            others = sample[name][~np.isfinite(sample[name])]
            if others.size and not ((others == -np.inf).all() and is_added_to_logits(graph, x)):
                reason = f"sample {number} holds {'NaN' if np.isnan(others).any() else 'an infinity'}"
                refusal = NodeError(reason, "Calibrate on valid inputs.", Code.CALIBRATION_FAILED)
                raise ConversionError(refusal.at(name, "Input"))
