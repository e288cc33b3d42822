"""Defines the tables of TFLite importers, and what an importer can ask of its node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from converters.formats.tflite.tensors import Grid
from converters.importers.registry import Registry
from converters.importers.tflite.grids import nearly
from converters.ir import Array, TensorType, Value, ops
from converters.ir.symbols import is_symbolic
from converters.ir.types import require

# An importer's keywords are the operator's options, in snake case and with the schema's defaults. After its results it
# returns the next value of each variable that it reads.
real_op = Registry()  # These take floats, and integers that are not quantized.
quantized_op = Registry()  # These take quantized integers, and see uint8 as int8.
any_op = Registry()  # These treat all types alike.


@dataclass(frozen=True)
class Node:
    name: str  # The operator's name.
    input_grids: Sequence[Grid | None]
    output_grid: Grid | None
    intermediate_grids: Sequence[Grid | None]
    stated: TensorType  # The first result's stated type. Its shape holds only if the model has no open dimension.
    call: Callable[[int, Sequence[Value]], list[Value]]  # Imports a subgraph.
    block_scales: Array | None = None  # The second operand's scales, if that is quantized in blocks.
    quick_forms: ops.QuickForms = "ignored"

    def with_quick_form(self, exact: Value, quick: Callable[..., Value], *operands: Value) -> Value:
        """Offers the target a form of this node that is within one step of `exact`, and that an NPU may run faster."""
        if self.quick_forms == "ignored" or exact.is_constant or any(is_symbolic(x.shape) for x in (exact, *operands)):
            return exact
        either = ops.with_quick_form(exact, *operands, quick=ops.QuickForm(quick))
        return nearly(either) if self.quick_forms == "allowed" else either

    def as_stored(self, x: Value, beside: Value) -> Value:
        """Keeps a constant operand in its own type, on the targets that rescale an operand as they read it."""
        is_kept = self.quick_forms != "ignored" and x.is_constant and not beside.is_constant
        return ops.stored_constant(x) if is_kept else x

    def grid(self, operand: int = 0) -> Grid:
        grid = self.input_grids[operand] if operand < len(self.input_grids) else None
        require(grid, f"operand {operand} has no scale")
        assert grid
        return grid

    @property
    def output(self) -> Grid:
        require(self.output_grid, "its result has no scale")
        assert self.output_grid
        return self.output_grid
