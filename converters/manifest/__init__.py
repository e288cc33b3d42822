"""manifest.json: what a bundle offers. Passes and code generators fill it in, and engines read it."""

import hashlib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from converters.manifest.language import LanguageModel
from converters.preprocess import Preprocess

MANIFEST_NAME = "manifest.json"
QNN_MODEL, QNN_CONTEXT_MODEL, QNN_CONTEXT = "model.qnn.onnx", "model_ctx.onnx", "model_ctx_qnn.bin"


class TensorInfo(BaseModel):
    name: str
    shape: list[int]
    symbolic_shape: list[int | str] | None = Field(
        None, description="The shape with its open dimensions, if the artifact has any. `shape` is then an example."
    )
    padded_shape: list[int | str] | None = Field(
        None, description="The shape with its run-time sizes, if it is padded. `shape` is then its capacity."
    )
    dtype: str = Field(description="The element type in the source.")
    artifact_dtype: str | None = Field(None, description="The element type in the artifact.")
    scale: float | None = Field(None, description="With quantized_io: source value = (stored − zero_point) × scale.")
    zero_point: int | None = None
    ties_away: bool = Field(False, description="True if quantizing this input rounds ties away from zero.")


class OpenDimension(BaseModel):
    name: str = Field(description="The dimension's name, or a formula of names.")
    least: int
    most: int
    node: str | None = Field(None, description="The node that computes the size, if it depends on the data.")


class Padding(BaseModel):
    """Describes how run-time sizes go into a padded artifact and come out. Each tensor named here is int32."""

    sizes: str | None = Field(description="The input with the size of each of `input_dimensions`.")
    output_sizes: str | None = Field(description="The output with the size of each of `output_dimensions`.")
    checks: str = Field(
        description="The output with the size that each of `measured` needed, and then 1 for each of `constraints` "
        "that is broken. The other outputs are valid only if no size is over its `most`, and none is broken."
    )
    input_dimensions: list[OpenDimension]
    output_dimensions: list[OpenDimension]
    measured: list[OpenDimension]
    constraints: list[str]
    tiers: list[dict[str, int]] = Field([], description="The capacities that have code of their own.")


class QuantizedOp(BaseModel):
    node: str
    op: str
    route: Literal["float", "integer", "kernel"] = Field(
        description="Whether it is computed in float, by integer primitives, or by one of the target's own kernels."
    )
    kernel: str | None = None
    reason: str | None = Field(None, description="Why it goes through float, or why a kernel declined it.")


class MesaFigures(BaseModel):
    """Statistics of a kernel from Mesa's compiler, which is not Qualcomm's. Nothing was run."""

    adreno: int = Field(description="The model number of the GPU that it was compiled for.")
    registers: int = Field(description="Registers per work item, of four 32-bit values each.")
    waves: int = Field(description="The waves that fit in a shader core at once, out of 16.")
    wave_size: int = Field(description="The work items per wave.")
    spills: int = Field(description="Instructions that load or store private memory.")
    multiply_adds_per_slot: float | None = Field(description="Multiply-adds per issue slot, in the innermost loop.")


class Extent(BaseModel):
    """A run of bytes in the workspace, or in an output."""

    output: int | None = Field(description="The output's number, or null for the workspace.")
    offset: int
    bytes: int
    holds_floats: bool


class KernelInfo(BaseModel):
    """One step of generated code."""

    name: str = Field(description="The step's function in the generated code.")
    kernel: str = Field(
        description="The tuned kernel that it calls, or for a generic loop nest, `loops` or `hvx_loops`."
    )
    nodes: list[str]
    credited_to: str | None = Field(None, description="The one of `nodes` that its cost is credited to.")
    entry: str | None = Field(None, description="The entry point that it belongs to, if there are several.")
    multiply_adds: int
    packets: int | None = Field(
        None, description="Hexagon packets under the emulator. They omit stalls, so are no time."
    )
    packets_are_estimated: bool = Field(False, description="Whether only a part of the step ran under the emulator.")
    writes: list[Extent] | None = Field(None, description="On Hexagon, the memory that it writes.")
    packets_on_four_threads: int | None = Field(None, description="The packets of the slowest of four threads.")
    bytes_moved: int | None = Field(None, description="Device memory read and written, with no element counted twice.")
    function: str | None = Field(None, description="Its kernel in kernels.cl, which equal steps share.")
    mesa: MesaFigures | None = Field(None, description="Statistics from Mesa's compiler, if it is installed.")


class DeviceUse(BaseModel):
    """The GPU resources of one run. These are counts from the generated code, and hold on any device."""

    launches: int
    bytes_moved: int
    peak_memory_bytes: int = Field(description="Weights, inputs, outputs and workspace, without a driver's padding.")
    computes_halves: bool = Field(False, description="Whether the device needs cl_khr_fp16.")
    takes_dot_products: bool = Field(False, description="Whether int8 kernels use a dot product extension if present.")


class QnnGraph(BaseModel):
    """One graph of a context binary."""

    model: str = Field(QNN_MODEL, description="The ONNX file that was compiled.")
    wrapper: str = Field(QNN_CONTEXT_MODEL, description="The file that ONNX Runtime opens.")
    capacities: dict[str, int] = Field({}, description="For a smaller tier, the largest sizes that it takes.")
    shapes: dict[str, list[int]] = Field({}, description="For a smaller tier, the shapes of its inputs and outputs.")

    @property
    def context(self) -> str:
        """The name that the provider gives a context binary whose first graph this is."""
        return self.wrapper.removesuffix(".onnx") + "_qnn.bin"


class QnnStep(BaseModel):
    file: str = Field(description="The file that ONNX Runtime opens.")
    compiled_from: str | None = Field(None, description="The ONNX file behind a wrapper. Null if the host runs it.")


class QnnCall(BaseModel):
    """An entry point of a language model at one tier of its context."""

    entry: str
    positions: int = Field(description="The length of its KV cache.")
    steps: list[QnnStep] = Field(description="The graphs to run in order. They pass tensors on by their names.")
    dram_bytes: int = Field(0, description="The traffic of its graphs for the HTP, by Qualcomm's schedule.")


class QnnBinary(BaseModel):
    """An HTP context binary, and the chips that can load it."""

    soc: str = Field(description="The chip that it was compiled for.")
    soc_model: int
    arch: str
    chips: list[str] = Field(description="The known chips of that architecture that have all that the model uses.")
    needs_float16: bool
    context: str = Field(QNN_CONTEXT, description="The context binary's file.")
    graphs: list[QnnGraph] = Field([QnnGraph()], description="Its graphs, from the largest tier to the smallest.")
    further_contexts: list[str] = Field([], description="The other binaries of a language model that is split.")
    calls: list[QnnCall] = Field([], description="A language model's calls, each from its longest tier on.")


class QnnNeeds(QnnBinary):
    """Describes the context binary for the first chip of `soc`, and lists those for the others."""

    qnn_version: str = Field(description="The runtime must be this release of QNN, or a later one.")
    further_chips: list[QnnBinary] = []

    @property
    def binaries(self) -> list[QnnBinary]:
        return [self, *self.further_chips]


class Artifact(BaseModel):
    name: str
    bytes: int
    sha256: str

    @classmethod
    def of(cls, folder: Path, name: str) -> Self:
        with (folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return cls(name=name, bytes=file.tell(), sha256=digest)


class BundleFacts(BaseModel):
    """The part of a manifest that the report repeats."""

    target: str
    options: dict[str, Any] = Field({}, description="The options as they took effect, defaults included.")
    inputs: list[TensorInfo] = []
    outputs: list[TensorInfo] = []
    preprocess: dict[str, Preprocess] = Field({}, description="The option of that name, completed, by input.")
    constraints: list[str] = Field([], description="The conditions on the open dimensions, which the artifact checks.")
    padding: Padding | None = None
    seed: str | None = Field(None, description="The input that the random operators draw from.")
    language: LanguageModel | None = None
    overflow_guards: list[str] = Field([], description="The nodes that the artifact tests for overflow of 32 bits.")
    extensions: list[str] = Field([], description="The TOSA extensions that the artifact needs.")
    quantized_ops: list[QuantizedOp] = []
    inexact_nodes: list[str] = Field([], description="The nodes of a TFLite model that may be one step from LiteRT's.")
    kernels: list[KernelInfo] = []
    device_use: DeviceUse | None = None
    qnn: QnnNeeds | None = None
    emulation_estimate_seconds: float | None = None


class EntryPoint(BaseModel):
    number: int = Field(0, description="With several entry points, the value of the last input that selects this one.")
    inputs: dict[str, list[int]] = Field(description="The shape of each of the bundle's inputs that it reads.")
    outputs: list[str] = Field(description="The bundle's outputs that it writes.")
    output_shapes: dict[str, list[int]] = Field({}, description="The shape of each that is smaller than the bundle's.")
    source_names: dict[str, str] = Field({}, description="The source's name of each tensor that the bundle renamed.")

    def source_name(self, name: str) -> str:
        return self.source_names.get(name, name)


class Manifest(BundleFacts):
    """Describes what a bundle offers.

    `inputs` and `outputs` list the tensors of all entry points, in the order of the generated code's arguments.
    """

    manifest_version: Literal[1] = 1
    entries: dict[str, EntryPoint] = {}
    state: list[TensorInfo] = Field([], description="The tensors that the bundle keeps from one call to the next.")
    files: list[Artifact] = Field([], description="The code and the weights, each with its digest.")

    @property
    def takes_calls(self) -> bool:
        """True if it has state or several entry points, so that its runs aren't independent samples of one function."""
        return bool(self.state) or len(self.entries) > 1
