"""The quantizer's entry point."""

from dataclasses import replace
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError
from converters.importers.decoder import Decoder
from converters.passes.experts import raise_experts
from converters.quantizer.activations import quantize_activations
from converters.quantizer.export import QuantizerJob, QuantizerResult
from converters.quantizer.four_bits import pack_weights
from converters.quantizer.language import pack_decoder_weights


def quantize(job: QuantizerJob, decoder: Decoder | None, folder: Path) -> QuantizerResult:
    """Quantizes the job's module. Too high a loss is an error in the recorder. `folder` holds a decoder's tokenizer."""
    is_calibrated = job.compiler.options.quantizes_activations
    try:
        if is_calibrated:
            return quantize_activations(job)
        job = replace(job, module=job.module.map(raise_experts))
        return pack_decoder_weights(job, decoder, folder) if decoder else pack_weights(job)
    except EngineError as failure:
        message = f"The model can't be run {'for calibration' if is_calibrated else 'to measure the loss'}: {failure}"
        hint = 'Check that it runs on its own runtime, and that the samples are valid inputs within "max_dims".'
        raise ConversionError(error(Code.CALIBRATION_FAILED, message, hint)) from None
