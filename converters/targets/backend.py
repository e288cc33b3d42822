"""What a target implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic

from converters.ir import Array, DType, Graph, TensorType
from converters.options import TargetOptions
from converters.passes.quantization.routes import Routing
from converters.recorder import Pass, Recorder


class Backend(ABC, Generic[TargetOptions]):
    def __init__(self, options: TargetOptions) -> None:
        self.options = options

    @property
    def quantized_io(self) -> bool:
        return self.options.quantized_io

    def routing(self) -> Routing:
        """How quantized ops are lowered."""
        return Routing(self.options.canonicalize_qnn)

    @abstractmethod
    def passes(self) -> list[tuple[str, Pass]]:
        """The named stages that make a simplified graph legal."""

    @abstractmethod
    def emit(self, graph: Graph, recorder: Recorder) -> None:
        """Writes the artifacts of a legal graph, in one or more stages."""

    def storage_type(self, dtype: DType) -> DType:
        """How the artifact declares a type of the legal graph."""
        return dtype

    @abstractmethod
    def engine(self) -> str:
        """Names what `run` uses. Raises EngineUnavailable."""

    def validate(self, out: Path) -> None:
        """Checks the delivered files beyond what running them does. Raises EngineError."""
        return

    @abstractmethod
    def run(self, out: Path, inputs: Sequence[Array], outputs: Sequence[TensorType]) -> list[Array]:
        """Runs the delivered files. Raises EngineError."""
