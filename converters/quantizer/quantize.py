"""The quantizer's entry point."""

from dataclasses import replace
from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.engines.isolation import EngineError
from converters.importers.decoder import Decoder
from converters.importers.state import State
from converters.passes.experts import raise_experts
from converters.quantizer.activations import quantize_activations
from converters.quantizer.export import QuantizerJob, QuantizerResult
from converters.quantizer.four_bits import pack_weights
from converters.quantizer.language import pack_decoder_weights
from converters.quantizer.streams import judged_on_stream


def quantize(job: QuantizerJob, decoder: Decoder | None, folder: Path, state: State) -> QuantizerResult:
    """Quantizes the job's module. Too high a loss is an error in the recorder. `folder` holds a decoder's tokenizer."""
    is_calibrated = job.compiler.options.quantizes_activations
    try:
        if is_calibrated:
            done = quantize_activations(job)
        else:
            job = replace(job, module=job.module.map(raise_experts))
            done = pack_decoder_weights(job, decoder, folder) if decoder else pack_weights(job)
        return judged_on_stream(job, done, state) if state and job.samples else done
    except EngineError as failure:
        message = f"The model can't be run {'for calibration' if is_calibrated else 'to measure the loss'}: {failure}"
        hint = 'Check that it runs on its own runtime, and that the samples are valid inputs within "max_dims".'
        raise ConversionError(error(Code.CALIBRATION_FAILED, message, hint)) from None
