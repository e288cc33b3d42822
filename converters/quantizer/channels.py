"""Finds the channels whose scale may change, since whatever writes them and whatever reads them can undo that.

A *factor* is one unknown scale. Each tensor has one for each channel of its last axis. Tensors that ops such as ReLU,
pools, sums and concats connect have factors in common.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from converters.ir import Array, Value, ops
from converters.ir.symbols import example_of, is_symbolic, static
from converters.ir.types import F32
from converters.quantizer.calibration import evaluated
from converters.quantizer.layers import Layer, Layers

# How a tensor's writer divides it by its factors: in its weights; by one more multiplication, which a norm takes in for
# free, and for which an activation function or a gate is widened to 16 bits; or by one number, which only changes the
# tensor's scale.
Way = Literal["weights", "norm", "widened", "uniform"]

FIXED = 0  # The factor that is always 1.
_SPATIAL = (ops.pool, ops.average_pool, ops.prelu, ops.convert)
_ALONG_AXES = (ops.mean, ops.reduce, ops.resize, ops.resize_nearest, ops.reverse)


def has_constant_weights(layer: Layer) -> bool:
    x, weights, *_ = layer.core.operands if layer.kind == "product" else (layer.core, layer.core)
    return weights.is_constant and not x.is_constant and (layer.core.prim is not ops.matmul or weights.rank == 2)


def gate_of(layer: Layer) -> Value | None:
    """Returns the smaller operand of a product of an image and a number for each of its channels."""
    if layer.ops != [layer.core] or layer.core.prim is not ops.multiply or len(layer.reads) != 2:
        return None
    gate, x = sorted(layer.reads, key=lambda x: example_of(x.size))
    return gate if x.shape == layer.result.shape != gate.shape and gate.shape[-1] == x.shape[-1] else None


def _clamps_at_zero(op: Value) -> bool:
    return op.prim is not ops.clamp or {op.attrs["low"], op.attrs["high"]} <= {0, math.inf, -math.inf}


def _commutes_with_scaling(layer: Layer) -> bool:
    """True for a unary layer whose ops all do so, such as a ReLU or a leaky one."""
    points = np.array([[-1], [1]], F32) * np.exp2(np.arange(-20, 21, dtype=F32))
    slopes = evaluated(layer, points.ravel()).reshape(points.shape) / points
    return bool(np.isfinite(slopes).all() and (slopes == slopes[:, :1]).all())


def _keeps_channels(op: Value, x: Value) -> bool:
    """True if each channel of the result depends only on that channel of `x`, and in proportion."""
    if not (x.rank and op.rank) or op.shape[-1] != x.shape[-1]:
        return False
    if op.prim is ops.transpose:
        return bool(op.attrs["perm"][-1] == op.rank - 1)
    if op.prim in _ALONG_AXES:
        return op.rank - 1 not in op.attrs["axes"] and op.attrs.get("kind") != "product"
    if op.prim is ops.pad:
        return bool(op.attrs["value"] == 0)
    if op.prim is ops.prelu:
        return op.operands[1].is_constant
    return op.prim in (*_SPATIAL, ops.reshape, ops.broadcast, ops.multiply, ops.divide) and _clamps_at_zero(op)


@dataclass
class ChannelFactors:
    layers: Layers
    widens: Container[str] | None  # The names of the layers that may take 16 bits. None stands for all.
    factors: dict[Value, Array] = field(default_factory=dict)
    writers: dict[Value, Way] = field(default_factory=dict)
    readers: dict[Value, list[Layer]] = field(default_factory=dict)  # These multiply their weights by the factors.
    _parents: list[int] = field(default_factory=lambda: [FIXED])

    def __post_init__(self) -> None:
        graph = self.layers.graph
        for x in graph.inputs.values():
            self._start(x, "uniform")
        for op in graph.ops:
            if op in self.layers.views:
                self._through_view(op, self.layers.views[op][0])
            elif layer := self.layers.by_result.get(op):
                self._through_layer(layer)
        self._fix(*graph.outputs.values())
        roots = np.array([self._root(number) for number in range(len(self._parents))])
        self.factors = {x: roots[numbers] for x, numbers in self.factors.items()}

    def _root(self, number: int) -> int:
        while (parent := self._parents[number]) != number:
            self._parents[number] = number = self._parents[parent]
        return number

    def _join(self, first: Array, second: Array) -> None:
        for pair in set(zip(first.tolist(), second.tolist(), strict=True)):
            low, high = sorted(map(self._root, pair))
            self._parents[high] = low

    def _fix(self, *values: Value) -> None:
        for numbers in (self.factors[x] for x in values if x in self.factors):
            self._join(numbers, np.full_like(numbers, FIXED))

    def _start(self, x: Value, way: Way) -> None:
        is_data = x not in self.layers.bounds and x not in self.layers.sentinels
        if x.dtype == F32 and x.rank and isinstance(channels := x.shape[-1], int) and channels and is_data:
            own = np.arange(channels) * (way != "uniform") + len(self._parents)
            self._parents += range(own[0], own[-1] + 1)
            self.factors[x], self.writers[x] = own, way

    def _through_view(self, op: Value, x: Value) -> None:
        if x not in self.factors or op.dtype != F32:
            self._fix(x)
        elif op.prim is ops.slice_ and not is_symbolic((start := op.attrs["starts"][-1], op.shape[-1])):
            self.factors[op] = self.factors[x][start :: op.attrs["strides"][-1]][: static(op.shape[-1])]
        elif _keeps_channels(op, x) or (op.prim is ops.clamp and _clamps_at_zero(op)):
            self.factors[op] = self.factors[x]
        else:
            self._fix(x)

    def _passed_on(self, layer: Layer) -> Array | None:
        """Returns the result's factors, if the layer passes on those of what it reads."""
        core, reads = layer.core, layer.reads
        if not reads or layer.result.dtype != F32:
            return None
        if layer.kind == "unary":
            return self.factors.get(reads[0]) if _commutes_with_scaling(layer) else None
        if any(op.prim is not ops.clamp or not _clamps_at_zero(op) for op in layer.ops[1:]):
            return None
        if (gate := gate_of(layer)) is not None:
            self._fix(gate)
            x = next(x for x in reads if x is not gate)
            is_after_activation = x in self.layers.by_result and self.writers.get(x) in ("widened", "uniform")
            return None if is_after_activation and self._may_widen(layer) else self.factors.get(x)
        if core.prim in (ops.add, ops.subtract, ops.maximum, ops.minimum, ops.concat):
            if any(x not in self.factors for x in core.operands):
                return None
            own = [self.factors[x] for x in core.operands]
            if core.prim is ops.concat and core.attrs["axis"] == core.rank - 1:
                return np.concatenate(own)
            if len({len(numbers) for numbers in own}) > 1:
                return None
            for numbers in own[1:]:
                self._join(own[0], numbers)
            return own[0]
        is_linear = core.prim not in (ops.multiply, ops.divide) and _keeps_channels(core, reads[0])
        return self.factors.get(reads[0]) if len(reads) == 1 and is_linear else None

    def _through_layer(self, layer: Layer) -> None:
        result = layer.result
        if has_constant_weights(layer):
            self.readers.setdefault(layer.core.operands[0], []).append(layer)
        elif (passed := self._passed_on(layer)) is not None:
            self.factors[result] = passed
            return
        else:
            self._fix(*layer.reads)
        if has_constant_weights(layer) and all(map(_clamps_at_zero, layer.ops)):
            self._start(result, "weights")
        elif layer.kind == "norm" and result.prim is not ops.clamp:
            self._start(result, "norm")
        else:
            can_divide = layer.kind == "unary" or has_constant_weights(layer) or gate_of(layer) is not None
            self._start(result, "widened" if can_divide and self._may_widen(layer) else "uniform")

    def _may_widen(self, layer: Layer) -> bool:
        return self.widens is None or layer.origins[0].node in self.widens
