"""The interface of an engine, which runs a bundle's files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from converters.ir import Array, TensorType, Value
from converters.report import DeviceRun

# Floats are only stored in float16, or computed in it too.
HalfPrecision = Literal["storage", "arithmetic"]


Tensors = Sequence[Array]  # The inputs or the outputs of one run, in the artifact's order and types.


@dataclass(frozen=True)
class Packets:
    """The Hexagon packets that one step executes."""

    whole: int
    longest_part: int  # The slowest of four threads.
    is_estimate: bool = False  # Only a part of the step ran.


@dataclass(frozen=True)
class Run:
    outputs: Sequence[Tensors]  # For each sample.
    engine: str  # What ran it, for the report.
    packets: Sequence[Packets] = ()  # Per step, on the first sample, if the engine counts them.
    device: DeviceRun | None = None  # The times, if it ran on a user's device.


class Engine(ABC):
    """Runs one bundle. It gets its files and settings when it is made, and never changes them."""

    @property
    def half_precision(self) -> HalfPrecision | None:
        """Tells how the engine uses float16 where the artifact's types say more, or None if it doesn't."""
        return None

    def curve_error(self, op: Value) -> float:
        """Returns the absolute error with which it approximates an op, beyond rounding.

        A quantize's is in steps. A matmul's is the share by which the highest values of its second operand are clipped.
        """
        return 0

    @property
    def is_bit_exact(self) -> bool:
        """True if a device gives bit-identical results."""
        return False

    @property
    def affordable_calls(self) -> int | None:
        """The most tokens that a check should decode after a prompt, if the engine is too slow for the usual number."""
        return None

    @property
    def files(self) -> Collection[str]:
        """The files of the bundle that `validate` and `run` read."""
        return ()

    @abstractmethod
    def describe(self) -> str:
        """Names what `run` will use. Raises EngineUnavailable."""

    def validate(self) -> None:
        """Checks the files beyond what running them does. Raises EngineError."""
        return

    def seconds_per_sample(self, work: int) -> float:
        """Estimates the time of one run from the model's multiply-adds and elements, to decide how many are run."""
        return work / 2e9

    @abstractmethod
    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        """Runs the samples in order, and loads the artifact only once if the engine can.

        Raises EngineError.
        """

    def run_for_verdict(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        """Runs the samples. An engine that stands in for the delivered code also checks that the two agree."""
        return self.run(samples, outputs)

    def session(self, outputs: Sequence[TensorType]) -> AbstractContextManager[Callable[[Tensors], Tensors]]:
        """Keeps the artifact loaded, with its state, for calls that depend on each other. Raises EngineError."""
        raise NotImplementedError
