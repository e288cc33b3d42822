"""Evens out the ranges of a tensor's channels, so that one scale serves them all. The float results stay the same.

A layer divides each channel by a factor, and the layers that read the channel multiply their weights by it. That moves
error from the activations to those weights, so each group of tensors gets the strength at which the sum is least.
This follows cross-layer equalization (Nagel et al., 2019) and SmoothQuant (Xiao et al., 2022).
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from converters.engines.reference import Arrays
from converters.ir import Array, Value, constant, ops
from converters.ir.builder import building
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32
from converters.quantizer.channels import FIXED, ChannelFactors, gate_of, has_constant_weights
from converters.quantizer.layers import Layer, Layers
from converters.quantizer.simulator import Simulator
from converters.quantizer.weights import by_input_channel

_STRENGTHS = (0.25, 0.5, 0.75)  # At 1, every channel would clip as soon as an input is unlike the samples.
_TYPICAL = 0.25  # Channels below this quantile are left as they are, for the same reason.
_LEAST_GAIN = 1.25  # In noise power.
_STEPS_TO_THE_PEAK = 180  # Between the 127 of a signed tensor and the 255 of a rectified one.


class _Reader:
    """Estimates the noise that rounding its input and its weights leaves in a product's result."""

    def __init__(self, layer: Layer, peaks: Array, powers: Array) -> None:
        grouped = by_input_channel(layer.core, layer.core.operands[1].array)
        self._largest, self._gains = np.abs(grouped).max(2), np.square(grouped).sum((1, 2)).ravel()
        self._peaks, self._powers, self._taps = peaks, powers, grouped.shape[2]

    def noise(self, factors: Array) -> float:
        """Returns the noise relative to the signal, if the input's channels are divided by these factors."""
        by_group = factors.reshape(len(self._largest), 1, -1).astype(F32)
        steps = np.square((self._largest * by_group).max(-1) / 127).sum(1)
        of_weights = self._taps * steps @ (self._powers / factors**2).reshape(len(steps), -1).sum(1)
        of_inputs = ((self._peaks / factors).max() / _STEPS_TO_THE_PEAK) ** 2 * (self._gains @ factors**2)
        return float(of_weights + of_inputs) / 12 / max(float(self._gains @ self._powers), 1e-30)


@dataclass(frozen=True)
class Group:
    """Tensors whose factors are chosen together."""

    factors: Mapping[Value, Array]
    layers: Sequence[Layer]  # Those that write the tensors.
    widened: Sequence[Layer]  # Those of them that need 16 bits for it.
    gain: float  # The noise before, over the noise after.


def _connected(factors: Mapping[Value, Array]) -> list[list[Value]]:
    """Sorts the tensors into groups that have no factor in common."""
    groups, group_of = list[list[Value]](), np.full(1 + max(map(np.max, factors.values()), default=0), -1)
    for x, numbers in factors.items():
        if not len(own := numbers[numbers != FIXED]):
            continue
        first, *others = [number for number in np.unique(group_of[own]).tolist() if number >= 0] or [len(groups)]
        groups += [[]] * (first == len(groups))
        for other in others:
            groups[first], groups[other], group_of[group_of == other] = groups[first] + groups[other], [], first
        groups[first].append(x)
        group_of[own] = first
    return list(filter(None, groups))


class Equalizer:
    def __init__(self, layers: Layers, samples: Sequence[Arrays], simulator: Simulator) -> None:
        read = [layer.core.operands[0] for layer in layers.all if has_constant_weights(layer)]
        tensors = (x for x in (*layers.roots, *read) if x.dtype == F32 and x.rank and isinstance(x.shape[-1], int))
        with building():
            squares = {x: x * x for x in tensors} if read else {}
            peaks = {x: (peak := ops.max_(square, range(x.rank - 1))) * peak for x, square in squares.items()}
            powers = {x: ops.mean(squares[x], axes=range(x.rank - 1)) for x in read if x in squares}
        _, means = simulator.observe(layers.graph, {}, {x: x for x in (*peaks.values(), *powers.values())}, samples)
        # The fourth-power mean of each sample's peak is near the largest, but one sample moves it less.
        self._peaks, self._layers = {x: means[y].ravel() ** 0.25 for x, y in peaks.items()}, layers
        self._reader = cache(lambda one: _Reader(one, self._peaks[x := one.core.operands[0]], means[powers[x]].ravel()))

    def _best_group(self, tensors: Sequence[Value], found: ChannelFactors) -> Group | None:
        numbers = np.unique(np.concatenate([[FIXED], *(found.factors[x] for x in tensors)]))
        places, peaks = {x: np.searchsorted(numbers, found.factors[x]) for x in tensors}, np.zeros(len(numbers))
        for x in tensors:
            np.maximum.at(peaks, places[x], self._peaks.get(x, 0))
        readers = [(self._reader(layer), places[x]) for x in tensors for layer in found.readers.get(x, ())]
        if not (readers and peaks.any() and peaks.max() < 1e9):
            return None
        # A fixed channel stays as it is, so the others move toward it.
        typical = peaks[FIXED] or np.quantile(peaks[peaks > 0], _TYPICAL, method="lower")
        excess = np.maximum(peaks / typical, 1)
        # Whole tensors that differ, as the operands of a concat may, have many elements to show their ranges.
        is_by_tensor = all(found.writers.get(x, "uniform") == "uniform" for x in tensors)

        def noise(strength: float) -> float:
            return sum(reader.noise(excess[own] ** strength) for reader, own in readers) + 1e-30

        strength = min((0, *_STRENGTHS, *[1] * is_by_tensor), key=noise)
        writers = [self._layers.by_result[x] for x in tensors if x in self._layers.by_result]
        widened = [layer for layer in writers if found.writers.get(layer.result) == "widened"]
        # A widened layer also saves the rounding of its own input.
        gain = noise(0) / noise(strength) * (2 if widened else 1)
        factors = {x: excess[own] ** strength for x, own in places.items()}
        return Group(factors, writers, widened, gain) if gain >= _LEAST_GAIN else None

    def _groups(self, found: ChannelFactors) -> list[Group]:
        return list(filter(None, (self._best_group(tensors, found) for tensors in _connected(found.factors))))

    def costly_groups(self) -> list[Group]:
        """Returns the groups that take 16-bit activation functions to even out."""
        return [group for group in self._groups(ChannelFactors(self._layers, None)) if group.widened]

    def evened(self, widened_nodes: Container[str]) -> Layers:
        """Evens out all that is free, and the results of the layers of these names."""
        found = ChannelFactors(self._layers, widened_nodes)
        return _applied(found, groups) if (groups := self._groups(found)) else self._layers


def _new_constants(found: ChannelFactors, factors: Mapping[Value, Array]) -> dict[Value, dict[Value, Array]]:
    """Returns, for each op of a product's layer, the weights or the bias that take up factors."""
    constants = dict[Value, dict[Value, Array]]()
    for layer in filter(has_constant_weights, found.layers.all):
        (x, weights, *_), bias = layer.core.operands, layer.bias
        divisors = factors.get(layer.result) if found.writers.get(layer.result) == "weights" else None
        if x not in factors and divisors is None:
            continue
        constants[layer.core] = {weights: (scaled := weights.array.copy())}
        grouped = by_input_channel(layer.core, scaled)
        grouped *= factors[x].reshape(len(grouped), 1, 1, -1) if x in factors else 1
        if divisors is not None:
            grouped /= divisors.reshape(len(grouped), -1, 1, 1)
            for op in (op for op in layer.ops if bias in op.operands):
                assert bias is not None
                constants.setdefault(op, {})[bias] = bias.array / divisors
    return constants


def _applied(found: ChannelFactors, groups: Sequence[Group]) -> Layers:
    factors = {x: own for group in groups for x, own in group.factors.items() if (own != 1).any()}
    widened = {layer.result: layer for group in groups for layer in group.widened}
    constants, dividing = _new_constants(found, factors), set[Value]()

    def divided(x: Value, like: Value) -> Value:
        if like not in factors or found.writers.get(like, "weights") == "weights":
            return x
        inverses = 1 / factors[like][: None if np.ptp(factors[like]) else 1]
        return x * constant(inverses.reshape((1,) * (x.rank - 1) + (-1,)), F32)

    def rescale(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not op.operands:
            return None
        operands = {x: new[x] if x.operands else divided(new[x], x) for x in op.operands}
        operands |= {x: constant(array, F32) for x, array in constants.get(op, {}).items()}
        if op in widened and (gate := gate_of(widened[op])) is not None:  # The gate is the smaller tensor to divide.
            dividing.add(scaled := divided(operands[gate], op))
            dividing.add(result := op.with_operands(*(scaled if x is gate else operands[x] for x in op.operands)))
            return result
        result = divided(op.with_operands(*(operands[x] for x in op.operands)), op)
        dividing.update([result] * (op in widened))
        return result

    return found.layers.rewritten(rewrite_graph(found.layers.graph, rescale), dividing)
