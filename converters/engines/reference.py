"""An outside runtime for the uploaded file. Its results are cached, within a job and across jobs."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from converters.diagnostics import ConversionError
from converters.formats.npz import load_arrays, save_arrays
from converters.ir import Array
from converters.ir.types import DTYPES

_MOST_KEPT_BYTES = 1 << 28

Arrays = Mapping[str, Array]
Call = Callable[[Arrays], dict[str, Array]]
Result = TypeVar("Result")


class Session(Protocol):
    """A model that stays loaded in a helper process, for calls that depend on each other."""

    def __call__(self, inputs: Arrays, /) -> dict[str, Array]: ...

    def host(self, caller: Callable[[Call], Result]) -> Result:
        """Runs `caller` in that process, so that what it passes from call to call is never copied."""


class RuntimeFault(NamedTuple):
    """A node at which a runtime is known to depart from its standard."""

    node: str
    what: str
    source: str  # Where that can be checked.
    remedy: str = ""  # How a user gets a model that all runtimes agree on.


class Reference:
    def __init__(
        self,
        name: str,
        run: Callable[[Sequence[Arrays]], list[dict[str, Array]]],
        faults: Sequence[RuntimeFault] = (),
        session: Callable[[], AbstractContextManager[Session]] | None = None,
    ) -> None:
        """Wraps `run`, which takes samples of the same shapes. `faults` are those that this model runs into."""
        self.name, self._run, self.faults, self.session = name, run, faults, session
        self.reused = False  # Whether the last results were all those of an earlier job.
        self._last: dict[str, dict[str, Array]] = {}
        self._prefix: Path | None = None
        self._choice: object = None

    def keep_results(self, prefix: Path, choice: object) -> None:
        """Keeps results in files whose paths start with `prefix`. Its stem stands for the upload, and files with any
        other suffix are read too. `choice` is JSON for the part of the upload that is converted."""
        self._prefix, self._choice = prefix, choice

    def loaded(self) -> AbstractContextManager[Call]:
        """Returns a function for many single calls, which loads the model only once if the runtime can."""
        return self.session() if self.session else nullcontext(self.run)

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return self.run_all([inputs])[0]

    def run_all(self, samples: Sequence[Arrays]) -> list[dict[str, Array]]:
        """Returns the results for each sample. Raises EngineError if the runtime rejects one."""
        keys = [self._key(sample) for sample in samples]
        if not self._last.keys() >= set(keys):
            known = {key: found for key in keys if (found := self._last.get(key) or self._kept(key))}
            missing = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in known}
            computed = dict(zip(missing, self._run(list(missing.values())), strict=True)) if missing else {}
            self._last, self.reused = known | computed, not computed
            for key, results in computed.items() if self._prefix else ():
                _keep(self._path(key), results)
        return [dict(self._last[key]) for key in keys]

    def _path(self, key: str) -> Path:
        assert self._prefix
        return self._prefix.with_name(f"{self._prefix.name}-{key}.npz")

    def _kept(self, key: str) -> dict[str, Array] | None:
        paths = self._prefix.parent.glob(f"{self._prefix.stem}*-{key}.npz") if self._prefix else ()
        return next(filter(None, map(_kept_in, paths)), None)

    def _key(self, inputs: Mapping[str, Array]) -> str:
        return digest_of(inputs, self.name, self._choice)


def digest_of(arrays: Arrays, *context: object) -> str:
    """Returns a key for these arrays. `context` must be JSON."""
    by_name = sorted(arrays.items())
    digest = hashlib.sha256(json.dumps([*context, [(name, x.dtype.name, x.shape) for name, x in by_name]]).encode())
    for _, x in by_name:
        digest.update(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _kept_in(path: Path) -> dict[str, Array] | None:
    """Reads cached results, or returns None if the file is missing or fails the zip format's checksums."""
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
