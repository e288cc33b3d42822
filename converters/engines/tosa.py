"""Arm's validator and reference model, from the tosa-tools wheel."""

import hashlib
import itertools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import distribution, version
from pathlib import Path

import numpy as np

from converters.engines.engine import Engine, Run, Tensors
from converters.engines.isolation import EngineError, auxiliary_process, describe_exit, engine_process
from converters.formats.artifacts import TOSA_FLATBUFFER, TOSA_TEXT
from converters.ir import Array, TensorType

# A smaller model is done before a second helper has loaded the engine. A larger one would take too much memory twice.
_SIDE_BY_SIDE_BYTES = range(1 << 20, 1 << 29)


def tool(name: str) -> Path:
    return Path(str(distribution("tosa-tools").locate_file(f"tosa_tools/bin/{name}")))


def _call(name: str, *arguments: str | Path) -> None:
    done = subprocess.run([tool(name), *arguments], capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        # What follows the first error may quote any file that a location in the module names.
        said = [line[:400] for line in done.stderr.decode(errors="replace").splitlines() if "error" in line.lower()]
        raise EngineError(f"{name} {describe_exit(done.returncode)}: {''.join(said[:1])}")


def serialize(text: Path, flatbuffer: Path, keep_names: bool = True) -> None:
    flags = ["--retain-graph-input-output-names"] if keep_names else []
    _call("tosa-translate", "--serialize", *flags, text.absolute(), "-o", flatbuffer.absolute())


def as_text(path: Path, is_flatbuffer: bool) -> bytes:
    """Prints a flatbuffer or MLIR bytecode in MLIR's generic form."""
    command = ["tosa-translate", "--deserialize"] if is_flatbuffer else ["tosa-opt"]
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "generic.mlir")
        _call(*command, path.absolute(), "--mlir-print-op-generic", "--mlir-print-debuginfo", "-o", text)
        return text.read_bytes()


def validate(text: Path, flatbuffer: Path, profiles: str, extensions: Sequence[str] = ()) -> None:
    """Checks the text against the specification, and the flatbuffer against the text, so running one verifies both."""
    target = f"specification_version=1.0 profiles={profiles} level=8k"
    if extensions:
        target += f" extensions={','.join(extensions)}"
    strict = [f"--tosa-attach-target={target}", "--tosa-validate=strict-op-spec-alignment"]
    with tempfile.TemporaryDirectory() as folder:
        from_text, from_flatbuffer = Path(folder, "text.mlir"), Path(folder, "flatbuffer.mlir")
        _call("tosa-opt", text.absolute(), *strict, "-o", from_text)
        _call("tosa-translate", "--deserialize", flatbuffer.absolute(), "-o", from_flatbuffer)
        if _digest_of_ops(from_text) != _digest_of_ops(from_flatbuffer):
            raise EngineError(f"{flatbuffer.name} and {text.name} hold different programs")


def _digest_of_ops(printed: Path) -> bytes:
    digest = hashlib.sha256()
    with printed.open("rb") as lines:
        for line in lines:
            if line.startswith(b"    "):  # Module and function lines differ in their attributes.
                digest.update(line.replace(b"input_unsigned(false) :", b" :"))  # A default, spelled out.
    return digest.digest()


def reference_model_name() -> str:
    return f"TOSA reference model (tosa-tools {version('tosa-tools')})"


def run_reference_model(flatbuffer: Path, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> list[Tensors]:
    """Runs the samples in the helper processes, because the model aborts on a fatal error. Each uses one core."""
    if len(samples) < 2 or flatbuffer.stat().st_size not in _SIDE_BY_SIDE_BYTES:
        return [engine_process(_run, flatbuffer, inputs, outputs) for inputs in samples]
    with ThreadPoolExecutor(2) as threads:
        helpers = itertools.cycle([engine_process, auxiliary_process])
        runs = [threads.submit(next(helpers), _run, flatbuffer, inputs, outputs) for inputs in samples]
    return [run.result() for run in runs]


def _run(flatbuffer: Path, inputs: Sequence[Array], outputs: Sequence[TensorType]) -> list[Array]:
    from unittest.mock import patch

    from tosa_tools import tosa_reference_model

    with patch.dict(os.environ, PATH=os.devnull):  # It would start gdb when it aborts.
        results, status = tosa_reference_model.run(flatbuffer.read_bytes(), list(inputs), tosa_level="EIGHTK")
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise EngineError(f"the reference model ended with status {status.name}.")
    return [
        np.frombuffer(x.tobytes(), type.dtype).reshape(type.shape) for x, type in zip(results, outputs, strict=True)
    ]


@dataclass(frozen=True)
class TosaEngine(Engine):
    folder: Path
    profiles: str
    extensions: Sequence[str]

    @property
    def files(self) -> Sequence[str]:
        return TOSA_TEXT, TOSA_FLATBUFFER

    def describe(self) -> str:
        return reference_model_name()

    def validate(self) -> None:
        validate(self.folder / TOSA_TEXT, self.folder / TOSA_FLATBUFFER, self.profiles, self.extensions)

    def seconds_per_sample(self, work: int) -> float:
        return work / 8e8 + (self.folder / TOSA_FLATBUFFER).stat().st_size / 1e8  # It reads the file each time.

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        return Run(run_reference_model(self.folder / TOSA_FLATBUFFER, samples, outputs), self.describe())
