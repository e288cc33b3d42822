"""Measures what each layer costs in accuracy, and raises the costliest until a goal is met."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from converters.engines.reference import Arrays
from converters.options import Options
from converters.quantizer.insertion import Inserter
from converters.quantizer.layers import Layer
from converters.quantizer.loss import Loss
from converters.quantizer.plan import FLOAT, WIDE_WEIGHTS, PrecisionPlan
from converters.quantizer.ranges import METHODS
from converters.quantizer.simulator import Simulator


@dataclass(frozen=True)
class Trials:
    """Evaluates plans on some samples, against the float model's results."""

    simulator: Simulator
    inserter: Inserter
    loss: Loss
    samples: Sequence[Arrays]
    expected: Sequence[Arrays]

    def first(self, count: int) -> "Trials":
        return replace(self, samples=self.samples[:count], expected=self.expected[:count])

    def noise(self, plan: PrecisionPlan) -> float:
        return self.loss.worst(self.simulator.run(self.inserter.graph_for(plan), self.samples), self.expected)


def best_calibrated(plan: PrecisionPlan, options: Options, trials: Trials) -> PrecisionPlan:
    """Tries each calibration method with and without correction of activations, since the best differs by model."""
    methods = [options.calibration] if options.calibration else list(METHODS)
    corrections = [False, True] if options.bias_correction else [False]
    plans = [replace(plan, method=method, corrects_inputs=one) for method in methods for one in corrections]
    return min(plans, key=trials.noise) if len(plans) > 1 and 8 in plan.bits.values() else plans[0]


def costs_of(plan: PrecisionPlan, trials: Trials) -> dict[Layer, float]:
    """Returns each layer's sensitivity, the highest first: its noise when all other layers are float."""
    plan, all_float = replace(plan, corrects_inputs=False), dict.fromkeys(plan.bits, FLOAT)
    quantized = {layer: bits for layer, bits in plan.bits.items() if bits != FLOAT}
    costs = {layer: trials.noise(replace(plan, bits=all_float | {layer: bits})) for layer, bits in quantized.items()}
    return dict(sorted(costs.items(), key=lambda item: -item[1]))


def _raised(plan: PrecisionPlan, layers: Sequence[Layer], bits: int) -> PrecisionPlan:
    return replace(plan, bits={**plan.bits, **dict.fromkeys(layers, bits)})


def _fewest_raised(
    plan: PrecisionPlan, ranked: Sequence[Layer], bits: int, judging: Trials, goal: float
) -> PrecisionPlan:
    """Widens the shortest prefix of `ranked` that meets the goal, or all of it if none does."""

    @cache
    def suffices(count: int) -> bool:
        return judging.noise(_raised(plan, ranked[:count], bits)) <= goal

    return _raised(plan, ranked[: bisect_left(range(len(ranked)), True, key=suffices)], bits)


def meeting_goal(
    plan: PrecisionPlan, costs: Mapping[Layer, float], goal: float, ranking: Trials, judging: Trials, takes_floats: bool
) -> PrecisionPlan:
    """Returns a plan that meets the goal, or else the nearest. At least one product always stays quantized."""
    if judging.noise(plan) <= goal:
        return plan
    narrow = [layer for layer in costs if plan.bits[layer] == 8]
    wide = _raised(plan, narrow, 16)
    if judging.noise(wide) > goal:
        ranked = list(costs_of(wide, ranking))
        if takes_floats:
            last = next((layer for layer in reversed(ranked) if layer.multiply_adds), ranked[-1])
            ranked.remove(last)
        else:
            ranked = [layer for layer in ranked if layer.kind in ("product", "embedding")]
        highest = FLOAT if takes_floats else WIDE_WEIGHTS
        wide = _fewest_raised(wide, ranked, highest, judging, goal)
        if judging.noise(wide) > goal:
            return wide
        plan = _raised(plan, [layer for layer in ranked if wide.bits[layer] == highest], highest)
    return _fewest_raised(plan, [layer for layer in narrow if plan.bits[layer] == 8], 16, judging, goal)
