"""An outside runtime for the uploaded file. It runs once for the same inputs, in a job and across jobs."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from converters.diagnostics import ConversionError
from converters.formats.npz import load_arrays, save_arrays
from converters.ir import Array
from converters.ir.types import DTYPES

_MOST_KEPT_BYTES = 1 << 28


class Reference:
    def __init__(self, name: str, run: Callable[[Mapping[str, Array]], dict[str, Array]]) -> None:
        self.name, self._run = name, run
        self.reused = False  # Whether the last results were those of an earlier job.
        self._last: tuple[str, dict[str, Array]] | None = None
        self._prefix: Path | None = None
        self._choice: object = None

    def keep_results(self, prefix: Path, choice: object) -> None:
        """In files whose paths start with `prefix`, which stands for the upload. `choice` is JSON for its part."""
        self._prefix, self._choice = prefix, choice

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Raises EngineError when it can't."""
        key = self._key(inputs)
        if self._last is None or self._last[0] != key:
            path = self._prefix and self._prefix.with_name(f"{self._prefix.name}-{key}.npz")
            kept = _kept_in(path) if path else None
            self._last, self.reused = (key, kept or self._run(inputs)), bool(kept)
            if path and not kept:
                _keep(path, self._last[1])
        return dict(self._last[1])

    def _key(self, inputs: Mapping[str, Array]) -> str:
        names = sorted(inputs)
        types = [(name, inputs[name].dtype.name, inputs[name].shape) for name in names]
        digest = hashlib.sha256(json.dumps([self.name, self._choice, types]).encode())
        for name in names:
            digest.update(np.ascontiguousarray(inputs[name]).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def _kept_in(path: Path) -> dict[str, Array] | None:
    """A file that is missing or damaged only costs a run. The zip format has checksums."""
    with suppress(ConversionError, KeyError, ValueError):
        stored = load_arrays(path)
        return {name: stored[str(n)] for n, name in enumerate(json.loads(stored["names"].tobytes()))}
    return None


def _keep(path: Path, results: Mapping[str, Array]) -> None:
    arrays = list(results.values())
    if all(isinstance(x, np.ndarray) and x.dtype in DTYPES for x in arrays) and (
        sum(x.nbytes for x in arrays) <= _MOST_KEPT_BYTES
    ):
        names = np.frombuffer(json.dumps(list(results)).encode(), np.uint8)  # A zip can't hold every name.
        with suppress(OSError):
            partial = path.with_suffix(f".{os.getpid()}.partial")
            save_arrays(partial, {"names": names} | {str(n): x for n, x in enumerate(arrays)})
            partial.replace(path)
