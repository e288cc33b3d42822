"""What the sources that are MLIR modules share: an entry function whose arguments go by position."""

from collections.abc import Mapping, Sequence
from typing import Self

from converters.engines.reference import Arrays
from converters.importers.signature import DeclaredInput
from converters.importers.source import FileSource
from converters.ir import Array, TensorType


class ModuleSource(FileSource):
    def __init__(self, arguments: Sequence[DeclaredInput]) -> None:
        self.inputs = self._arguments = arguments
        self._fixed: Mapping[str, Array] = {}

    def with_fixed_inputs(self, values: Mapping[str, Array]) -> Self:
        """Changes this source. Its runtime still takes them as arguments."""
        self._fixed = values
        self.inputs = [one for one in self._arguments if one.name not in values]
        return self

    def _argument_types(self, types: Mapping[str, TensorType]) -> dict[str, TensorType]:
        known = {**types, **{name: TensorType(x.dtype, x.shape) for name, x in self._fixed.items()}}
        return {one.name: known[one.name] for one in self._arguments}

    def _argument_values(self, inputs: Arrays) -> list[Array]:
        known = {**inputs, **self._fixed}
        return [known[one.name] for one in self._arguments]
