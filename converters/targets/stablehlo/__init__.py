"""StableHLO, as a portable artifact and as text."""

from pydantic import Field

from converters.options import Options
from converters.targets.target import Target

PORTABLE, TEXT = "model.stablehlo.mlirbc", "model.stablehlo.mlir"


class StablehloOptions(Options):
    version: str = Field(
        "1.0.0",
        pattern=r"^[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}$",
        description="StableHLO version of the portable artifact. Any consumer at or above it can read the file.",
    )
    quantized_types: bool = Field(
        False, description="Emit !quant.uniform types instead of integer arithmetic. XLA can't run those directly."
    )


STABLEHLO = Target(
    name="stablehlo",
    description="StableHLO, for XLA, IREE and other OpenXLA consumers.",
    artifacts=(PORTABLE, TEXT),
    verified_on="XLA on the CPU",
    options=StablehloOptions,
    backend_class="converters.targets.stablehlo.backend:StablehloBackend",
)
