"""Imports StableHLO ops, with a file for each family."""

from converters.importers.stablehlo.ops import control, elementwise, indexing, linear, movement, reductions
from converters.importers.stablehlo.ops.table import stablehlo_op

__all__ = ["control", "elementwise", "indexing", "linear", "movement", "reductions", "stablehlo_op"]
