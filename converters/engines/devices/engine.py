"""Builds the benchmark for the device, and runs the samples there."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from converters.diagnostics import ConversionError
from converters.engines.devices.benchmark import NO_DEVICE_STATUS, Benchmark, read_times
from converters.engines.devices.connection import DeviceConnection, Done, output_tail, unavailable
from converters.engines.devices.system import System
from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.isolation import EngineError
from converters.ir import TensorType

_TIMED_RUNS = 10
_CANT_START = (126, 127)  # A shell's statuses for a program of another system, or in a folder mounted noexec.


@dataclass(frozen=True)
class DeviceEngine(Engine):
    """Runs a bundle on a device. A fault of the device is a ConversionError, and one of the bundle an EngineError."""

    connection: DeviceConnection
    benchmark: Benchmark
    halves: HalfPrecision | None

    @property
    def half_precision(self) -> HalfPrecision | None:
        return self.halves

    @property
    def files(self) -> Sequence[str]:
        return [path.name for path in (self.benchmark.host_source, *self.benchmark.headers, *self.benchmark.data)]

    @cached_property
    def _system(self) -> System:
        return System.behind(self.connection)

    def describe(self) -> str:
        return f"{self._system.name}, through {self.connection.program}"

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        with tempfile.TemporaryDirectory() as name:
            program, given, made = (Path(name, x) for x in ("benchmark", "inputs.bin", "outputs.bin"))
            self._system.build(self.benchmark, program)
            with given.open("wb") as file:
                file.write(len(samples).to_bytes(4, "little"))
                file.writelines(array.tobytes() for inputs in samples for array in inputs)
            with self._folder_with(program, given, *self.benchmark.data) as folder:
                run = f'chmod +x benchmark && ./benchmark --run-all "$PWD" {_TIMED_RUNS}'
                self._raise_failure(done := self.connection.shell(f"cd {shlex.quote(folder)} && {run}"))
                self.connection.pull(f"{folder}/{made.name}", made)
            results = _read_outputs(made, len(samples), outputs)
        try:
            times = read_times(done.stdout.decode(errors="replace"), self._system.name)
        except ValueError as failure:
            raise EngineError(f"{failure}: {output_tail(done)}") from None
        return Run(results, f'"{times.accelerator}" of {self.describe()}', device=times)

    @contextmanager
    def _folder_with(self, *files: Path) -> Iterator[str]:
        making = " || ".join(f"mktemp -d {parent}/lowerdeck-XXXXXX" for parent in self._system.temporary_folders)
        folder = next((x for x in self.connection.answer(making).splitlines() if "/lowerdeck-" in x), None)
        if folder is None:  # An old adbd doesn't report a command's exit status.
            raise unavailable(f"No folder could be made on {self._system.name}.", "Free some space there.")
        try:
            for file in files:
                self.connection.push(file, f"{folder}/{file.name}")
            yield folder
        finally:
            with suppress(ConversionError):
                self.connection.shell(f"rm -r {shlex.quote(folder)}")

    def _raise_failure(self, done: Done) -> None:
        said = output_tail(done).removeprefix("error: ")
        if done.returncode == NO_DEVICE_STATUS:
            hint = "Install the accelerator's driver, and give the login user access to it."
            raise unavailable(f"{self._system.name} can't run the model: {said}.", hint)
        if done.returncode in _CANT_START:
            hint = "On Linux it needs glibc, and a TMPDIR from which programs may run."
            raise unavailable(f"The benchmark does not start on {self._system.name}: {said}.", hint)
        if done.returncode:
            raise EngineError(f"on {self._system.name}, the benchmark ended with status {done.returncode}: {said}")


def _read_outputs(path: Path, count: int, outputs: Sequence[TensorType]) -> list[Tensors]:
    if (size := path.stat().st_size) != (expected := count * sum(type.nbytes for type in outputs)):
        raise EngineError(f"the benchmark wrote {size} bytes of outputs, not {expected}")
    with path.open("rb") as file:
        return [
            [np.frombuffer(file.read(type.nbytes), type.dtype).reshape(type.shape) for type in outputs]
            for _ in range(count)
        ]
