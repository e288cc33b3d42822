"""Interprets the options that many operators share."""

import math
from collections.abc import Sequence

from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from converters.formats.tflite.tensors import Grid
from converters.importers.builders.windows import PaddedWindow, same_padding
from converters.importers.tflite.grids import clamped
from converters.ir import Shape, Value, ops
from converters.ir.types import highest, is_float, require

_BOUNDS = {
    ActivationFunctionType.NONE: (-math.inf, math.inf),
    ActivationFunctionType.RELU: (0, math.inf),
    ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
    ActivationFunctionType.RELU6: (0, 6),
}


def activated(x: Value, function: int, grid: Grid | None = None) -> Value:
    """Applies a fused activation. `grid` has the scale and zero point of `x`, if it is quantized."""
    if function == ActivationFunctionType.NONE:
        return x
    if function == ActivationFunctionType.TANH and is_float(x.dtype):
        return ops.tanh(x)
    require(function in _BOUNDS, f"the fused activation {function} does not apply to {x.dtype}")
    low, high = _BOUNDS[function]
    return clamped(x, grid, low, high) if grid else ops.clip(x, low, min(high, highest(x.dtype)))


def window_over(
    space: Shape, sizes: Sequence[int], strides: Sequence[int], padding: int, dilations: Sequence[int] = (1, 1)
) -> PaddedWindow:
    require(padding in (Padding.SAME, Padding.VALID), f"its padding mode {padding} is neither SAME nor VALID")
    require(len(space) == len(sizes), f"its input has {len(space)} spatial axes, and its window {len(sizes)}")
    window = ops.Window(tuple(sizes), tuple(strides), tuple(dilations), ((0, 0),) * len(sizes))
    return PaddedWindow.of(window) if padding == Padding.VALID else same_padding(window, space)
