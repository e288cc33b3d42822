"""A layer: a product of signed bytes, with its bias and, if it has one, its way back to bytes."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from converters.ir import Array, TensorType, Value, constant, ops
from converters.ir.builder import primitive
from converters.ir.graph import PRIMITIVES
from converters.ir.types import I8, I32


@dataclass(frozen=True, eq=False)
class Rescaling:
    """A `rescale` to int8 and a clamp. The arrays have an entry for each output channel."""

    multiplier: Array
    shift: Array
    twice: bool
    zero: int
    low: int = -128
    high: int = 127

    def of_channels(self, channels: Array) -> "Rescaling":
        return replace(self, multiplier=self.multiplier[channels], shift=self.shift[channels])


@dataclass(frozen=True, eq=False)
class Form:
    kind: Literal["conv", "conv_transpose", "matmul"]
    window: ops.Window  # A matrix product's is a single element.
    groups: int
    input_zero: int
    weight_zero: Array  # For each output channel.
    rescaling: Rescaling | None = None  # Without one, the result is the int32 sums.

    def __str__(self) -> str:
        return self.kind if self.kind == "matmul" else f"{self.kind} {self.window} in {self.groups} group(s)"

    def of_channels(self, channels: Array) -> "Form":
        """For a layer whose outputs are these channels of this one, in that order."""
        rescaling = self.rescaling and self.rescaling.of_channels(channels)
        return replace(self, weight_zero=self.weight_zero[channels], rescaling=rescaling)


@primitive()
def layer(x: Value, weights: Value, bias: Value, *, form: Form, multiply_adds: int) -> TensorType:
    """The operands are shaped as for the op that `form.kind` names. `multiply_adds` counts the source's own."""
    dtype = I8 if form.rescaling else I32
    if form.kind == "matmul":
        return TensorType(dtype, (*x.shape[:-1], weights.shape[-1]))
    product = PRIMITIVES[form.kind].result_type(x, weights, bias, window=form.window, groups=form.groups)
    return TensorType(dtype, product.shape)


@layer.decomposition
def _in_plain_ops(x: Value, weights: Value, bias: Value, *, form: Form, multiply_adds: int) -> Value:
    zeros = constant(form.input_zero, I8), constant(form.weight_zero, I8)
    if form.kind == "matmul":
        sums = ops.integer_matmul(x, weights, *zeros) + bias
    else:
        sums = ops.integer_conv(PRIMITIVES[form.kind], x, weights, bias, *zeros, window=form.window, groups=form.groups)
    if (rescaling := form.rescaling) is None:
        return sums
    factors = constant(rescaling.multiplier, I32), constant(rescaling.shift, I8)
    stored = ops.rescale(sums, *factors, dtype=I8, zeros=(0, rescaling.zero), twice=rescaling.twice)
    return ops.clip(stored, rescaling.low, rescaling.high)


def is_depthwise(op: Value) -> bool:
    """Whether it is a layer whose every output reads one channel of several."""
    return op.prim is layer and op.attrs["form"].groups > 1 and op.operands[1].shape[-1] == 1


def kernel_name(op: Value) -> str:
    form: Form = op.attrs["form"]
    if form.kind == "matmul":
        return "hvx_matmul"
    sizes = (1,) * (2 - form.window.rank) + form.window.sizes
    return f"hvx_{'depthwise' if is_depthwise(op) else 'conv'}_{'x'.join(map(str, sizes))}"


def by_channel(x: Value, channels: int) -> Array | None:
    """A constant's entry for each channel, if it varies along the last axis alone."""
    if not x.is_constant or x.size != (x.shape[-1] if x.rank else 1):
        return None
    return np.broadcast_to(x.array.reshape(-1), channels)
