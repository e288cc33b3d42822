"""report.json: what a conversion did, and what it found."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from converters.diagnostics import Code, Diagnostic
from converters.manifest import Artifact, BundleFacts
from converters.manifest.language import DECODE, PREFILL
from converters.version import __version__

REPORT_NAME = "report.json"
# A cost is that of a model's only entry point, or of a language model's `decode`.
ONE_TOKEN, _ONE_CALL_OF_EACH = ", for one decoded token", ", for one call of each entry point"


def costed(entries: Collection[str]) -> tuple[Collection[str | None], str]:
    """Returns the entry points that a cost counts, with None for the only one, and the words that say so."""
    if PREFILL in entries and DECODE in entries:
        return [DECODE], ONE_TOKEN
    return [None, *entries], _ONE_CALL_OF_EACH * (len(entries) > 1)


QuantizationForm = Literal["qdq", "qoperator", "dynamic", "integer", "weights"]
Explanation = Literal["boundary", "rounding", "precision", "quantization"]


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
    max_abs_error: float | None = Field(
        description="The largest error. Null if only one side has a NaN or an infinity."
    )
    error_ratio: float | None = Field(description="The largest error as a share of what is allowed.")
    mismatched: int = Field(description="Elements outside the tolerance.")
    elements: int
    sample: int = Field(0, description="The index of the worst sample, which the figures above describe.")
    snr_db: float | None = Field(
        None, description="The signal-to-noise ratio over all samples. Null if there is no error."
    )
    cosine: float | None = Field(None, description="The cosine similarity, over all samples.")
    top1_agreement: float | None = Field(
        None, description="The share of rows with the same best class, if it has classes."
    )
    step: float | None = Field(None, description="The largest quantization step that an element may be off by.")
    noise_db: float | None = Field(
        None, description="The ratio of signal to the model's own rounding noise, if measured."
    )
    explained_by: Explanation | None = Field(None, description="Why errors beyond the plain tolerance are accepted.")


class Unexercised(BaseModel):
    """A part of the model that no sample ran."""

    node: str
    op: str
    part: Literal["then", "else", "body"]


Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class KernelTime(BaseModel):
    name: str = Field(description="The step's name, as in `kernels` of the conversion's report.")
    ms: Milliseconds


class DeviceRun(BaseModel):
    """A run on a user's own device. Each time is the least of `runs`."""

    name: str = Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$", description="The phone or the board.")
    accelerator: str = Field(description="The accelerator's name, and for OpenCL the driver's version.")
    latency_ms: Milliseconds = Field(description="The time of a whole run, including input and output copies.")
    runs: int
    kernels: list[KernelTime]


class Divergence(BaseModel):
    """The mean KL divergence from the float model's predictions, on the tokens that were checked."""

    artifact: float
    weights_alone: float = Field(description="That of the quantized weights with float32 activations, or else 0.")
    tokens: int


class Verification(BaseModel):
    status: Literal["passed", "failed", "skipped", "unavailable", "inconclusive"] = "skipped"
    engine: str | None = Field(None, description="What ran the artifact.")
    reference: str | None = Field(None, description="What ran the source.")
    reference_reused: bool = Field(False, description="Whether its results were reused from an earlier job.")
    seconds: dict[str, float] = Field({}, description="The time of each part of the check. Some parts overlap.")
    inputs: Literal["given", "seeded"] | None = None
    samples: int = Field(0, description="The number of samples that were compared.")
    added_samples: int = Field(0, description="How many of them were seeded, to cover what the given ones missed.")
    prompt_tokens: int = Field(0, description="With `llm`: the number of tokens in all prompts.")
    decoded_tokens: int = Field(0, description="With `llm`: the number of decoded tokens whose logits were compared.")
    kl: Divergence | None = Field(None, description="With `llm`, if the artifact has float16 activations.")
    layers_checked: int = Field(0, description="Inner tensors that were compared one by one.")
    further_chips: list[str] = Field([], description="The other chips of `soc`, whose binaries passed the same check.")
    unexercised: list[Unexercised] = Field([], description="The branches and loop bodies that no sample ran.")
    sizes: list[dict[str, int]] = Field([], description="The sizes of the open dimensions in each run.")
    tolerance: Tolerance | None = None
    outputs: list[OutputError] = []
    reason: str | None = Field(None, description="Why it did not pass.")
    device: DeviceRun | None = Field(None, description="The times from `lowerdeck verify --device`.")


class FirstWrong(BaseModel):
    node: str | None = None
    op: str | None = None
    tensor: str | None = None
    stage: str | None = Field(None, description="The first stage after which the tensor is wrong.")
    pass_name: str | None = Field(None, description="The pass of that stage, if one of its passes is at fault.")
    is_first: bool = Field(False, description="False if an earlier node was not cleared, as when time ran out.")


class LayerError(BaseModel):
    node: str
    op: str
    tensor: str
    max_abs_error: float | None
    error_ratio: float | None = Field(description="The error as a share of an output's tolerance. Null if quantized.")
    snr_db: float | None = Field(description="The signal-to-noise ratio. Null if there is no error.")


class Repro(BaseModel):
    """Describes the reproducer: a small model that fails as the whole did, on the inputs in repro.npz."""

    model: str = Field("repro.onnx", description="The reproducer's file, in the format of the source.")
    nodes: list[str]
    options: dict[str, Any] = Field(description="The options with which it fails.")
    data: Literal["seeded", "own"] = Field("own", description="Whose weights and inputs it holds.")


class LossFigures(BaseModel):
    snr_db: float | None = Field(description="The signal-to-noise ratio against the float model. Null if equal.")
    max_abs_error: float | None = Field(
        description="The largest error. Null if only one side has a NaN or an infinity."
    )
    cosine: float | None = None


class PartLoss(LossFigures):
    """The elements of an output that one node computes, such as a detector's scores."""

    place: str = Field(description="The smallest slice that holds them.")
    node: str | None = None


class TextLoss(BaseModel):
    """A language model's loss, on text that it was not calibrated on. A figure that is not finite is null."""

    kl: float | None = Field(description="The mean KL divergence from the float model's predictions, in nats.")
    perplexity: float | None
    float_perplexity: float | None
    tokens: int
    text: str = Field(description="What kind of text it was.")


class QuantizationLoss(LossFigures):
    name: str
    text: TextLoss | None = None
    top1_agreement: float | None = Field(None, description="The share of rows with the same best class or token.")
    parts: list[PartLoss] = Field([], description="The loss of each part, if it joins the results of several nodes.")


Precision = Literal["int4", "int8", "int16", "float"]


class QuantizedLayer(BaseModel):
    node: str
    op: str
    nodes: list[str] = Field(description="All nodes of the layer, such as a convolution and its activation.")
    precision: Precision = Field(description="The type of its input activations, or with quantize=w4, of its weights.")
    reason: str | None = Field(None, description="Why it is not at the lowest precision.")
    snr_db: float | None = Field(
        None,
        description="The worst output's SNR with only this layer quantized. Null if nothing is lost, or if it was "
        "not measured alone.",
    )
    multiply_adds: int = 0


class QuantizationSummary(BaseModel):
    """Summarizes what the option `quantize` did."""

    calibration: str = Field(description="The method that chose the ranges.")
    calibration_samples: int
    held_out_samples: int = Field(
        description="The samples on which the loss is measured. If 0, calibration's are used."
    )
    min_snr_db: float | None = Field(description="The SNR that was asked for.")
    max_kl: float | None = Field(None, description="The KL divergence that was asked for.")
    snr_db: float | None = Field(description="The SNR of the worst output, or part of an output.")
    work: dict[Precision, float] = Field(description="The share of the multiply-adds at each precision.")
    layers: list[QuantizedLayer] = Field(description="The layers, sorted by the accuracy that they cost.")


class TopScores(BaseModel):
    top1: float = Field(description="The share of the samples whose label is the best class.")
    top5: float | None = Field(description="The share whose label is among the five best. Null for five or fewer.")


class DifferingSample(BaseModel):
    index: int
    name: str = Field(description="Its path within the samples' folder, or else its index.")
    snr_db: float | None = Field(description="The SNR of its worst output against the source's.")
    label: str | None = None
    source_class: str | None = None
    artifact_class: str | None = None
    picture: str | None = Field(None, description="On a server, the job's file with a thumbnail. No bundle has it.")


class Accuracy(BaseModel):
    """How the artifact does on the user's samples, beside the uploaded model."""

    output: str | None = Field(description="The output with the classes' scores, if there is one.")
    samples: int
    measured_on: str = Field(description="What gave the artifact's figures.")
    labels: str | None = Field(description="Where the labels came from. Null if there are none.")
    source: TopScores | None
    artifact: TopScores | None
    agreement: float | None = Field(description="The share on which both have the same best class.")
    differing: list[DifferingSample] = Field(description="The samples on which they differ most, the worst first.")


class Upgrade(BaseModel):
    node: str
    op: str
    change: str


class NodeCost(BaseModel):
    node: str
    op: str
    value: int = Field(description="Work that several nodes share is credited to one of them.")
    sram_bytes: int | None = Field(None, description="The most SRAM that is in use while it runs.")
    flash_bytes: int | None = Field(None, description="The size of its encoded weights.")


class Cost(BaseModel):
    """What one run of the artifact takes, by a compiler's or an emulator's count. It is not a time on a device."""

    value: int
    unit: str = Field(description="Costs in different units can't be compared.")
    source: str = Field(description="The tool that gave the figure.")
    nodes: list[NodeCost] = Field([], description="The source nodes, the dearest first.")
    sram_bytes: int | None = None
    dram_bytes: int | None = None
    flash_bytes: int | None = None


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


class Report(BundleFacts):
    """The record of a job. It is output only: no pass, code generator or engine reads it."""

    format_version: int = 1
    converter_version: str = __version__
    converter_build: str | None = Field(None, description="A digest of the converter's code.")
    status: Literal["succeeded", "failed"] = "failed"
    quantization_loss: list[QuantizationLoss] = Field([], description="What the option `quantize` cost, by output.")
    diagnostics: list[Diagnostic] = []
    verification: Verification = Verification()
    cost: Cost | None = Field(None, description="Null if no artifact was made.")
    accuracy: Accuracy | None = Field(None, description="Null without samples of the user's, or if the check failed.")
    first_wrong: FirstWrong | None = None
    repro: Repro | None = None
    layers: list[LayerError] = Field([], description="The error at each node, with the option `per_layer`.")
    upgrades: list[Upgrade] = Field([], description="The changes that upgraded an older TOSA module to 1.0.")
    quantization: QuantizationSummary | None = None
    quantized_from: str | None = Field(None, description="With `quantize`, the SHA-256 of the float model's file.")
    stages: list[Stage] = []
    artifacts: list[Artifact] = []

    @property
    def errors(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error"]

    @property
    def pictures(self) -> list[str]:
        return [one.picture for one in self.accuracy.differing if one.picture] if self.accuracy else []

    @property
    def is_unverified(self) -> bool:
        """True if the only thing wrong with the bundle is that it could not be verified."""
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
    """Returns an artifact's path. Names come from files and servers, so one that would leave the folder is refused."""
    if not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f'"{name}" is not an artifact name')
    return folder / name


def is_program(head: bytes) -> bool:
    """True if a file starts as an executable does. Stored artifacts keep no permissions, so downloads go by this."""
    return head.startswith(b"\x7fELF")
