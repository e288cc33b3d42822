"""The schema of a model's description and of its blockers on each target, which `inspection` fills in."""

from typing import Literal

from pydantic import BaseModel, Field

from converters.diagnostics import Diagnostic
from converters.options import Options, Scope
from converters.report import QuantizationForm

DESCRIPTION_NAME = "description.json"
_FOR_LLM = Options.names_in(Scope.NEEDS_LLM) - Options.names_in(Scope.NEEDS_QUANTIZE)
READING_OPTIONS = Options.names_in(Scope.SELECTS_MODEL | Scope.BINDS_SIZES) | {"state", "llm", *_FOR_LLM}


class DescribedInput(BaseModel):
    name: str
    dtype: str
    shape: list[int | str | None] | None = Field(description="A size, a name or null for each axis. Null: any rank.")


class DescribedDimension(BaseModel):
    name: str = Field(description="Its name in `dims` and `max_dims`. A nameless one is INPUT_AXIS, such as x_1.")
    kind: Literal["batch", "input", "computed"] = Field(
        description="A `batch` size defaults to 1. A size that a node has `computed` from data takes only a bound."
    )
    inputs: list[str] = Field([], description="The inputs whose shapes have it.")


class TargetOutlook(BaseModel):
    convertible: bool = Field(description="Whether it legalizes with default options. Only a job verifies the result.")
    depends_on_sizes: bool = Field(False, description="Whether the blockers may come from the assumed sizes alone.")
    blockers: list[Diagnostic]
    warnings: list[Diagnostic]


class Description(BaseModel):
    format: str = Field(examples=["onnx", "stablehlo", "tosa"])
    inputs: list[DescribedInput]
    outputs: list[str]
    signatures: list[str] = Field(description="All of a TFLite file's, for the option `signature`.")
    entry_points: list[str] = Field([], description="Their names, if there are several.")
    dimensions: list[DescribedDimension] = Field(description="Each size that the options can bind or bound.")
    unbound_dimensions: list[str] = Field(description="Names for the option `dims`.")
    needs_input_shapes: list[str] = Field(description="Inputs with nameless open dimensions, for `input_shapes`.")
    assumed_shapes: dict[str, list[int]] = Field(description="The input shapes at which the targets were tried.")
    operators: dict[str, int] = Field(description="The number of nodes of each operator.")
    quantization: list[QuantizationForm] = Field(description="The forms in use. Empty for a float model.")
    targets: dict[str, TargetOutlook]
