"""What the pipeline needs from a source model, whatever its format."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from converters.diagnostics import Diagnostic
from converters.importers.reference import Reference
from converters.importers.signature import DeclaredInput
from converters.ir import Array, Graph, TensorType, Value
from converters.report import Upgrade

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Cut:
    """Tensors that become the model's inputs and outputs."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    types: Mapping[str, TensorType] = field(default_factory=dict)  # Of inputs, where they need not be inferred.

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


@dataclass(frozen=True)
class SourceNode:
    name: str
    op: str
    reads: Sequence[str]  # Tensors.
    gives: Sequence[str]


class Source(Protocol):
    has_bfloat16: bool
    bfloat16_edges: Container[str]  # The inputs and outputs of that type, which are float32 in the graph.

    @property
    def format(self) -> Literal["onnx", "stablehlo", "tosa"]: ...

    @property
    def operators(self) -> Mapping[str, int]:
        """How often each is used. Complete once the graph has been imported."""

    @property
    def inputs(self) -> Sequence[DeclaredInput]: ...

    @property
    def outputs(self) -> Sequence[str]: ...

    @property
    def references(self) -> Sequence[Reference]:
        """The model's own runtime first, then any that can give a second opinion."""

    @property
    def upgrades(self) -> Sequence[Upgrade]:
        """What was changed to bring an old model to today's form."""

    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        """Nodes at fault become opaque ops, so later stages can add their own findings."""


@runtime_checkable
class QuantizableSource(Source, Protocol):
    def quantize(self, destination: Path, samples: Sequence[Mapping[str, Array]]) -> None:
        """Writes an int8 copy of the model, calibrated on the samples. Raises EngineError."""


@runtime_checkable
class Mapped(Protocol):
    def release_pages(self) -> None:
        """Gives back the memory of weights that have been read. Their arrays stay valid."""


@runtime_checkable
class Dissectable(Source, Protocol):
    @property
    def nodes(self) -> Sequence[SourceNode]:
        """Those of the main graph, in order."""

    @property
    def values(self) -> Mapping[str, Value]:
        """What its tensors were imported as."""

    def part(self, cut: Cut) -> "Dissectable": ...


@runtime_checkable
class Savable(Dissectable, Protocol):
    def load(self) -> "onnx.ModelProto":
        """With its weights."""

    def save(self, path: Path) -> bool:
        """False if it is too large for one file."""
