"""Takes a float graph to a plan: it evens out channels, calibrates, rounds the weights, and chooses the precisions."""

from collections.abc import Sequence

import numpy as np

from converters.engines.reference import Arrays
from converters.importers.bound_model import BoundModel, seeded_references
from converters.ir import Graph
from converters.options import DEFAULT_MIN_SNR_DB, Calibration
from converters.quantizer.calibration import Calibrated, calibrate
from converters.quantizer.channels import has_constant_weights
from converters.quantizer.equalization import Equalizer
from converters.quantizer.export import QuantizerJob
from converters.quantizer.findings import noise_at
from converters.quantizer.float_model import layers_in
from converters.quantizer.floors import Floor, floors_of, named_layers
from converters.quantizer.insertion import Inserter
from converters.quantizer.layers import Layer, Layers
from converters.quantizer.loss import Loss
from converters.quantizer.plan import FLOAT, PrecisionPlan
from converters.quantizer.search import (
    TRIALS_FOR_AUTO,
    TRIALS_FOR_REPORT,
    Sensitivities,
    Trials,
    best_calibrated,
    meeting_goal,
    nodes_worth_widening,
    sensitivities_of,
)
from converters.quantizer.weights import WeightRounder
from converters.verify.judge import work_in

_MOST_FOR_METHOD, _MOST_FOR_RANKING = 16, 4  # Samples.
_TRIALS_OF_METHODS = 9
_SHARE_OF_GOAL = 0.5  # Of the noise that is allowed, so much may come from channels that are left uneven.
_WORK_FOR_TRIALS = 4e11  # The budget for choosing a method, and again for ranking. Two cores take about 20 s.


def shapes_of(sample: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(x.shape for x in sample.values())


def _affordable(work_for_a_sample: int, most: int) -> int:
    return int(np.clip(_WORK_FOR_TRIALS / (work_for_a_sample + 1), 1, most))


def _signature(layers: Layers) -> list[tuple[str, str]]:
    return [(layer.kind, layer.origins[0].node) for layer in layers.all]


class Planner:
    def __init__(
        self, job: QuantizerJob, model: BoundModel, calibration: Sequence[Arrays], held_out: Sequence[Arrays]
    ) -> None:
        self._job, self._options, self._samples = job, job.compiler.options, calibration
        self._work, self._timed = work_in(model.graph), job.recorder.timed_pass
        is_auto, asked = self._options.quantize == "auto", self._options.min_snr_db
        self.goal = DEFAULT_MIN_SNR_DB if is_auto and asked is None else asked
        self._most_trials = TRIALS_FOR_AUTO if is_auto else TRIALS_FOR_REPORT
        self._weights = WeightRounder(job.simulator, calibration)
        self._widened: set[str] | None = None  # The nodes that were widened, if the channels were evened out at all.

        usual = [x for x in calibration if shapes_of(x) == shapes_of(calibration[0])]
        usual = usual[: _affordable(self._work * _TRIALS_OF_METHODS, _MOST_FOR_METHOD)]
        inserter = Inserter(self._options.bias_correction, self._weights, job.simulator, usual)
        reference, loss = seeded_references(job.source, job.module)[0], Loss(model)
        self._known, self.judging = (
            Trials(job.simulator, inserter, loss, some, reference.run_all(some))
            for some in (usual, held_out or calibration)
        )

    def floors_of(self, calibrated: Calibrated) -> dict[Layer, Floor]:
        return floors_of(calibrated, self._options, self._job.compiler.quantized_io)

    def _first_plan(self, layers: Layers) -> PrecisionPlan:
        compiler = self._job.compiler
        with self._timed("calibrate"):
            calibrated = calibrate(layers, self._samples, self._job.simulator)
        bits = {layer: floor.bits for layer, floor in self.floors_of(calibrated).items()}
        pinned = named_layers(layers, self._options.keep_16bit)
        method: Calibration = self._options.calibration or "minmax"
        return PrecisionPlan(calibrated, bits, method, compiler.quantized_io, compiler.mixes_widths, pinned)

    def _ranking(self, plan: PrecisionPlan) -> Trials:
        return self._known.first(_affordable(self._work * min(len(plan.bits), self._most_trials), _MOST_FOR_RANKING))

    def _equalizer(self, layers: Layers) -> Equalizer:
        with self._timed("measure_channels"):
            return Equalizer(layers, self._samples, self._job.simulator)

    def _evened_plan(self, layers: Layers) -> PrecisionPlan:
        """Evens out what is free. While the model is below the goal of `auto`, it also widens layers for that.

        A model that is well above the goal is left alone: evened channels suit the samples, and cost other inputs more.
        With 16 bits, they would gain the activations nothing, and cost the weights something.
        """
        uneven, goal = self._first_plan(layers), noise_at(max(self.goal or 0, DEFAULT_MIN_SNR_DB))
        if self._options.quantize == "w8a16" or self._known.noise(uneven) <= goal * _SHARE_OF_GOAL:
            return uneven
        equalizer, self._widened = self._equalizer(layers), set()
        plan = uneven if (evened := equalizer.evened(())) is layers else self._first_plan(evened)
        # Where a layer writes in the width that it reads, a wide activation function needs a wide product before it.
        groups = equalizer.costly_groups() if self._job.compiler.mixes_widths else []
        if not groups or (noise := self._known.noise(plan)) <= goal:
            return plan
        with self._timed("choose_widened"):
            found = sensitivities_of(plan, self._ranking(plan), TRIALS_FOR_REPORT)
        if widened := nodes_worth_widening(groups, found, goal * _SHARE_OF_GOAL):
            wider = self._first_plan(equalizer.evened(widened))
            if self._known.noise(wider) < noise:
                plan, self._widened = wider, widened
        return plan

    def _round_weights(self, plan: PrecisionPlan) -> None:
        products = [layer.core for layer, bits in plan.bits.items() if bits != FLOAT and has_constant_weights(layer)]
        with self._timed("round_weights"):
            self._weights.prepare(plan.calibrated.layers.graph, products)

    def best_plan(self, legal: Graph) -> tuple[PrecisionPlan, Sensitivities]:
        plan = self._evened_plan(layers_in(legal, self._samples, self._job.compiler, self._job.simulator))
        self._round_weights(plan)
        with self._timed("best_calibrated"):
            plan = best_calibrated(plan, self._options, self._known)
        with self._timed("rank_layers"):
            found = sensitivities_of(plan, self._ranking(plan), self._most_trials)
        if self._options.quantize == "auto" and found.noises:
            assert self.goal is not None
            with self._timed("meeting_goal"):
                plan = meeting_goal(
                    plan, found, noise_at(self.goal), self._ranking(plan), self.judging, self._job.compiler
                )
        return plan, found

    def graph_like(self, plan: PrecisionPlan, legal: Graph) -> Graph | None:
        """Quantizes another form of the graph by the same plan. Returns None unless it has the same layers."""
        calibrated, twin = plan.calibrated, layers_in(legal, self._samples, self._job.compiler, self._job.simulator)
        twin = twin if self._widened is None else self._equalizer(twin).evened(self._widened)
        if _signature(twin) != _signature(calibrated.layers):
            return None
        again = calibrate(twin, self._samples, self._job.simulator)
        pairs = zip(twin.all, calibrated.layers.all, strict=True)
        if any((again.why_float(a) is None) != (calibrated.why_float(b) is None) for a, b in pairs):
            return None
        self._round_weights(plan := plan.carried_over(again))
        return self.judging.inserter.graph_for(plan)
