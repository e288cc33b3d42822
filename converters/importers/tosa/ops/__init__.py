"""Imports the operators of TOSA 1.0, with a file for each family."""

from converters.importers.tosa.ops import elementwise, movement, windows
from converters.importers.tosa.ops.table import tosa_op

__all__ = ["elementwise", "movement", "tosa_op", "windows"]
