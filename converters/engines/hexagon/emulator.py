"""Runs a Hexagon bundle's runner under QEMU."""

import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.engines.engine import Engine, Packets, Run, Tensors
from converters.engines.hexagon.toolchain import build_for_hexagon
from converters.engines.isolation import EngineError, EngineUnavailable, describe_exit
from converters.formats.artifacts import HEXAGON_RUNNER, WEIGHTS
from converters.ir import Array, TensorType

_OLDEST_ARCH = "v66"


class UnknownInstruction(EngineError):
    pass


def emulator() -> tuple[list[str], str]:
    """Its command, and its version."""
    program = shutil.which("qemu-hexagon") or shutil.which("qemu-hexagon-static")
    if program is None:
        raise EngineUnavailable("qemu-hexagon is not installed.", "Install it with `apt-get install qemu-user`.")
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    version = found[1] if (found := re.search(r"version ((\d+)\.\d+)", banner)) else "0.0"
    # Before 8.1 its only CPU is v67, and it must be told so for a program built for any other.
    is_old = tuple(map(int, version.split("."))) < (8, 1)
    return [program, "-cpu", "v67"] if is_old else [program], version


def emulate(
    runner: Path, weights: Path, inputs: Sequence[Array], outputs: Sequence[TensorType], in_parts: bool = False
) -> tuple[list[Array], list[int]]:
    """The outputs, and the packets of each step, or of the longest of its four parts."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as stream:
        # A download loses the permission to execute, which QEMU asks for.
        shutil.copyfile(runner, program := Path(folder, "runner"))
        program.chmod(0o700)
        with weights.open("rb") as file:
            shutil.copyfileobj(file, stream)
        stream.writelines(array.tobytes() for array in inputs)
        stream.seek(0)
        command = [*emulator()[0], str(program), *(["parts"] if in_parts else [])]
        done = subprocess.run(command, stdin=stream, capture_output=True, cwd=folder, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[:300]
        is_unknown = done.returncode == -signal.SIGILL or "decode" in said or "unhandled CPU exception" in said
        raise (UnknownInstruction if is_unknown else EngineError)(
            f"the runner {describe_exit(done.returncode)}. {said}"
        )
    results, offset = [], 0
    for type in outputs:
        results.append(np.frombuffer(done.stdout, type.dtype, type.size, offset).reshape(type.shape))
        offset += type.nbytes
    return results, np.frombuffer(done.stdout[offset:], np.uint32).tolist()


@dataclass(frozen=True)
class EmulatorEngine(Engine):
    folder: Path
    arch: str
    estimated_seconds: float
    prefix: str

    @property
    def is_bit_exact(self) -> bool:
        return True

    def describe(self) -> str:
        command, version = emulator()
        return f"qemu-hexagon {version}{' as v67' if '-cpu' in command else ''}, emulating the {self.arch} runner"

    def seconds_per_sample(self, work: int) -> float:
        return self.estimated_seconds + 0.02

    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        try:
            return self._emulate_all(self.folder / HEXAGON_RUNNER, self.describe(), samples, outputs)
        except UnknownInstruction:
            return self._run_oldest_build(samples, outputs)

    def _emulate_all(
        self, runner: Path, described: str, samples: Sequence[Tensors], outputs: Sequence[TensorType]
    ) -> Run:
        """The first sample also runs as four threads would share it, which must give the same bits."""
        jobs = [(samples[0], True), *((inputs, False) for inputs in samples)]
        with ThreadPoolExecutor(2) as threads:  # QEMU uses one core.
            started = [threads.submit(emulate, runner, self.folder / WEIGHTS, x, outputs, parts) for x, parts in jobs]
        (shared, longest), *runs = (job.result() for job in started)
        first, packets = runs[0]
        if any(a.tobytes() != b.tobytes() for a, b in zip(shared, first, strict=True)):
            raise EngineError("its steps give other results in four parts than whole")
        return Run([results for results, _ in runs], described, list(map(Packets, packets, longest)))

    def _run_oldest_build(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        described = (
            f"qemu-hexagon {emulator()[1]}, emulating a {_OLDEST_ARCH} build of model.c "
            f"in place of the {self.arch} runner, which it can't run"
        )
        with tempfile.TemporaryDirectory() as build:
            build_for_hexagon(self.folder, Path(build), _OLDEST_ARCH, prefix=self.prefix)
            return self._emulate_all(Path(build, HEXAGON_RUNNER), described, samples, outputs)
