"""Emulates a part of each step of the DSP's code, and requires the same bits as the host build gives.

The host build runs the model step by step. Before a step, the emulator runs one part of it on the same memory, and so
on true operands. Each byte that it changes must get the value that the host build then gives it.
"""

import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from converters.diagnostics import first_few
from converters.engines.engine import Packets, Tensors
from converters.engines.hexagon.emulator import UnknownInstruction, runner_failure
from converters.engines.hexagon.host_build import HostBuild
from converters.engines.isolation import EngineError
from converters.ir import Array, TensorType
from converters.manifest import KernelInfo

_FINEST = 1 << 20  # With this many parts, the first has a step's smallest unit of work, and the last has none.
_THREADS = 4
_LEAST_PACKETS = 20_000  # The smallest part to base an estimate on. In a smaller one, call overhead dominates.
_SHARE_FOR_WHOLE_STEPS = 0.25  # The rest of the budget is for the smallest parts of large steps, which always run.


class _Stepper:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process

    def send(self, *numbers: int) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(np.array(numbers, "<u4").tobytes())
            self._process.stdin.flush()

    def run(self, step: int, part: int, parts: int) -> int:
        """Runs one part of a step, and returns its packets."""
        assert self._process.stdout and self._process.stderr
        self.send(step, part, parts)
        if len(answer := self._process.stdout.read(4)) < 4:
            raise runner_failure(self._process.wait(), self._process.stderr.read())
        return int.from_bytes(answer, "little")


@contextmanager
def _stepper(command: Sequence[str | Path], host: HostBuild) -> Iterator[_Stepper]:
    with host.weights_path.open("rb") as weights:
        files, pipe = (weights.fileno(), host.file.fileno()), subprocess.PIPE
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=files, cwd=Path(command[-1]).parent
        )
        with suppress(BrokenPipeError), process:
            try:
                (stepper := _Stepper(process)).send(*files, host.memory.size, *host.offsets[1:])
                yield stepper
            finally:
                process.kill()


@dataclass(frozen=True)
class _Written:
    """The memory that one step writes."""

    places: Sequence[Array]
    holds_floats: bool

    @classmethod
    def by(cls, kernel: KernelInfo, host: HostBuild) -> "_Written":
        if kernel.writes is None:  # Older bundles don't record what a step writes.
            return cls([host.workspace[: host.workspace.size - host.constants["SCRATCH_BYTES"]], *host.outputs], True)
        blocks = (host.workspace if x.output is None else host.outputs[x.output] for x in kernel.writes)
        places = [block[x.offset : x.offset + x.bytes] for block, x in zip(blocks, kernel.writes, strict=True)]
        return cls(places, any(x.holds_floats for x in kernel.writes))

    def read(self) -> Array:
        """Returns the bytes of all places, with each padded to a whole word."""
        return np.concatenate([np.pad(x, (0, -x.size % 4)) for x in self.places] or [np.empty(0, np.uint8)])

    def write(self, content: Array) -> None:
        for place in self.places:
            place[:], content = content[: place.size], content[place.size + -place.size % 4 :]

    def differences(self, actual: Array, expected: Array) -> Array:
        """Marks the bytes that differ, except in NaNs, whose bits differ between the DSP and the host."""
        differs = np.asarray(actual != expected)
        if self.holds_floats and differs.any():
            differs &= ~np.repeat(np.isnan(actual.view(np.float32)) & np.isnan(expected.view(np.float32)), 4)
        return differs


@dataclass(frozen=True)
class _SpotCheck:
    """Checks one step, given the memory that it writes `before` and `after` the host build ran it."""

    stepper: _Stepper
    step: int
    kernel: KernelInfo
    written: _Written
    before: Array
    after: Array

    def _run(self, parts: Sequence[int], count: int) -> tuple[list[int], float]:
        """Returns the packets of each part, and the share of the step's changes that they made."""
        self.written.write(self.before)
        packets = [self.stepper.run(self.step, part, count) for part in parts]
        actual = self.written.read()
        self.written.write(self.after)
        changed, wrong = actual != self.before, self.written.differences(actual, self.after)
        if (wrong if len(parts) == count else wrong & changed).any():
            nodes = first_few([f'"{node}"' for node in self.kernel.nodes]) or "a copy"
            raise EngineError(
                f"{self.kernel.name} ({nodes}) gives different results under the emulator and on the host"
            )
        return packets, np.count_nonzero(changed) / max(np.count_nonzero(self.after != self.before), 1)

    def run(self, seconds: float) -> Packets:
        """Runs the whole step if that takes at most `seconds`.

        Otherwise it extrapolates from the first and last parts.
        """
        started = time.monotonic()
        (first,), share = self._run([0], _FINEST)
        count, taken = _FINEST, time.monotonic() - started
        while not share and count > _THREADS:  # That part changed nothing, so it says nothing of the whole.
            count = min(count // 4, 64)
            started = time.monotonic()
            (first,), share = self._run([0], count)
            taken = time.monotonic() - started
        if share >= 0.99:
            return Packets(first, first)
        if not share or taken / share <= seconds:
            # In reverse, so that writing into the next part shows.
            parts, _ = self._run(range(_THREADS)[::-1], _THREADS)
            return Packets(sum(parts), max(parts))
        units = min(max(round(1 / share), 2), count)
        if first < _LEAST_PACKETS and units > 2:
            units = max(units * first // _LEAST_PACKETS, 2)
            (first,), share = self._run([0], units)
        (last,), last_share = self._run([units - 1], units)
        (idle,), _ = self._run([_FINEST - 1], _FINEST)
        idle = idle if idle < min(first, last) else 0
        whole = idle + (first + last - 2 * idle) / (share + last_share)
        return Packets(round(whole), round(idle + (whole - idle) * -(-units // _THREADS) / units), is_estimate=True)


def run_with_spot_checks(
    library: Path,
    folder: Path,
    prefix: str,
    kernels: Sequence[KernelInfo],
    command: Sequence[str | Path],
    budget_seconds: float,
    samples: Sequence[Tensors],
    outputs: Sequence[TensorType],
) -> tuple[list[Tensors], list[Packets]] | None:
    """Returns the host build's results and each step's packets, or None if the emulator lacks an instruction.

    A step is checked on the first sample on which it does something, since a branch may skip it on others.
    """
    host, results = HostBuild(library, folder, prefix, outputs), list[Tensors]()
    seconds, packets = budget_seconds * _SHARE_FOR_WHOLE_STEPS / max(len(kernels), 1), dict[int, Packets]()
    with suppress(UnknownInstruction), _stepper(command, host) as stepper:
        for inputs in samples:
            host.take(inputs)
            for step, kernel in enumerate(kernels):
                if step in packets:
                    host.run_step(step)
                    continue
                before = (written := _Written.by(kernel, host)).read()
                host.run_step(step)
                if not np.array_equal(after := written.read(), before):
                    counted = _SpotCheck(stepper, step, kernel, written, before, after).run(seconds)
                    # As under the emulator alone, the packets are those of one run, or of one call of each entry.
                    packets[step] = counted if inputs is samples[0] or kernel.entry else Packets(0, 0)
                elif (
                    inputs is samples[0] and stepper.run(step, 0, _FINEST) and not np.array_equal(written.read(), after)
                ):
                    raise EngineError(
                        f"under the emulator, {kernel.name} changes memory that the host build leaves alone"
                    )
            results.append(host.results())
        return results, [packets.get(step, Packets(0, 0)) for step in range(len(kernels))]
    return None
