"""Reads WAV files as waveforms of the model's rate and length."""

import struct
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

from converters.importers.preprocess.settings import may_be_sound, sound_settings
from converters.importers.samples.given import Interface, UnreadableSample, invalid
from converters.ir import Array
from converters.ir.types import F32
from converters.preprocess import Preprocess

_RATES = range(1000, 768_001)


def waveform(path: Path, rate: int) -> Array:
    """Returns one channel of values from −1 to 1. Raises UnreadableSample."""
    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):  # It skips unknown chunks.
            own_rate, stored = wavfile.read(path)
    except (ValueError, struct.error, UnboundLocalError, ZeroDivisionError, TypeError, EOFError) as failure:
        raise UnreadableSample(f"it is no WAV file of PCM or floats ({str(failure)[:100]})") from None
    if not stored.size or own_rate not in _RATES:
        raise UnreadableSample(f"it has {len(stored)} samples at {own_rate} Hz")
    half = 1 if stored.dtype.kind == "f" else 2.0 ** (8 * stored.dtype.itemsize - 1)
    x = stored.reshape(len(stored), -1).mean(1, dtype=F32) / half - (stored.dtype.kind == "u")
    return np.asarray(x if own_rate == rate else resample_poly(x, rate, own_rate), F32)


def _longest(paths: Sequence[Path], rate: int) -> int:
    longest = 1
    for path in paths:
        with suppress(UnreadableSample):
            longest = max(longest, len(waveform(path, rate)))
    return longest


def sound_reader(
    interface: Interface, paths: Sequence[Path]
) -> tuple[Callable[[Path], dict[str, Array]], dict[str, Preprocess]]:
    """Returns a function that reads one file, and the settings that it follows. Raises ConversionError."""
    if not (candidates := list(filter(may_be_sound, interface.inputs))):
        hint = "If it takes features such as a mel spectrogram, send those as .npy files."
        raise invalid(f"The samples are sounds, and the model takes no waveform, but {interface.listing}.", hint)
    declared = interface.only_input(candidates, "Sounds")
    settings, dims = sound_settings(interface.preprocess.get(declared.name), interface.folder), declared.dims or ()
    if settings is None or (rate := settings.sample_rate) is None:
        hint = 'Give the rate of its training: preprocess={"sample_rate": 16000}.'
        raise invalid("The samples are sounds, and nothing says which rate the model takes.", hint)
    length = dims[-1] if isinstance(dims[-1], int) else _longest(paths, rate)
    length = min(length, interface.bounds.get(str(dims[-1]), length))

    def read(path: Path) -> dict[str, Array]:
        x = waveform(path, rate)[:length]
        x = (x - x.mean()) / np.sqrt(x.var() + 1e-7) if settings.standardize else x
        return {declared.name: np.pad(x, (0, length - len(x))).reshape(*[1] * (len(dims) - 1), length)}

    return read, {declared.name: settings}
