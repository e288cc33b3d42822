"""Options that every target takes, and the parsing of a target's options."""

import difflib
from collections.abc import Iterable, Mapping
from enum import Flag, auto
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from converters.diagnostics import Code, ConversionError, error
from converters.preprocess import Preprocess, PreprocessByInput


def _no_boolean(given: Any) -> Any:
    """Rejects a boolean, which pydantic would accept as 0 or 1."""
    if isinstance(given, bool):
        raise ValueError(f"it can't be {str(given).lower()}")
    return given


def _number_or_list(given: Any) -> Any:
    if not isinstance(given, int | float | list):
        raise ValueError("give a number, a boolean or nested lists")
    return given


Length = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_no_boolean)]
FixedValue = Annotated[bool | int | float | list[Any], BeforeValidator(_number_or_list)]
Names = Annotated[list[str], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)]

Calibration = Literal["minmax", "percentile", "mse"]

DEFAULT_MIN_SNR_DB = 25
DEFAULT_MAX_KL, DEFAULT_KL_FOR_AUTO = 0.3, 0.03
KEPT_FLOAT = "keep_float names it"  # The report's reason.
ALL_SIGNATURES = "*"
DEFAULT_CONTEXT, DEFAULT_PREFILL_CHUNK, DEFAULT_SOURCE_LENGTH = 2048, 32, 512


class Scope(Flag):
    """Tells what an option applies to. Each field states its own scope, so no list of names has to be maintained."""

    SELECTS_MODEL = auto()  # It chooses what is converted, out of the upload.
    BINDS_SIZES = auto()
    WHOLE_MODEL = auto()  # The conversion of a part of the model, for a check or a diagnosis, leaves it out.
    NEEDS_LLM = auto()
    NOT_WITH_LLM = auto()
    NEEDS_QUANTIZE = auto()
    NOT_WITH_PACKED_WEIGHTS = auto()
    NEEDS_C = auto()  # It applies to generated C, which backend=qnn does not make.


_SELECTS_MODEL = Scope.SELECTS_MODEL | Scope.WHOLE_MODEL
_FOR_QUANTIZER = Scope.NEEDS_QUANTIZE | Scope.WHOLE_MODEL
_FOR_CALIBRATION = _FOR_QUANTIZER | Scope.NOT_WITH_PACKED_WEIGHTS
CANONICALIZE_QNN = (
    "True lowers quantized ops to integer primitives. False keeps them whole, for the target's own kernels."
)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    dims: Annotated[dict[str, Length], Scope.BINDS_SIZES] = Field(
        default_factory=dict,
        description="Sizes of the model's named dimensions.",
        examples=[{"batch_size": 1, "sequence_length": 128}],
    )
    input_shapes: Annotated[dict[str, list[Length]], Scope.BINDS_SIZES | Scope.WHOLE_MODEL | Scope.NOT_WITH_LLM] = (
        Field(
            default_factory=dict,
            description="Complete shapes by input name, for inputs with unnamed dimensions.",
            examples=[{"image": [1, 3, 224, 224]}],
        )
    )
    max_dims: Annotated[dict[str, Length], Scope.BINDS_SIZES | Scope.NOT_WITH_LLM] = Field(
        default_factory=dict,
        description="Upper bounds of sizes that vary at run time. Name an input's dimension, or the node that "
        "computes a data-dependent size.",
        examples=[{"sequence_length": 512}],
    )
    archive_member: Annotated[str | None, _SELECTS_MODEL] = Field(
        None,
        description="Which file of a folder, a zip or a tar to convert, if it has several. Several, with commas "
        "between them, become the entry points of one bundle.",
    )
    signature: Annotated[str | None, _SELECTS_MODEL] = Field(
        None,
        description="Which signature of a TFLite model to convert, if not its main one. Several, with commas between "
        "them, or `*` for all, become the entry points of one bundle.",
    )
    cut_inputs: Annotated[Names, _SELECTS_MODEL] = Field(
        [], description="Tensors that become the model's inputs; what computes them is dropped."
    )
    cut_outputs: Annotated[Names, _SELECTS_MODEL] = Field(
        [], description="Tensors that become the model's outputs; what follows is dropped."
    )
    fixed_inputs: Annotated[dict[str, FixedValue], _SELECTS_MODEL] = Field(
        default_factory=dict,
        description="Inputs that become constants, each with one value or with nested lists.",
        examples=[{"sample_rate": 16000}],
    )
    preprocess: Annotated[PreprocessByInput, _SELECTS_MODEL | Scope.NOT_WITH_LLM] = Field(
        default_factory=dict,
        description="How raw data becomes each input. With `pixels`, the artifact takes a camera's bytes, and samples "
        "may be images.",
        examples=[{"image": {"pixels": "rgba", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}],
    )
    state: Annotated[dict[str, str], Scope.WHOLE_MODEL | Scope.NOT_WITH_LLM] = Field(
        default_factory=dict,
        description="Outputs that the artifact keeps, each with the input that it becomes in the next call. A `*` in "
        "both names matches several pairs.",
        examples=[{"stateN": "state"}],
    )
    llm: bool = Field(False, description="Convert a decoder into a bundle that keeps its KV cache and generates text.")
    context_length: Annotated[int | None, Scope.NEEDS_LLM] = Field(
        None,
        ge=1,
        le=2**20,
        description=f"With `llm`: the KV cache's length in tokens. By default {DEFAULT_CONTEXT}, or all that the "
        "model has positions for.",
    )
    prefill_chunk: Annotated[int | None, Scope.NEEDS_LLM] = Field(
        None,
        ge=1,
        le=1024,
        description=f"With `llm`: how many tokens of a prompt run at once. By default {DEFAULT_PREFILL_CHUNK}.",
    )
    source_length: Annotated[int | None, Scope.NEEDS_LLM] = Field(
        None,
        ge=1,
        le=2**16,
        description=f"With `llm`: the most tokens that an encoder takes. By default {DEFAULT_SOURCE_LENGTH}, or all "
        "that it has positions for.",
    )
    verify: bool = Field(True, description="Run the artifact and compare it with the source.")
    tolerance: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="Relative error allowed in float outputs. The default follows the model's float type.",
    )
    per_layer: Annotated[bool, Scope.WHOLE_MODEL] = Field(
        False, description="Measure the error at every node, with a second artifact."
    )
    diagnose_seconds: float = Field(
        300,
        ge=0,
        allow_inf_nan=False,
        description="Time limit for finding the first wrong node. 0 also skips the reproducer.",
    )
    repro_data: Annotated[Literal["seeded", "own"], Scope.WHOLE_MODEL] = Field(
        "seeded", description="`own` lets a reproducer hold your weights and inputs, if seeded ones hide the fault."
    )
    canonicalize_qnn: bool = Field(True, description=CANONICALIZE_QNN)
    quantized_io: Annotated[bool, Scope.NOT_WITH_LLM | Scope.NOT_WITH_PACKED_WEIGHTS] = Field(
        False,
        description="Take and return integers instead of floats. The manifest gives their scales and zero points.",
    )
    quantize: Annotated[Literal["int8", "w8a16", "w4", "auto"] | None, _FOR_QUANTIZER] = Field(
        None,
        description="Quantize a float model first, calibrated on the sample inputs. `w8a16` has 16-bit activations; "
        "`auto` widens only the sensitive layers, until `min_snr_db` is met. `w4` only packs weights into 4 bits, and "
        "needs no samples. With `llm`, `auto` gives each matrix 4 or 8 bits, until `max_kl` is met.",
    )
    min_snr_db: Annotated[float | None, _FOR_QUANTIZER] = Field(
        None,
        allow_inf_nan=False,
        description=f"With `quantize`: fail if an output's SNR against the float model is lower. `auto` aims at "
        f"{DEFAULT_MIN_SNR_DB} by default.",
    )
    max_kl: Annotated[float | None, _FOR_QUANTIZER | Scope.NEEDS_LLM] = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="With `llm` and `quantize`: fail if the mean KL divergence from the float model's predictions is "
        f"higher. By default {DEFAULT_MAX_KL}, and `auto` aims at {DEFAULT_KL_FOR_AUTO}.",
    )
    keep_float: Annotated[Names, _FOR_QUANTIZER] = Field(
        [], description="With `quantize`: nodes that stay float, by name, pattern or operator."
    )
    keep_16bit: Annotated[Names, _FOR_CALIBRATION] = Field(
        [], description="With `quantize`: nodes that get 16 bits, by name, pattern or operator."
    )
    calibration: Annotated[Calibration | None, _FOR_CALIBRATION] = Field(
        None, description="With `quantize`: the calibration method. By default all are tried, and the best is kept."
    )
    bias_correction: Annotated[bool, _FOR_CALIBRATION] = Field(
        True, description="With `quantize`: offset the mean error of rounded weights."
    )

    @property
    def delivers_own_sample(self) -> bool:
        return False

    @property
    def why_stateless(self) -> str | None:
        """The reason that the artifact can have neither state nor several entry points, or None if it can."""
        return None

    @property
    def packs_weights(self) -> bool:
        """True if the weights are quantized, and the activations stay float."""
        return self.quantize == "w4" or (self.llm and self.quantize == "auto")

    @property
    def quantizes_activations(self) -> bool:
        return self.quantize is not None and not self.packs_weights

    def artifact_names(self) -> list[str]:
        """Returns the files that the target writes with these options."""
        raise NotImplementedError

    @classmethod
    def names_in(cls, scope: Scope) -> set[str]:
        """Returns the options that have any of these scopes."""
        fields = cls.model_fields.items()
        return {name for name, field in fields if any(isinstance(x, Scope) and x & scope for x in field.metadata)}

    def _changed(self, scope: Scope) -> str | None:
        """Returns the first option of this scope that does not have its default."""
        defaults, names = type(self).model_fields, sorted(self.names_in(scope))
        return next((x for x in names if getattr(self, x) != defaults[x].get_default(call_default_factory=True)), None)

    @model_validator(mode="after")
    def _fits_a_language_model(self) -> Self:
        if not self.llm and (name := self._changed(Scope.NEEDS_LLM)):
            raise ValueError(f'Option "{name}" needs the option "llm"')
        if self.llm and (name := self._changed(Scope.NOT_WITH_LLM)):
            raise ValueError(f'Option "llm" can\'t take "{name}"')
        if self.llm and self.quantizes_activations:
            raise ValueError('Option "llm" takes only quantize=w4 or auto, since its activations stay float')
        return self

    @model_validator(mode="after")
    def _can_keep_state(self) -> Self:
        if self.state and (why := self.why_stateless):
            raise ValueError(f'Option "state" is refused, since {why}. Without it, the state stays inputs and outputs')
        return self

    @model_validator(mode="after")
    def _controls_need_quantize(self) -> Self:
        if not self.quantize and (name := self._changed(Scope.NEEDS_QUANTIZE)):
            raise ValueError(f'Option "{name}" needs the option "quantize"')
        if self.packs_weights and (name := self._changed(Scope.NOT_WITH_PACKED_WEIGHTS)):
            asked = "quantize=w4" if self.quantize == "w4" else 'With "llm", quantize=auto'
            raise ValueError(f'{asked} leaves activations alone, so it can\'t take "{name}"')
        return self

    @model_validator(mode="after")
    def _has_no_contradiction(self) -> Self:
        if self.per_layer and not self.verify:
            raise ValueError('Option "per_layer" runs the artifact, which verify=false rules out')
        if both := sorted(self.dims.keys() & self.max_dims.keys()):
            raise ValueError(f'"{both[0]}" is in both "dims" and "max_dims"')
        return self

    @field_validator("*", mode="before")
    @classmethod
    def _only_flags_are_booleans(cls, given: Any, info: ValidationInfo) -> Any:
        return given if cls.model_fields[info.field_name or ""].annotation is bool else _no_boolean(given)


TargetOptions = TypeVar("TargetOptions", bound=Options)


def suggestion(name: str, known: Iterable[str]) -> str:
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    listing = f"Known: {', '.join(choices)}." if choices else "There are none."
    return f'Did you mean "{nearest[0]}"? {listing}' if nearest else listing


def parse_options(model: type[TargetOptions], given: Mapping[str, Any]) -> TargetOptions:
    try:
        return model.model_validate(given)
    except ValidationError as invalid:
        found = []
        for problem in invalid.errors():
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                hint = suggestion(str(problem["loc"][-1]), (Preprocess if problem["loc"][1:] else model).model_fields)
                found.append(error(Code.UNKNOWN_OPTION, f'Unknown option "{key}".', hint))
            else:
                reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
                found.append(error(Code.INVALID_OPTION, f'Option "{key}": {reason}.' if key else f"{reason}."))
        raise ConversionError(*found) from None
