"""Measures what each layer costs in accuracy, and raises the costliest until a goal is met."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from converters.engines.reference import Arrays
from converters.ir.symbols import example_of
from converters.ir.types import ceil_divide
from converters.options import Options
from converters.quantizer.equalization import Group
from converters.quantizer.insertion import Inserter
from converters.quantizer.layers import Layer
from converters.quantizer.loss import Loss
from converters.quantizer.plan import FLOAT, WIDE_WEIGHTS, PrecisionPlan
from converters.quantizer.ranges import METHODS
from converters.quantizer.simulator import Simulator
from converters.targets.compiler import Compiler

TRIALS_FOR_REPORT, TRIALS_FOR_AUTO = 40, 120
_LEAST_SAVING = 0.005  # The share of the remaining noise for which one more activation function gets 16 bits.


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


@dataclass(frozen=True)
class Sensitivities:
    """The noise of each layer when all other layers are float, the highest first."""

    noises: Mapping[Layer, float]
    measured: frozenset[Layer]  # The others have an equal share of the noise of a run of layers.


def sensitivities_of(plan: PrecisionPlan, trials: Trials, most_trials: int) -> Sensitivities:
    """Tries each layer alone if that is affordable. Otherwise it tries runs of layers, and halves the noisiest."""
    plan, all_float = replace(plan, corrects_inputs=False), dict.fromkeys(plan.bits, FLOAT)
    layers = [layer for layer, bits in plan.bits.items() if bits != FLOAT]

    def noise(run: Sequence[Layer]) -> float:
        return trials.noise(replace(plan, bits=all_float | {layer: plan.bits[layer] for layer in run}))

    length = 1 if len(layers) <= most_trials else ceil_divide(len(layers), most_trials // 3)
    runs = {(run := tuple(layers[at : at + length])): noise(run) for at in range(0, len(layers), length)}
    for _ in range((most_trials - len(runs)) // 2):
        if (run := max((run for run in runs if len(run) > 1), key=runs.__getitem__, default=())) == ():
            break
        del runs[run]
        runs |= {half: noise(half) for half in (run[: len(run) // 2], run[len(run) // 2 :])}
    shares = sorted(((x, total / len(run)) for run, total in runs.items() for x in run), key=lambda pair: -pair[1])
    return Sensitivities(dict(shares), frozenset(run[0] for run in runs if len(run) == 1))


def nodes_worth_widening(groups: Sequence[Group], found: Sensitivities, goal: float) -> set[str]:
    """Chooses the groups whose evening out removes the most noise, until the others have no more than the goal's."""
    by_node = defaultdict[str, float](float)
    for layer, own in found.noises.items():
        by_node[layer.origins[0].node] += min(own, 1)

    def saving(group: Group) -> float:
        return sum(by_node[layer.origins[0].node] for layer in group.layers) * (1 - 1 / group.gain)

    ranked, chosen = sorted(groups, key=lambda group: -saving(group) / len(group.widened)), set[str]()
    for number, group in enumerate(ranked):
        left = sum(map(saving, ranked[number:]))
        if left <= goal or saving(group) < _LEAST_SAVING * left * len(group.widened):
            break
        chosen |= {layer.origins[0].node for layer in group.widened}
    return chosen


def _best_buys(noises: Mapping[Layer, float], element_cost: int) -> list[Layer]:
    """Sorts the layers by the noise that widening one removes, for what it adds to the target's cost."""

    def cost(layer: Layer) -> int:
        return 1 + layer.multiply_adds + element_cost * max(example_of(x.size) for x in (layer.result, *layer.reads))

    return sorted(noises, key=lambda layer: -noises[layer] / cost(layer))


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
    plan: PrecisionPlan, found: Sensitivities, goal: float, ranking: Trials, judging: Trials, compiler: Compiler[Any]
) -> PrecisionPlan:
    """Returns a plan that meets the goal, or else the nearest. At least one product always stays quantized."""
    if judging.noise(plan) <= goal:
        return plan
    takes_floats = compiler.takes_floats
    narrow = [layer for layer in _best_buys(found.noises, compiler.element_cost) if plan.bits[layer] == 8]
    wide = _raised(plan, narrow, 16)
    if judging.noise(wide) > goal:
        ranked = _best_buys(sensitivities_of(wide, ranking, TRIALS_FOR_AUTO).noises, compiler.element_cost)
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
