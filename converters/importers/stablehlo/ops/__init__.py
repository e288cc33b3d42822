"""An importer for each StableHLO op. A file holds one family."""

from converters.importers.stablehlo.ops import control, elementwise, indexing, linear, movement, reductions
from converters.importers.stablehlo.ops.table import stablehlo_op

__all__ = ["control", "elementwise", "indexing", "linear", "movement", "reductions", "stablehlo_op"]
