"""The registry of targets. It is light, so the API can list targets and check options without a compiler."""

from converters.diagnostics import Code, ConversionError, error
from converters.options import suggestion
from converters.targets.adreno import ADRENO
from converters.targets.hexagon import HEXAGON
from converters.targets.stablehlo import STABLEHLO
from converters.targets.target import Target
from converters.targets.tosa import TOSA

TARGETS = {target.name: target for target in (TOSA, STABLEHLO, HEXAGON, ADRENO)}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise ConversionError(error(Code.UNKNOWN_TARGET, f'Unknown target "{name}".', suggestion(name, TARGETS)))
    return TARGETS[name]
