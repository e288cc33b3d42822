"""Reads an image for an encoder, such as TrOCR's, as its preprocessor_config.json says."""

from pathlib import Path

import numpy as np
from pydantic import ValidationError

from converters.formats.model_config import PREPROCESSOR_CONFIG, stated_preprocessing
from converters.importers.samples.given import UnreadableSample, invalid
from converters.importers.samples.images import frame_of
from converters.ir import Array
from converters.ir.types import F32
from converters.manifest.language import LanguageModel
from converters.preprocess import Preprocess


def pixels_of(path: Path, folder: Path, language: LanguageModel) -> Array:
    """Returns the normalized pixels, channels first. Raises ConversionError."""
    assert language.encoder
    shape, stated = language.encoder.shape, stated_preprocessing(folder, is_image=True)
    if len(shape) < 3 or shape[-3] not in (1, 3):
        raise invalid(f"The encoder takes {shape}, which is no image.", "Give converters.generate that as its source.")
    if not stated:
        raise invalid(f"{folder} has no {PREPROCESSOR_CONFIG}.", "Put the model's own there.")
    try:
        settings = Preprocess(**stated, pixels="gray" if shape[-3] == 1 else stated.get("order", "rgb"))
        pixels = frame_of(path, settings, (shape[-2], shape[-1]))
    except ValidationError as failure:
        raise invalid(f"{PREPROCESSOR_CONFIG} can't be used: {failure.errors()[0]['msg']}.") from None
    except UnreadableSample as failure:
        raise invalid(f"{path} can't be read: {failure}.") from None
    return np.asarray((pixels / 255 - stated["mean"]) / stated["std"], F32).transpose(2, 0, 1)
