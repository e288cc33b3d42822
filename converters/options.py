"""Options that every target takes, and the parsing of a target's options."""

import difflib
from collections.abc import Iterable, Mapping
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


def _no_boolean(given: Any) -> Any:
    """pydantic would take true for 1."""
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
DEFAULT_CONTEXT, DEFAULT_PREFILL_CHUNK = 2048, 32
LANGUAGE_CONTROLS = "context_length", "prefill_chunk"
_NOT_FOR_LANGUAGE = "input_shapes", "max_dims", "per_layer", "quantized_io"
_NEED_CALIBRATION = "keep_16bit", "calibration", "bias_correction"
QUANTIZER_CONTROLS = "min_snr_db", "keep_float", "keep_16bit", "calibration", "bias_correction"
CANONICALIZE_QNN = (
    "True lowers quantized ops to integer primitives. False keeps them whole, for the target's own kernels."
)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    dims: dict[str, Length] = Field(
        default_factory=dict,
        description="Sizes of the model's named dimensions.",
        examples=[{"batch_size": 1, "sequence_length": 128}],
    )
    input_shapes: dict[str, list[Length]] = Field(
        default_factory=dict,
        description="Whole shapes by input name, for dimensions that have no name.",
        examples=[{"image": [1, 3, 224, 224]}],
    )
    max_dims: dict[str, Length] = Field(
        default_factory=dict,
        description="Bounds of dimensions that stay open: those of the inputs by name, and those that data decides by "
        "their node.",
        examples=[{"sequence_length": 512}],
    )
    archive_member: str | None = Field(None, description="Which file of a zip or tar to convert, if it has several.")
    signature: str | None = Field(
        None, description="Which signature of a TFLite model to convert, if not its main one."
    )
    cut_inputs: Names = Field([], description="Tensors that become the model's inputs; what computes them is dropped.")
    cut_outputs: Names = Field([], description="Tensors that become the model's outputs; what follows is dropped.")
    fixed_inputs: dict[str, FixedValue] = Field(
        default_factory=dict,
        description="Inputs that become constants, each with one value or with nested lists.",
        examples=[{"sample_rate": 16000}],
    )
    llm: bool = Field(
        False, description="Make a decoder with a key-value cache into a bundle that keeps it, and generates text."
    )
    context_length: Annotated[Length, Field(le=2**20)] | None = Field(
        None,
        description=f"With `llm`: the most tokens that the cache holds. By default {DEFAULT_CONTEXT}, or all that the "
        "model has positions for.",
    )
    prefill_chunk: Annotated[Length, Field(le=1024)] | None = Field(
        None, description=f"With `llm`: how many tokens of a prompt run at once. By default {DEFAULT_PREFILL_CHUNK}."
    )
    verify: bool = Field(True, description="Run the artifact and compare it with the source.")
    tolerance: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="Relative error allowed in float outputs. The default follows the model's float type.",
    )
    per_layer: bool = Field(False, description="Measure the error at every node, with a second artifact.")
    diagnose_seconds: float = Field(
        300, ge=0, allow_inf_nan=False, description="Time for finding the first wrong node. 0 also makes no reproducer."
    )
    repro_data: Literal["seeded", "own"] = Field(
        "seeded", description="`own` lets a reproducer hold your weights and inputs, if seeded ones hide the fault."
    )
    canonicalize_qnn: bool = Field(True, description=CANONICALIZE_QNN)
    quantized_io: bool = Field(
        False,
        description="Drop the quantize and dequantize at the edges; the report gives their scales and zero points.",
    )
    quantize: Literal["int8", "w8a16", "w4", "auto"] | None = Field(
        None,
        description="Quantize a float model first, calibrated on the sample inputs. `w8a16` has 16-bit activations; "
        "`auto` raises only the sensitive layers, until `min_snr_db` is met. `w4` only packs weights into 4 bits, and "
        "needs no samples.",
    )
    min_snr_db: float | None = Field(
        None,
        allow_inf_nan=False,
        description=f"With `quantize`: fail if an output is further from the float model's. `auto` aims at "
        f"{DEFAULT_MIN_SNR_DB} by default.",
    )
    keep_float: Names = Field([], description="With `quantize`: nodes that stay float, by name, pattern or operator.")
    keep_16bit: Names = Field([], description="With `quantize`: nodes that get 16 bits, by name, pattern or operator.")
    calibration: Calibration | None = Field(
        None, description="With `quantize`: how ranges are chosen; `mse` is least error. By default the best is taken."
    )
    bias_correction: bool = Field(True, description="With `quantize`: offset the mean error of rounded weights.")

    @property
    def delivers_own_sample(self) -> bool:
        return False

    def artifact_names(self) -> list[str]:
        """Returns the files that the target writes with these options."""
        raise NotImplementedError

    def _changed(self, names: Iterable[str]) -> str | None:
        """The first that does not have its default."""
        defaults = type(self).model_fields
        return next((x for x in names if getattr(self, x) != defaults[x].get_default(call_default_factory=True)), None)

    @model_validator(mode="after")
    def _fits_a_language_model(self) -> Self:
        if not self.llm and (name := self._changed(LANGUAGE_CONTROLS)):
            raise ValueError(f'Option "{name}" needs the option "llm"')
        if self.llm and (name := self._changed(_NOT_FOR_LANGUAGE)):
            raise ValueError(f'Option "llm" can\'t take "{name}"')
        if self.llm and self.quantize not in (None, "w4"):
            raise ValueError('Option "llm" takes only quantize=w4, since its activations stay float')
        return self

    @model_validator(mode="after")
    def _controls_need_quantize(self) -> Self:
        if not self.quantize and (name := self._changed(QUANTIZER_CONTROLS)):
            raise ValueError(f'Option "{name}" needs the option "quantize"')
        if self.quantize == "w4" and (name := self._changed(_NEED_CALIBRATION)):
            raise ValueError(f'quantize=w4 leaves activations alone, so it can\'t take "{name}"')
        if self.quantize and self.max_dims:
            raise ValueError('Option "quantize" can\'t take "max_dims": quantize first, and convert that model')
        if both := sorted(self.dims.keys() & self.max_dims.keys()):
            raise ValueError(f'"{both[0]}" is in both "dims" and "max_dims"')
        return self

    @field_validator("*", mode="before")
    @classmethod
    def _only_flags_are_booleans(cls, given: Any, info: ValidationInfo) -> Any:
        return given if cls.model_fields[info.field_name or ""].annotation is bool else _no_boolean(given)

    @classmethod
    def upgraded(cls, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options in the report of any release, as this one takes them."""
        return stored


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
                hint = suggestion(key, model.model_fields)
                found.append(error(Code.UNKNOWN_OPTION, f'Unknown option "{key}".', hint))
            else:
                reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
                found.append(error(Code.INVALID_OPTION, f'Option "{key}": {reason}.' if key else f"{reason}."))
        raise ConversionError(*found) from None
