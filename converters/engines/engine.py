"""What runs a bundle's files."""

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
    """What one step takes."""

    whole: int
    longest_part: int  # Of four.
    is_estimate: bool = False  # Only a part of the step ran.


@dataclass(frozen=True)
class Run:
    outputs: Sequence[Tensors]  # For each sample.
    engine: str  # What ran it, for the report.
    packets: Sequence[Packets] = ()  # Of each step on the first sample, where the engine counts them.
    device: DeviceRun | None = None  # If it ran on a user's.


class Engine(ABC):
    """It is given its files and settings when it is made, and changes neither them nor the report."""

    @property
    def half_precision(self) -> HalfPrecision | None:
        """Whether it works in less precision than the artifact's types say."""
        return None

    def curve_error(self, op: Value) -> float:
        """Returns the absolute error with which its hardware approximates an op's function, beyond rounding."""
        return 0

    @property
    def is_bit_exact(self) -> bool:
        """Whether a device gives the very results that this engine does."""
        return False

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
        """A rough guess, from the model's multiply-adds and elements. It decides how many samples are run."""
        return work / 2e9

    @abstractmethod
    def run(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        """Loads the artifact once for all samples, where the engine can. One with state gets them in order.

        Raises EngineError.
        """

    def run_for_verdict(self, samples: Sequence[Tensors], outputs: Sequence[TensorType]) -> Run:
        """As `run`. An engine that stands in for the delivered code also shows here that it computes the same."""
        return self.run(samples, outputs)

    def session(self, outputs: Sequence[TensorType]) -> AbstractContextManager[Callable[[Tensors], Tensors]]:
        """Keeps the artifact loaded, with its state, for calls that depend on each other. Raises EngineError."""
        raise NotImplementedError
