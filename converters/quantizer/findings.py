"""Reports on a quantized model, and decides when its loss fails the job."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from converters.diagnostics import Code, Diagnostic, error, first_few, warning
from converters.engines.reference import Arrays
from converters.ir.types import is_float
from converters.options import DEFAULT_MAX_KL, Options
from converters.quantizer.calibration import CONTROL_FLOW
from converters.quantizer.floors import Floor
from converters.quantizer.layers import Layer
from converters.quantizer.loss import decibels
from converters.quantizer.plan import FLOAT, WIDE_WEIGHTS, PrecisionPlan
from converters.quantizer.search import Sensitivities
from converters.report import Precision, QuantizationLoss, QuantizationSummary, QuantizedLayer

_PRECISIONS: dict[int, Precision] = {8: "int8", 16: "int16", WIDE_WEIGHTS: "int16", FLOAT: "float"}
_LEAST_SNR_DB = 15
_NOTICEABLE_KL = 0.15


def noise_at(snr_db: float) -> float:
    return float(10 ** (-np.clip(snr_db, -3000, 3000) / 10))


def ranked_layers(plan: PrecisionPlan, floors: Mapping[Layer, Floor], found: Sensitivities) -> list[QuantizedLayer]:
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
            snr_db=decibels(found.noises[layer]) if layer in found.measured else None,
            multiply_adds=layer.multiply_adds,
        )

    return [described(layer) for layer in dict.fromkeys([*found.noises, *plan.bits])]


def shares_of_work(layers: Sequence[QuantizedLayer]) -> dict[Precision, float]:
    """Returns the share of multiply-adds at each precision, or of layers in a model without products."""
    has_products = any(layer.multiply_adds for layer in layers)
    totals = dict.fromkeys([*_PRECISIONS.values(), *(layer.precision for layer in layers)], 0)
    for layer in layers:
        totals[layer.precision] += layer.multiply_adds if has_products else 1
    return {precision: round(total / max(sum(totals.values()), 1), 4) for precision, total in totals.items()}


def _remedy(done: QuantizationSummary, options: Options, takes_floats: bool) -> str:
    if options.packs_weights:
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
        elif noise > noise_at(_LEAST_SNR_DB):
            message = f"Quantizing ruins {part}: it {reached}, and the least that is accepted is {_LEAST_SNR_DB} dB."
            found.append(error(Code.QUANTIZATION_LOSS, message, f"{hint} To take it as it is, set a lower min_snr_db."))
    return found


def text_diagnostics(
    loss: QuantizationLoss, noise: float, done: QuantizationSummary, options: Options
) -> list[Diagnostic]:
    """Judges a language model by KL. Its SNR says little, since most of the error is in tokens that it never picks."""
    assert loss.text
    text, found = loss.text, list[Diagnostic]()
    if done.min_snr_db is not None:
        found += loss_diagnostics({f'output "{loss.name}"': noise}, done, options, takes_floats=True)
    kl, state = math.inf, "the logits have NaN or infinities that the float model lacks"
    if text.kl is not None:
        kl, state = text.kl, f"the KL divergence from the float model is {text.kl:.3g}"
        if text.perplexity and text.float_perplexity:
            state += f", and perplexity goes from {text.float_perplexity:.4g} to {text.perplexity:.4g}"
    is_auto = options.quantize == "auto"
    hint = "Name sensitive layers in keep_float." if is_auto else "Use quantize=auto, which gives some matrices 8 bits."
    if done.max_kl is not None:
        if kl > done.max_kl:
            message = f"{'At best' if is_auto else 'Quantized'}, {state}. max_kl is {done.max_kl:g}."
            found.append(error(Code.QUANTIZATION_LOSS, message, hint))
    elif kl > DEFAULT_MAX_KL and done.min_snr_db is None:
        message = f"Quantizing ruins the model: {state}. The most that is accepted is a divergence of {DEFAULT_MAX_KL}."
        found.append(error(Code.QUANTIZATION_LOSS, message, f"{hint} To take it as it is, set a higher max_kl."))
    elif kl > _NOTICEABLE_KL:
        found.append(warning(Code.QUANTIZATION_LOSS, f"Quantized, {state}.", f"Check it on your task. {hint}"))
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
