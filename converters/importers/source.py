"""What the pipeline needs from a source model, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from converters.diagnostics import Diagnostic
from converters.engines.reference import Reference
from converters.importers.signature import DeclaredInput
from converters.ir import Array, Graph, Role, TensorType, Value
from converters.report import QuantizationForm, Upgrade

if TYPE_CHECKING:
    from converters.formats.onnx.file import OnnxFile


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
    role: Role = Role.COMPUTE


class Source(ABC):
    inputs: Sequence[DeclaredInput]
    outputs: Sequence[str]
    operators: Mapping[str, int]  # How often each is used. Complete once the graph has been imported.
    references: Sequence[Reference]  # The model's own runtime first, then any that can give a second opinion.
    upgrades: Sequence[Upgrade] = ()  # What was changed to bring an old model to today's form.
    has_bfloat16 = False
    bfloat16_edges: Container[str] = ()  # The inputs and outputs of that type, which are float32 in the graph.
    takes_open_dimensions = False  # Whether `import_graph` does.
    onnx_file: "OnnxFile | None" = None  # For the outside tools that read only ONNX.

    @abstractmethod
    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        """Nodes at fault become opaque ops, so later stages can add their own findings."""

    def quantization_forms(self) -> list[QuantizationForm]:
        """Those that its operators belong to."""
        return []

    def release_pages(self) -> None:
        """Gives back the memory of weights that have been read. Their arrays stay valid."""
        return


class FileSource(Source):
    """A model as a user sent it."""

    @abstractmethod
    def with_fixed_inputs(self, values: Mapping[str, Array]) -> "FileSource":
        """The model in which these inputs are constants. The values have the inputs' types."""


def computed_name(tensor: str) -> str:
    return f"{tensor}/as computed"


class CuttableSource(Source):
    """A source whose tensors have names, so that a part of it can be converted alone."""

    @property
    @abstractmethod
    def nodes(self) -> Sequence[SourceNode]:
        """Those of the main graph, in order."""

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Value]:
        """What its tensors were imported as."""

    @abstractmethod
    def part(self, cut: Cut) -> "CuttableSource": ...

    @abstractmethod
    def unchained(self, names: Sequence[str]) -> Source:
        """The model with each of these tensors as an input, and under `computed_name` as an output too.

        So every layer between them is computed from given values. The model's other outputs stay.
        """

    def save(self, path: Path) -> bool:
        """False if it can't be written as one file."""
        return False
