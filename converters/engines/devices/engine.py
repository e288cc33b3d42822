"""Builds the benchmark for the device, and runs the samples there."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from converters.diagnostics import Code, ConversionError, error, first_few
from converters.engines.devices.benchmark import NO_DEVICE_STATUS, Benchmark, read_times
from converters.engines.devices.connection import DeviceConnection, Done, output_tail, unavailable
from converters.engines.devices.system import System
from converters.engines.engine import Engine, HalfPrecision, Run, Tensors
from converters.engines.isolation import EngineError
from converters.ir import TensorType, Value

_TIMED_RUNS = 10
_CANT_START = (126, 127)  # A shell's statuses for a program of another system, or in a folder mounted noexec.


@dataclass(frozen=True)
class Device:
    """A user's phone or board."""

    connection: DeviceConnection
    libraries: Sequence[str] = ()  # Folders on it, in which the benchmark looks for runtimes and drivers first.

    @cached_property
    def system(self) -> System:
        return System.behind(self.connection)

    def command(self, benchmark: Benchmark) -> str:
        """Returns the shell command that runs the benchmark in its folder."""
        run = f'./benchmark --run-all "$PWD" {_TIMED_RUNS}'
        if not self.libraries:
            return run
        host, dsp = (shlex.quote(separator.join(self.libraries)) for separator in ":;")
        if benchmark.library:  # A package may have the library only under a name with its version.
            patterns = " ".join(f"{shlex.quote(f'{x}/{benchmark.library}')}*" for x in self.libraries)
            run += f' "$({{ ls -d {patterns} 2>/dev/null; echo {benchmark.library}; }} | head -n 1)"'
        paths = f"LD_LIBRARY_PATH={host}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
        return f'{paths} ADSP_LIBRARY_PATH={dsp}"${{ADSP_LIBRARY_PATH:+;$ADSP_LIBRARY_PATH}}" {run}'


@dataclass(frozen=True)
class DeviceEngine(Engine):
    """Runs a bundle on a device. A fault of the device is a ConversionError, and one of the bundle an EngineError."""

    device: Device
    benchmark: Benchmark
    local: Engine  # It knows the hardware's precision.

    def __post_init__(self) -> None:
        if missing := [path.name for path in self.benchmark.files if not path.is_file()]:
            message = f"The bundle lacks {first_few(missing)}."
            raise ConversionError(error(Code.UNREADABLE_FILE, message, "Download or convert it again."))

    @property
    def half_precision(self) -> HalfPrecision | None:
        return self.local.half_precision

    def curve_error(self, op: Value) -> float:
        return self.local.curve_error(op)

    @property
    def files(self) -> Sequence[str]:
        return [path.name for path in self.benchmark.files]

    @property
    def connection(self) -> DeviceConnection:
        return self.device.connection

    @property
    def _system(self) -> System:
        return self.device.system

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
                run = f"chmod +x benchmark && {self.device.command(self.benchmark)}"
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
            if self.benchmark.library:
                hint = "Put ONNX Runtime's and QNN's libraries on it, and name their folder with --device-libraries."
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
