"""What runs a bundle's files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from converters.ir import Array, TensorType

# Floats are only stored in float16, or computed in it too.
HalfPrecision = Literal["storage", "arithmetic"]


@dataclass(frozen=True)
class Run:
    outputs: Sequence[Array]  # In the artifact's order and types.
    engine: str  # What ran it, for the report.
    packets: Sequence[int] = ()  # Of each step, where the engine counts them.


class Engine(ABC):
    """It is given its files and settings when it is made, and changes neither them nor the report."""

    @property
    def half_precision(self) -> HalfPrecision | None:
        """Whether it works in less precision than the artifact's types say."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """Names what `run` will use. Raises EngineUnavailable."""

    def validate(self) -> None:
        """Checks the files beyond what running them does. Raises EngineError."""
        return

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[TensorType]) -> Run:
        """Raises EngineError."""
