"""What a target implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Generic

import numpy as np

from converters.diagnostics import Diagnostic
from converters.ir import Array, DType, Graph, TensorType
from converters.options import TargetOptions
from converters.passes import Pass
from converters.passes.quantization.routes import Routing
from converters.passes.quantization.stages import quantization_stages
from converters.passes.simplify import simplify
from converters.recorder import Recorder
from converters.report import Report, TensorInfo, Tolerance

# Gives, in the artifact's types, the inputs, and each expected output with the error allowed in its elements.
Sample = Callable[[], tuple[list[Array], list[tuple[Array, Array]]]]


def artifact_type(info: TensorInfo) -> TensorType:
    return TensorType(np.dtype(info.artifact_dtype), tuple(info.shape))


def output_types(report: Report) -> list[TensorType]:
    return [artifact_type(info) for info in report.outputs]


class Backend(ABC, Generic[TargetOptions]):
    def __init__(self, options: TargetOptions) -> None:
        self.options = options

    @property
    def quantized_io(self) -> bool:
        return self.options.quantized_io

    @property
    def keeps_dimensions_open(self) -> bool:
        return False

    def warm_up(self) -> None:
        """Starts loading the engines that the options will need, while the model is converted."""
        return

    def routing(self) -> Routing:
        """How quantized ops are lowered."""
        return Routing(self.options.canonicalize_qnn)

    def stages(self, imported: Graph) -> list[tuple[str, Pass]]:
        """Everything between the import and `emit`."""
        quantization = quantization_stages(imported, self.quantized_io, self.routing())
        return [("simplify", simplify), *quantization, *self.passes()]

    def passes(self) -> list[tuple[str, Pass]]:
        """The named stages that make a simplified graph legal."""
        return []

    @abstractmethod
    def emit(self, graph: Graph, recorder: Recorder) -> None:
        """Writes the artifacts of a legal graph, in one or more stages."""

    def storage_type(self, dtype: DType) -> DType:
        """How the artifact declares a type of the legal graph."""
        return dtype

    @abstractmethod
    def engine(self, report: Report) -> str:
        """Names what `run` uses. Raises EngineUnavailable."""

    def tolerance(self, usual: Tolerance) -> Tolerance:
        """For an engine that computes in less precision than the artifact's types say."""
        return usual

    def validate(self, out: Path) -> None:
        """Checks the delivered files beyond what running them does. Raises EngineError."""
        return

    def unrepresentable_on(self, inputs: Mapping[str, Array]) -> Diagnostic | None:
        """After a failed verification: the node with values that the target can't hold, if there is one."""
        return None

    def keep_sample(self, out: Path, sample: Sample) -> list[str]:
        """Writes files with which a user repeats the check on a device, and gives their names."""
        return []

    @abstractmethod
    def run(self, out: Path, report: Report, inputs: Sequence[Array]) -> list[Array]:
        """Runs the delivered files, and notes in the report what it measured. Raises EngineError."""
