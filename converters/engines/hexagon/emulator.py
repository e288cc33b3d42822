"""Runs a Hexagon bundle's runner under QEMU."""

import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from converters.engines.engine import Engine, Packets, Run, Tensors
from converters.engines.hexagon.toolchain import build_for_hexagon
from converters.engines.isolation import EngineError, EngineUnavailable, describe_exit
from converters.formats.artifacts import HEXAGON_RUNNER, WEIGHTS
from converters.ir import Array, TensorType

OLDEST_ARCH = "v66"
_ADVICE = f"Use the {WEIGHTS} that was delivered with this code, or convert the model again"
OTHER_WEIGHTS = f"{WEIGHTS} is damaged, or belongs to another model. {_ADVICE}"
SHORT_WEIGHTS = f"{WEIGHTS} is truncated, or belongs to another model. {_ADVICE}"
# The exit statuses of c/system.h. The runner gives the model valid steps and aligned buffers, so the model can only
# refuse its weights, and the inputs have been checked, so only the weights can be too short.
_EXIT_REASONS = {2: "the emulator could not allocate the model's buffers", 3: SHORT_WEIGHTS, 5: OTHER_WEIGHTS}

Emulated = tuple[list[Array], list[int]]  # The outputs, and each step's packets (of its longest part, if split).


class UnknownInstruction(EngineError):
    pass


@cache
def _version_of(program: str) -> str:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    return found[1] if (found := re.search(r"version (\d+\.\d+)", banner)) else "0.0"


def emulator() -> tuple[list[str], str]:
    """Returns the emulator's command and its version."""
    program = shutil.which("qemu-hexagon") or shutil.which("qemu-hexagon-static")
    if program is None:
        raise EngineUnavailable("qemu-hexagon is not installed.", "Install it with `apt-get install qemu-user`.")
    version = _version_of(program)
    # Before 8.1 its only CPU is v67, and it must be told so for a program built for any other.
    is_old = tuple(map(int, version.split("."))) < (8, 1)
    return [program, "-cpu", "v67"] if is_old else [program], version


def _command(runner: Path, folder: str, in_parts: bool) -> list[str]:
    # QEMU needs the execute permission, which a downloaded file has lost.
    (program := Path(folder, "runner")).touch(0o700, exist_ok=False)
    shutil.copyfile(runner, program)
    return [*emulator()[0], str(program), *(["parts"] if in_parts else [])]


def runner_failure(returncode: int, stderr: bytes) -> EngineError:
    said = stderr.decode(errors="replace").strip()[:300]
    if returncode in _EXIT_REASONS and not said:
        return EngineError(_EXIT_REASONS[returncode])
    is_unknown = returncode == -signal.SIGILL or "decode" in said or "unhandled CPU exception" in said
    return (UnknownInstruction if is_unknown else EngineError)(f"the runner {describe_exit(returncode)}. {said}")


def _parsed(answer: bytes, outputs: Sequence[TensorType]) -> Emulated:
    results, offset = [], 0
    for type in outputs:
        results.append(np.frombuffer(answer, type.dtype, type.size, offset).reshape(type.shape))
        offset += type.nbytes
    return results, np.frombuffer(answer[offset:], np.uint32).tolist()


def emulate(
    runner: Path, weights: Path, inputs: Sequence[Array], outputs: Sequence[TensorType], in_parts: bool = False
) -> Emulated:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as stream:
        with weights.open("rb") as file:
            shutil.copyfileobj(file, stream)
        stream.writelines(array.tobytes() for array in inputs)
        stream.seek(0)
        command = _command(runner, folder, in_parts)
        done = subprocess.run(command, stdin=stream, capture_output=True, cwd=folder, check=False)
    if done.returncode:
        raise runner_failure(done.returncode, done.stderr)
    return _parsed(done.stdout, outputs)


@contextmanager
def emulating(
    runner: Path, weights: Path, outputs: Sequence[TensorType], steps: int, in_parts: bool = False
) -> Iterator[Callable[[Tensors], Emulated]]:
    """Keeps the runner of a model that takes several calls alive, and yields a function that makes one call."""
    size, pipe = sum(type.nbytes for type in outputs) + 4 * steps, subprocess.PIPE
    with tempfile.TemporaryDirectory() as folder, weights.open("rb") as unsent:
        process = subprocess.Popen(_command(runner, folder, in_parts), stdin=pipe, stdout=pipe, stderr=pipe, cwd=folder)

        def call(inputs: Tensors) -> Emulated:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                shutil.copyfileobj(unsent, process.stdin)
                process.stdin.write(b"".join(array.tobytes() for array in inputs) or b"\0")
                process.stdin.flush()
            if len(answer := process.stdout.read(size)) < size:
                raise runner_failure(process.wait(), process.stderr.read() if process.stderr else b"")
            return _parsed(answer, outputs)

        with suppress(BrokenPipeError), process:
            try:
                yield call
            finally:
                process.kill()


@dataclass(frozen=True)
class EmulatorEngine(Engine):
    folder: Path
    arch: str
    estimated_seconds: float
    prefix: str

    @property
    def is_bit_exact(self) -> bool:
        return True

    @property
    def files(self) -> Sequence[str]:
        return HEXAGON_RUNNER, WEIGHTS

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
        """Emulates all samples. The first also runs split into four parts, which must give the same bits."""
        jobs = [(samples[0], True), *((inputs, False) for inputs in samples)]
        with ThreadPoolExecutor(2) as threads:  # QEMU uses one core.
            (shared, longest), *runs = threads.map(
                lambda job: emulate(runner, self.folder / WEIGHTS, job[0], outputs, job[1]), jobs
            )
        first, packets = runs[0]
        _require_same_bits(shared, first)
        return Run([results for results, _ in runs], described, list(map(Packets, packets, longest)))

    def _run_oldest_build(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        described = (
            f"qemu-hexagon {emulator()[1]}, emulating a {OLDEST_ARCH} build of model.c "
            f"in place of the {self.arch} runner, which it can't run"
        )
        with self._oldest_build() as runner:
            return self._emulate_all(runner, described, samples, outputs)

    @contextmanager
    def _oldest_build(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as build:
            build_for_hexagon(self.folder, Path(build), OLDEST_ARCH, prefix=self.prefix)
            yield Path(build, HEXAGON_RUNNER)


@dataclass(frozen=True)
class StatefulEmulator(EmulatorEngine):
    """Makes all calls in one process, for a bundle with state or with several entry points."""

    steps: int

    def _emulate_all(
        self, runner: Path, described: str, samples: Sequence[Tensors], outputs: Sequence[TensorType]
    ) -> Run:
        """Runs the calls both whole and in four parts. A step's packets are its maximum over the calls."""

        def in_order(in_parts: bool) -> list[Emulated]:
            with emulating(runner, self.folder / WEIGHTS, outputs, self.steps, in_parts) as call:
                return list(map(call, samples))

        with ThreadPoolExecutor(2) as threads:
            whole, shared = threads.map(in_order, (False, True))
        for (first, _), (second, _) in zip(whole, shared, strict=True):
            _require_same_bits(first, second)
        most = (np.max([packets for _, packets in calls], axis=0).tolist() for calls in (whole, shared))
        return Run([results for results, _ in whole], described, list(map(Packets, *most)))

    @contextmanager
    def session(self, outputs: Sequence[TensorType]) -> Iterator[Callable[[Tensors], Tensors]]:
        with ExitStack() as stack:

            def start(runner: Path) -> Callable[[Tensors], Emulated]:
                return stack.enter_context(emulating(runner, self.folder / WEIGHTS, outputs, self.steps))

            call, earlier = start(self.folder / HEXAGON_RUNNER), list[Tensors]()

            def with_any_build(inputs: Tensors) -> Tensors:
                nonlocal call
                earlier.append(inputs)
                try:
                    return call(inputs)[0]
                except UnknownInstruction:
                    call = start(stack.enter_context(self._oldest_build()))
                    return [call(again) for again in earlier][-1][0]

            yield with_any_build


def _require_same_bits(first: Tensors, second: Tensors) -> None:
    if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
        raise EngineError("its results change when its steps are split among four threads")
