"""Reports on a quantized model, and decides when its loss fails the job."""

from collections.abc import Mapping, Sequence

import numpy as np

from converters.diagnostics import Code, Diagnostic, error, first_few, warning
from converters.engines.reference import Arrays
from converters.ir.types import is_float
from converters.options import Options
from converters.quantizer.calibration import CONTROL_FLOW
from converters.quantizer.floors import Floor
from converters.quantizer.layers import Layer
from converters.quantizer.loss import decibels
from converters.quantizer.plan import FLOAT, WIDE_WEIGHTS, PrecisionPlan
from converters.report import Precision, QuantizationSummary, QuantizedLayer

_PRECISIONS: dict[int, Precision] = {8: "int8", 16: "int16", WIDE_WEIGHTS: "int16", FLOAT: "float"}
_LEAST_SNR_DB = 15
_LEAST_SNR_DB_OF_TEXT = 3  # Most of a language model's error is in the logits of tokens that it never picks.


def noise_at(snr_db: float) -> float:
    return float(10 ** (-np.clip(snr_db, -3000, 3000) / 10))


def ranked_layers(
    plan: PrecisionPlan, floors: Mapping[Layer, Floor], costs: Mapping[Layer, float]
) -> list[QuantizedLayer]:
    def described(layer: Layer) -> QuantizedLayer:
        reason = floors[layer].reason
        if plan.bits[layer] > floors[layer].bits:
            reason = (
                f"it was raised{', with its weights,' if plan.bits[layer] == WIDE_WEIGHTS else ''} to meet min_snr_db"
            )
        return QuantizedLayer(
            node=layer.origins[0].node,
            op=layer.origins[0].op,
            nodes=list(dict.fromkeys(origin.node for origin in layer.origins)),
            precision=_PRECISIONS[plan.bits[layer]],
            reason=reason,
            snr_db=decibels(costs.get(layer, 0)),
            multiply_adds=layer.multiply_adds,
        )

    return [described(layer) for layer in dict.fromkeys([*costs, *plan.bits])]


def shares_of_work(layers: Sequence[QuantizedLayer]) -> dict[Precision, float]:
    """Returns the share of multiply-adds at each precision, or of layers in a model without products."""
    has_products = any(layer.multiply_adds for layer in layers)
    totals = dict.fromkeys([*_PRECISIONS.values(), *(layer.precision for layer in layers)], 0)
    for layer in layers:
        totals[layer.precision] += layer.multiply_adds if has_products else 1
    return {precision: round(total / max(sum(totals.values()), 1), 4) for precision, total in totals.items()}


def _remedy(done: QuantizationSummary, options: Options, takes_floats: bool) -> str:
    if options.quantize == "w4":
        return "Name sensitive layers in keep_float. The smaller a model is, the more 4 bits cost it."
    costliest = first_few([f'"{layer.node}"' for layer in done.layers if layer.precision != "float"][:3])
    if options.quantize == "auto":
        allow_floats = "" if takes_floats else ", or use profile=auto, which allows layers in float"
        return f"Lower min_snr_db, or calibrate on more samples{allow_floats}."
    ways = [
        *(["keep_16bit"] if options.quantize == "int8" else []),
        *(["keep_float"] if takes_floats else []),
    ]
    by_hand = f", or name the costliest layers in {' or '.join(ways)}: {costliest}" if ways else ""
    return f"Use quantize=auto{by_hand}."


def loss_diagnostics(
    noises: Mapping[str, float], done: QuantizationSummary, options: Options, takes_floats: bool
) -> list[Diagnostic]:
    found, hint = [], _remedy(done, options, takes_floats)
    for part, noise in noises.items():
        reached = "has NaN or infinities that the float model lacks"
        if (snr_db := decibels(noise)) is not None:
            reached = f"reaches {snr_db:g} dB against the float model"
        if done.min_snr_db is not None:
            if noise > noise_at(done.min_snr_db):
                lead = "At best" if options.quantize == "auto" else "Quantized"
                message = f"{lead}, {part} {reached}, and min_snr_db is {done.min_snr_db:g}."
                found.append(error(Code.QUANTIZATION_LOSS, message, hint))
        elif noise > noise_at(floor := _LEAST_SNR_DB_OF_TEXT if options.llm else _LEAST_SNR_DB):
            message = f"Quantizing ruins {part}: it {reached}, and the least that is accepted is {floor} dB."
            found.append(error(Code.QUANTIZATION_LOSS, message, f"{hint} To take it as it is, set a lower min_snr_db."))
        elif noise > noise_at(_LEAST_SNR_DB):
            message = f"Quantized, {part} {reached}, which is under {_LEAST_SNR_DB} dB."
            found.append(warning(Code.QUANTIZATION_LOSS, message, f"Check the accuracy on your task. {hint}"))
    return found


def coverage_diagnostics(done: QuantizationSummary, samples: Sequence[Arrays]) -> list[Diagnostic]:
    found = []
    for name, x in samples[0].items():
        if is_float(x.dtype) and not any(sample[name].any() for sample in samples):
            message = f'Input "{name}" is zero in every sample, so calibration knows nothing of its range.'
            found.append(warning(Code.QUANTIZATION_LOSS, message, "Give samples with the values that it has in use."))
    if names := [f'"{x.node}"' for x in done.layers if x.reason == CONTROL_FLOW and x.multiply_adds]:
        message = (
            f"{first_few(list(dict.fromkeys(names)))}: loops and conditionals stay float, with all that is in them."
        )
        hint = "A condition that fixed_inputs settles leaves only its branch, which is quantized."
        found.append(warning(Code.QUANTIZED_THROUGH_FLOAT, message, hint))
    return found
