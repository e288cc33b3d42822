"""Whisper's log-mel spectrogram in NumPy, which is the reference for the front end in a bundle."""

from dataclasses import dataclass

import numpy as np

from converters.ir import Array
from converters.ir.types import F32, F64

LOG_MEL = "LogMel"  # The operator that the front end's ops are credited to.
LEAST_POWER, DECADES = 1e-10, 8  # Powers are clipped at the first, and at so many powers of ten below the loudest.
_HIGHEST_HZ = 8000
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)  # Slaney's scale is linear below the knee.


@dataclass(frozen=True)
class LogMel:
    sample_rate: int
    samples: int
    frame: int  # The samples in one Fourier transform.
    hop: int
    bands: int

    @property
    def frames(self) -> int:
        return self.samples // self.hop

    @property
    def window(self) -> Array:
        return np.hanning(self.frame + 1)[:-1]

    @property
    def filters(self) -> Array:
        """The triangular filters, each with an area of 1, as [bands, frequencies]."""
        mels = np.linspace(0, _KNEE_MELS + _MELS_PER_LOG * np.log(_HIGHEST_HZ / _KNEE_HZ), self.bands + 2)
        corners = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))
        hertz = np.linspace(0, self.sample_rate // 2, self.frame // 2 + 1)
        triangles = (corners[band : band + 3] for band in range(self.bands))
        return np.array([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in triangles])

    def __call__(self, audio: Array) -> Array:
        """Turns [1, samples] into [1, bands, frames]."""
        padded = np.pad(audio.reshape(-1).astype(F64), self.frame // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.frame)[:: self.hop][: self.frames]
        logs = np.log10(np.maximum(self.filters @ np.abs(np.fft.rfft(frames * self.window)).T ** 2, LEAST_POWER))
        return np.asarray(np.maximum(logs, logs.max() - DECADES)[None] / 4 + 1, F32)
