"""The interface of a source model, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.diagnostics import Code, ConversionError, Diagnostic, error, warning
from converters.engines.reference import Reference
from converters.importers.run_time import RunTime, importing_for
from converters.importers.signature import DeclaredInput
from converters.ir import Array, Graph, Module, Role, TensorType, Value, ops
from converters.options import suggestion
from converters.preprocess import Preprocess
from converters.report import QuantizationForm, Upgrade

if TYPE_CHECKING:
    from converters.engines.litert import Signature
    from converters.formats.onnx.file import OnnxFile
    from converters.formats.tflite.file import TfliteFile
    from converters.passes.state import StatePair


@dataclass(frozen=True)
class Cut:
    """Tensors that become the model's inputs and outputs."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    types: Mapping[str, TensorType] = field(default_factory=dict)  # Of inputs, where they need not be inferred.
    signature: str | None = None  # The entry point to start from, in a format that has several.
    # Gives the model's own inputs their shapes, for a format that must know them to cut.
    bind: Callable[[Sequence[DeclaredInput]], Mapping[str, TensorType]] | None = None

    numbers_inputs: bool = False  # JAX's arguments are input_0 and so on, as in the bundles of earlier releases.

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs or self.signature)

    def require_all_read(self, inputs_of_part: Container[str]) -> None:
        """Refuses a cut input that no output depends on. Our own cuts, which state types, may have such inputs."""
        if idle := [name for name in self.inputs if name not in inputs_of_part and name not in self.types]:
            message = f'Option "cut_inputs": no output depends on "{idle[0]}".'
            raise ConversionError(error(Code.INVALID_OPTION, message, "Leave it out, or cut elsewhere."))


def require_tensors(
    cut: Cut,
    tensors: Collection[str],
    hints: Mapping[str, str] | None = None,
    otherwise: str = "ir/01-import.txt and Netron show the graph.",
) -> None:
    """Refuses a cut at an unknown tensor. `hints` are for names that a user may mistake for a tensor's."""
    known, found = set(tensors), []
    for option, wanted in (("cut_inputs", cut.inputs), ("cut_outputs", cut.outputs)):
        for name in (name for name in wanted if name not in known):
            hint = (hints or {}).get(name) or suggestion(name, tensors).partition("Known:")[0].strip()
            message = f'Option "{option}": there is no tensor "{name}".'
            found.append(error(Code.INVALID_OPTION, message, hint or otherwise))
    if found:
        raise ConversionError(*found)


@dataclass(frozen=True)
class SourceNode:
    name: str
    op: str
    reads: Sequence[str]  # Tensors.
    gives: Sequence[str]
    role: Role = Role.COMPUTE
    holds: Sequence[str] = ()  # The nodes in its regions and callees, where their names don't tell.


PREPROCESS_OP = "Preprocess"  # The node of the option `preprocess`. It changes an input, which keeps its name.


class Source(ABC):
    inputs: Sequence[DeclaredInput]
    outputs: Sequence[str]
    operators: Mapping[str, int]  # How often each is used. Complete once the graph has been imported.
    references: Sequence[Reference]  # The model's own runtime first, then any that can give a second opinion.
    upgrades: Sequence[Upgrade] = ()  # What was changed to bring an old model to today's form.
    has_bfloat16 = False
    bfloat16_edges: Container[str] = ()  # The inputs and outputs of that type, which are float32 in the graph.
    # The names in `dims` and `input_shapes` that were used up in cutting it, or in putting pre-processing before it.
    used_sizes: frozenset[str] = frozenset()
    preprocess: Mapping[str, Preprocess] = {}  # The option, completed, by input.
    class_names: Sequence[str] = ()  # From the model's metadata.
    onnx_file: "OnnxFile | None" = None  # For the outside tools that read only ONNX.
    tflite_file: "TfliteFile | None" = None  # For Vela, which reads that format too.
    variables: Sequence["StatePair"] = ()  # The state that the file declares, which is among the inputs and outputs.
    signature: "Signature | None" = None  # Set if its runtime can run the file as it is, and keep the variables.
    signature_keys: Sequence[str] = ()  # All that the file has.
    module: Module | None = None  # Set for a source that is in the IR already, and so needs no import.

    quick_forms: ops.QuickForms = "ignored"  # The target's choice, for a format that defines its integers to the bit.

    def import_module(
        self, types: Mapping[str, TensorType], run_time: RunTime, with_grids: bool = False
    ) -> tuple[Module | None, list[Diagnostic]]:
        """Imports the graph, with the sizes and the random numbers that it leaves to the run."""
        if self.module:
            return self.module, []
        with importing_for(run_time):
            graph, found = (self.import_with_grids if with_grids else self.import_graph)(types)
        return run_time.module_of(graph) if graph else None, [*run_time.refusals, *found]

    @abstractmethod
    def import_graph(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        """Imports the graph. Refused nodes become opaque ops, so later stages can add their own findings."""

    def import_with_grids(self, types: Mapping[str, TensorType]) -> tuple[Graph | None, list[Diagnostic]]:
        """Imports each quantized op as dequantize → float op → quantize, if the format has the scales."""
        return self.import_graph(types)

    def import_from(self, inputs: Mapping[str, Value], prefix: str = "") -> tuple[Graph | None, list[Diagnostic]]:
        """Imports the graph with some inputs computed instead of passed in. Only ONNX sources implement this.

        `prefix` goes before each node's name, to tell the files of an export apart.
        """
        raise NotImplementedError

    def references_with_noise(self, inputs: Mapping[str, str]) -> Sequence[Reference]:
        """Returns references in which each of these random nodes reads its noise from the named input."""
        raise NotImplementedError

    def stated_preprocessing(self, input: str) -> dict[str, Any]:
        """Returns the fields of `Preprocess` that the model's own metadata gives for an input."""
        return {}

    def input_grid(self, input: str) -> tuple[float, int] | None:
        """Returns the scale and the zero point of an integer input, if the format has them."""
        return None

    def may_be_empty(self, input: str) -> bool:
        """True if the model only appends to this input, as to a KV cache."""
        return False

    def quantization_forms(self) -> list[QuantizationForm]:
        """Returns the forms of quantization that the model's operators belong to."""
        return []

    def release_pages(self) -> None:
        """Gives back the memory of weights that have been read. Their arrays stay valid."""
        return


class FileSource(Source):
    """A model as a user sent it."""

    @abstractmethod
    def with_fixed_inputs(self, values: Mapping[str, Array]) -> "FileSource":
        """Returns the model with these inputs as constants. The values have the inputs' types."""

    def with_whole_caches(self) -> "FileSource":
        """Returns the decoder in a form in which each KV cache grows with every token."""
        return self


def bfloat16_notice() -> Diagnostic:
    message = "bfloat16 tensors are float32 in the artifact, rounded at the model's casts and outputs."
    return warning(Code.NARROWED_TYPE, message, "That costs memory, not precision.")


def computed_name(tensor: str) -> str:
    return f"{tensor}/as computed"


class CuttableSource(Source):
    """A source whose tensors have names, so that a part of it can be converted alone."""

    suffix = ""  # Of the file that `save` writes.

    @property
    @abstractmethod
    def nodes(self) -> Sequence[SourceNode]:
        """The nodes of the main graph, in order."""

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Value]:
        """The IR value that each tensor was imported as."""

    @abstractmethod
    def part(self, cut: Cut) -> "CuttableSource": ...

    def save(self, path: Path) -> bool:
        """Writes the model, or returns False if it can't be written as one file."""
        return False


class LayeredSource(CuttableSource):
    """A source whose nodes are the model's layers, unlike an MLIR module's, which may call whole networks."""

    @abstractmethod
    def part(self, cut: Cut) -> "LayeredSource": ...

    @abstractmethod
    def unchained(self, names: Sequence[str]) -> Source:
        """Returns the model with each of these tensors as an input, and under `computed_name` as an output too.

        So every layer between them is computed from given values. The model's other outputs stay.
        """
