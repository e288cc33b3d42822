"""The schema of a model's description and of its blockers on each target, which `inspection` fills in."""

from pydantic import BaseModel, Field

from converters.diagnostics import Diagnostic
from converters.options import Options, Scope
from converters.report import QuantizationForm

DESCRIPTION_NAME = "description.json"
READING_OPTIONS = Options.names_in(Scope.SELECTS_MODEL | Scope.BINDS_SIZES)


class DescribedInput(BaseModel):
    name: str
    dtype: str
    shape: list[int | str | None] | None = Field(description="A size, a name or null for each axis. Null: any rank.")


class TargetOutlook(BaseModel):
    convertible: bool = Field(description="Whether it legalizes with default options. Only a job verifies the result.")
    depends_on_sizes: bool = Field(False, description="Whether the blockers may come from the assumed sizes alone.")
    blockers: list[Diagnostic]
    warnings: list[Diagnostic]


class Description(BaseModel):
    format: str = Field(examples=["onnx", "stablehlo", "tosa"])
    inputs: list[DescribedInput]
    outputs: list[str]
    unbound_dimensions: list[str] = Field(description="Names for the option `dims`.")
    needs_input_shapes: list[str] = Field(description="Inputs with nameless open dimensions, for `input_shapes`.")
    assumed_shapes: dict[str, list[int]] = Field(description="The input shapes at which the targets were tried.")
    operators: dict[str, int] = Field(description="The number of nodes of each operator.")
    quantization: list[QuantizationForm] = Field(description="The forms in use. Empty for a float model.")
    targets: dict[str, TargetOutlook]
