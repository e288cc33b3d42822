"""report.json: what a conversion did, and what it found."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from converters.diagnostics import Code, Diagnostic
from converters.version import __version__

REPORT_NAME = "report.json"

# A language model's entry points, and the tensors of one call.
PREFILL, DECODE, RESET = "prefill", "decode", "reset"
TOKEN_IDS, POSITION, COUNT, IS_PREFILL, LOGITS = "tokens", "position", "count", "is_prefill", "logits"

QuantizationForm = Literal["qdq", "qoperator", "dynamic", "integer", "weights"]
Explanation = Literal["boundary", "rounding", "precision", "quantization"]


class TensorInfo(BaseModel):
    name: str
    shape: list[int]
    symbolic_shape: list[int | str] | None = Field(
        None, description="With open dimensions; `shape` is then an example."
    )
    padded_shape: list[int | str] | None = Field(
        None, description="With sizes that are known only at run time; `shape` is then the most that it holds."
    )
    dtype: str = Field(description="In the source.")
    artifact_dtype: str | None = Field(None, description="In the artifact.")
    scale: float | None = Field(None, description="With quantized_io: source value = (stored − zero_point) × scale.")
    zero_point: int | None = None
    ties_away: bool = Field(False, description="The source rounds such an input's ties away from zero, not to even.")


class OpenDimension(BaseModel):
    name: str = Field(description="Or a formula of names.")
    least: int
    most: int
    node: str | None = Field(None, description="The one that measures it, if the data decides it.")


class Padding(BaseModel):
    """How sizes that are known only at run time go into the artifact and come out. Each tensor named here is int32."""

    sizes: str | None = Field(description="The input with the size of each of `input_dimensions`.")
    output_sizes: str | None = Field(description="The output with the size of each of `output_dimensions`.")
    checks: str = Field(
        description="The output with the size that each of `measured` needed, and then 1 for each of `constraints` "
        "that is broken. The other outputs hold only if no size is over its `most`, and none is broken."
    )
    input_dimensions: list[OpenDimension]
    output_dimensions: list[OpenDimension]
    measured: list[OpenDimension]
    constraints: list[str]
    tiers: list[dict[str, int]] = Field([], description="The capacities that have code of their own.")


class EntryCost(BaseModel):
    """What one call of an entry point takes, on the targets that emit code."""

    steps: int = Field(description="On Adreno, launches.")
    bytes_moved: int | None = Field(None, description="With a full context.")
    packets: int | None = Field(None, description="Under the emulator, at the longest context that was verified.")


class LanguageModel(BaseModel):
    """What the option `llm` made."""

    context_length: int
    prefill_chunk: int = Field(description="The most tokens in one call of prefill.")
    vocabulary: int
    cache_elements_per_token: int
    token_input: str = Field(description="Its name in the source.")
    logits_output: str = Field(description="Its name in the source.")
    stop_tokens: list[int] = Field([], description="Those that end an answer, by the files beside the model.")
    entries: dict[str, EntryCost] = {}


class Tolerance(BaseModel):
    relative: float
    absolute: float = Field(0, description="An error that any element may have.")
    near_zero: Literal["quartile", "peak"] = Field(
        "quartile", description="Which magnitude of an output its errors near zero are measured against."
    )
    reason: str


class OutputError(BaseModel):
    name: str
    passed: bool
    max_abs_error: float | None = Field(description="Null when a NaN or an infinity is on one side only.")
    error_ratio: float | None = Field(description="The largest error as a share of what is allowed.")
    mismatched: int = Field(description="Elements outside the tolerance.")
    elements: int
    sample: int = Field(0, description="The number of the sample that fared worst, which the figures above are of.")
    snr_db: float | None = Field(None, description="Signal to error, over all samples. Null if they are equal.")
    cosine: float | None = Field(None, description="The cosine similarity, over all samples.")
    top1_agreement: float | None = Field(
        None, description="The share of rows with the same best class, if it has classes."
    )
    step: float | None = Field(None, description="The largest quantization step that an element may be off by.")
    noise_db: float | None = Field(None, description="Signal to the model's own rounding noise, where that was needed.")
    explained_by: Explanation | None = Field(None, description="Why elements outside the plain tolerance are no fault.")


class Unexercised(BaseModel):
    """A part of the model that no sample ran."""

    node: str
    op: str
    part: Literal["then", "else", "body"]


Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class KernelTime(BaseModel):
    name: str = Field(description="As in the `kernels` of the conversion's report.")
    ms: Milliseconds


class DeviceRun(BaseModel):
    """A run on a user's own device. Each time is the least of `runs`."""

    name: str = Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$", description="The phone or the board.")
    accelerator: str = Field(description="As its driver calls it.")
    latency_ms: Milliseconds = Field(description="Of a whole run, with the copies of its inputs and outputs.")
    runs: int
    kernels: list[KernelTime]


class Verification(BaseModel):
    status: Literal["passed", "failed", "skipped", "unavailable", "inconclusive"] = "skipped"
    engine: str | None = Field(None, description="What ran the artifact.")
    reference: str | None = Field(None, description="What ran the source.")
    reference_reused: bool = Field(False, description="Its results were kept from a job with this model and inputs.")
    seconds: dict[str, float] = Field({}, description="For each part of the check. Some overlap.")
    inputs: Literal["given", "seeded"] | None = None
    samples: int = Field(0, description="How many were compared.")
    added_samples: int = Field(0, description="Of those, the seeded ones that ran what the given ones did not.")
    prompt_tokens: int = Field(0, description="With `llm`: how many were given, in all prompts.")
    decoded_tokens: int = Field(0, description="With `llm`: how many followed them, each with its logits compared.")
    layers_checked: int = Field(0, description="Inner tensors that were compared one by one.")
    unexercised: list[Unexercised] = Field([], description="The branches and loop bodies that no sample ran.")
    sizes: list[dict[str, int]] = Field([], description="Those of the open dimensions, in each run.")
    tolerance: Tolerance | None = None
    outputs: list[OutputError] = []
    reason: str | None = Field(None, description="Why it did not pass.")
    device: DeviceRun | None = Field(None, description="With `lowerdeck verify --device`.")


class FirstWrong(BaseModel):
    node: str | None = None
    op: str | None = None
    tensor: str | None = None
    stage: str | None = Field(None, description="The first after which it is wrong.")
    pass_name: str | None = Field(None, description="The pass of that stage, if one of its passes is at fault.")
    is_first: bool = Field(False, description="False if an earlier node was not cleared, as when time ran out.")


class LayerError(BaseModel):
    node: str
    op: str
    tensor: str
    max_abs_error: float | None
    error_ratio: float | None = Field(description="As a share of what an output is allowed. Null if it is quantized.")
    snr_db: float | None = Field(description="Null if they are equal.")


class Repro(BaseModel):
    """Of a small model that fails as the whole did, on the inputs in the artifact repro.npz."""

    model: str = Field("repro.onnx", description="The artifact, which has the format of the source.")
    nodes: list[str]
    options: dict[str, Any] = Field(description="Those with which it fails.")
    data: Literal["seeded", "own"] = Field("own", description="Whose weights and inputs it holds.")


class QuantizedOp(BaseModel):
    node: str
    op: str
    route: Literal["float", "integer", "kernel"] = Field(
        description="Through float; as integer primitives; or whole, in a form of the target's own."
    )
    kernel: str | None = None
    reason: str | None = Field(None, description="Why it goes through float, or why a kernel declined it.")


class LossFigures(BaseModel):
    snr_db: float | None = Field(description="The float model's output against the quantized one's. Null if equal.")
    max_abs_error: float | None = Field(description="Null when a NaN or an infinity is on one side only.")
    cosine: float | None = None


class PartLoss(LossFigures):
    """The elements of an output that one node computes, such as a detector's scores."""

    place: str = Field(description="The smallest slice that holds them.")
    node: str | None = None


class QuantizationLoss(LossFigures):
    name: str
    top1_agreement: float | None = Field(None, description="The share of rows with the same best class.")
    parts: list[PartLoss] = Field([], description="If it joins the results of several nodes.")


Precision = Literal["int4", "int8", "int16", "float"]


class QuantizedLayer(BaseModel):
    node: str
    op: str
    nodes: list[str] = Field(description="All that it stands for, such as a convolution and its activation.")
    precision: Precision = Field(description="Of the activations that it reads, or with quantize=w4, of its weights.")
    reason: str | None = Field(None, description="Why it is not at the lowest precision.")
    snr_db: float | None = Field(
        None, description="Of the worst output, with only this layer at the lowest precision. Null if nothing is lost."
    )
    multiply_adds: int = 0


class Quantization(BaseModel):
    """What the option `quantize` did."""

    calibration: str = Field(description="The method that chose the ranges.")
    calibration_samples: int
    held_out_samples: int = Field(description="Those that the loss is of. With none, it is of the calibration samples.")
    min_snr_db: float | None = Field(description="What was asked for.")
    snr_db: float | None = Field(description="What was reached, by the worst output or part of one.")
    work: dict[Precision, float] = Field(description="The share of the multiply-adds at each precision.")
    layers: list[QuantizedLayer] = Field(description="Those that cost the most accuracy first.")


class Upgrade(BaseModel):
    node: str
    op: str
    change: str


class MesaFigures(BaseModel):
    """What Mesa's compiler makes of a kernel. It is not Qualcomm's, and nothing was run."""

    adreno: int = Field(description="The GPU that it compiled for.")
    registers: int = Field(description="Of four 32-bit values, for each work item.")
    waves: int = Field(description="How many fit in a core at once, of 16.")
    wave_size: int = Field(description="The work items in one.")
    spills: int = Field(description="Instructions that load or store private memory.")
    multiply_adds_per_slot: float | None = Field(description="In the innermost loop of a product.")


class Extent(BaseModel):
    """A run of bytes in the workspace, or in an output."""

    output: int | None = Field(description="The output's number, or null for the workspace.")
    offset: int
    bytes: int
    holds_floats: bool


class Kernel(BaseModel):
    """One step of generated code."""

    name: str = Field(description="Its function in the source.")
    kernel: str = Field(
        description="The tuned kernel that it calls, or for a generic loop nest, `loops` or `hvx_loops`."
    )
    nodes: list[str]
    entry: str | None = Field(None, description="With `llm`, the entry point that it belongs to.")
    multiply_adds: int
    packets: int | None = Field(None, description="Under the emulator. It knows no stalls, so this is no time.")
    packets_are_estimated: bool = Field(False, description="Whether only a part of the step ran under the emulator.")
    writes: list[Extent] | None = Field(None, description="On Hexagon, the memory that it writes.")
    packets_on_four_threads: int | None = Field(None, description="Of the longest of four parts of the step.")
    bytes_moved: int | None = Field(None, description="Read and written in device memory, no element counted twice.")
    function: str | None = Field(None, description="Its kernel in kernels.cl, which equal steps share.")
    mesa: MesaFigures | None = Field(None, description="Where Mesa is installed.")


class DeviceUse(BaseModel):
    """What one run asks of a GPU. These are counts from the generated code, and hold on any device."""

    launches: int
    bytes_moved: int
    peak_memory_bytes: int = Field(description="Weights, inputs, outputs and workspace, without a driver's padding.")
    computes_halves: bool = Field(False, description="Whether the device needs cl_khr_fp16.")
    takes_dot_products: bool = Field(False, description="Whether bytes go through a dot product, where there is one.")


class QnnNeeds(BaseModel):
    """What a device needs to load an HTP context binary."""

    qnn_version: str = Field(description="The runtime must be this release of QNN, or a later one.")
    soc: str = Field(description="The chip that it was compiled for.")
    soc_model: int
    arch: str
    chips: list[str] = Field(description="The known chips of that architecture that have all that the model uses.")
    needs_float16: bool


class PassRun(BaseModel):
    name: str
    seconds: float


class Stage(BaseModel):
    name: str
    seconds: float = 0
    ops: int = 0
    op_counts: dict[str, int] = {}
    ir: str | None = Field(None, description="The artifact that holds the IR after this stage.")
    passes: list[PassRun] = Field([], description="The rewrites that it ran, in order.")


class Artifact(BaseModel):
    name: str
    bytes: int
    sha256: str

    @classmethod
    def of(cls, folder: Path, name: str) -> Self:
        with (folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return cls(name=name, bytes=file.tell(), sha256=digest)


class Report(BaseModel):
    format_version: int = 1
    converter_version: str = __version__
    converter_build: str | None = Field(None, description="A digest of the converter's code.")
    status: Literal["succeeded", "failed"] = "failed"
    target: str
    options: dict[str, Any] = Field({}, description="As they took effect, defaults included.")
    quantization_loss: list[QuantizationLoss] = Field([], description="What the option `quantize` cost, by output.")
    diagnostics: list[Diagnostic] = []
    inputs: list[TensorInfo] = []
    outputs: list[TensorInfo] = []
    constraints: list[str] = Field([], description="What the artifact needs of its open dimensions, and checks.")
    padding: Padding | None = None
    seed: str | None = Field(None, description="The input that the random operators draw from.")
    language: LanguageModel | None = None
    overflow_guards: list[str] = Field([], description="The nodes that the artifact tests for overflow of 32 bits.")
    extensions: list[str] = Field([], description="Those of TOSA that the artifact needs.")
    verification: Verification = Verification()
    first_wrong: FirstWrong | None = None
    repro: Repro | None = None
    layers: list[LayerError] = Field([], description="With the option `per_layer`.")
    upgrades: list[Upgrade] = Field([], description="Each change that brought a TOSA module from before 1.0 up to it.")
    quantized_ops: list[QuantizedOp] = []
    quantization: Quantization | None = None
    quantized_from: str | None = Field(None, description="With that option, the SHA-256 of the float model's file.")
    kernels: list[Kernel] = []
    device_use: DeviceUse | None = None
    qnn: QnnNeeds | None = None
    emulation_estimate_seconds: float | None = None
    stages: list[Stage] = []
    artifacts: list[Artifact] = []

    @property
    def errors(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error"]

    @property
    def is_unverified(self) -> bool:
        """Whether the only thing wrong with the bundle is that it could not be verified."""
        return {found.code for found in self.errors} == {Code.NOT_VERIFIED}

    def fail(self, *diagnostics: Diagnostic) -> Self:
        self.status = "failed"
        self.diagnostics += diagnostics
        return self

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    def save(self, folder: Path, name: str = REPORT_NAME) -> None:
        partial = folder / f".{name}.partial"
        partial.write_text(self.to_json(), encoding="utf-8")
        partial.replace(folder / name)

    @classmethod
    def load(cls, folder: Path, name: str = REPORT_NAME) -> Self:
        return cls.model_validate_json((folder / name).read_bytes())


def inside(folder: Path, name: str) -> Path:
    """The path of an artifact. Names come from files and servers, so one that would leave the folder is refused."""
    if not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f'"{name}" is not an artifact name')
    return folder / name


def is_program(head: bytes) -> bool:
    """Stored artifacts keep no permissions, so a download is made executable by how it starts."""
    return head.startswith(b"\x7fELF")
