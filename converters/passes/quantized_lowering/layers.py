"""The one description of a quantized convolution or matmul, whichever form the source wrote it in."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from converters.ir import Array, TensorType, Value, constant, ops
from converters.ir.builder import primitive
from converters.ir.graph import PRIMITIVES
from converters.ir.symbols import product_of, static
from converters.ir.types import I8, I16, I32
from converters.passes import decline_unless

LAYER_KINDS = ("conv", "conv_transpose", "matmul")


@dataclass(frozen=True, eq=False)
class Rescaling:
    """A `rescale` to int8 and a clamp. The arrays have an entry for each output channel."""

    multiplier: Array
    shift: Array
    twice: bool
    zero: int
    low: int = -128
    high: int = 127

    def of_channels(self, channels: Array) -> Self:
        return replace(self, multiplier=self.multiplier[channels], shift=self.shift[channels])


@dataclass(frozen=True, eq=False)
class LayerForm:
    """Describes a quantized layer, apart from its input, weights and bias."""

    kind: Literal["conv", "conv_transpose", "matmul"]
    window: ops.Window  # A matmul has a window of one element.
    groups: int
    input_zero: int
    weight_zero: Array  # One zero point per output channel.
    rescaling: Rescaling | None = None  # None means that the result is the int32 accumulator.

    @classmethod
    def of(cls, op: Value) -> Self:
        """Describes a fused `quantized` op or a plain integer one, up to its accumulator. Raises Declined."""
        if op.prim is ops.quantized:
            kind, attrs, (x, weights) = op.attrs["kind"], ops.core_attributes(op), op.attrs["inputs"]
            for part in (weights.scale, weights.zero):
                fits = part.size == 1 or part.size == part.shape[-1 if kind == "matmul" else 0]
                decline_unless(fits, "its weights are not quantized per tensor or per output channel")
            zeros = x.zero, weights.zero.reshape(-1)
        else:
            kind, attrs, zeros = op.prim.name, dict(op.attrs), op.attrs["zeros"]
        window, groups = attrs.get("window", ops.Window.plain((1,))), attrs.get("groups", 1)
        return cls(kind, window, groups, int(zeros[0]), np.broadcast_to(zeros[1], static(op.shape[-1])))

    def __str__(self) -> str:
        return self.kind if self.kind == "matmul" else f"{self.kind} {self.window} in {self.groups} group(s)"

    @property
    def channel_axis(self) -> int:
        """The axis of the weights that runs over the output channels."""
        return -1 if self.kind == "matmul" else 0

    def of_channels(self, channels: Array) -> Self:
        """Returns the form of a layer that computes these output channels of this one, in that order."""
        rescaling = self.rescaling and self.rescaling.of_channels(channels)
        return replace(self, weight_zero=self.weight_zero[channels], rescaling=rescaling)

    def depth(self, weights: Value) -> int:
        """Returns the number of products that one accumulator sums."""
        return static(weights.shape[-2] if self.kind == "matmul" else product_of(weights.shape[1:]))

    def centered_rows(self, weights: Value) -> Array:
        """Returns constant weights minus their zero point, with one row per output channel."""
        rows = np.moveaxis(weights.array, self.channel_axis, 0).reshape(len(self.weight_zero), -1)
        return np.asarray(rows - self.weight_zero.astype(I16 if weights.dtype == I8 else I32)[:, None])

    def accumulator(self, x: Value, weights: Value, bias: Value) -> Value:
        """Computes the int32 accumulator of int8 operands with integer primitives."""
        zeros = constant(self.input_zero, I8), constant(self.weight_zero, I8)
        if self.kind == "matmul":
            return ops.integer_matmul(x, weights, *zeros) + bias
        return ops.integer_conv(PRIMITIVES[self.kind], x, weights, bias, *zeros, window=self.window, groups=self.groups)

    def rescaled(self, sums: Value) -> Value:
        if (rescaling := self.rescaling) is None:
            return sums
        factors = constant(rescaling.multiplier, I32), constant(rescaling.shift, I8)
        stored = ops.rescale(sums, *factors, dtype=I8, zeros=(0, rescaling.zero), twice=rescaling.twice)
        return ops.clip(stored, rescaling.low, rescaling.high)


@primitive()
def layer(x: Value, weights: Value, bias: Value, *, form: LayerForm, multiply_adds: int) -> TensorType:
    """Computes a whole int8 layer, with operands as for the op `form.kind`. `multiply_adds` is the source's count."""
    dtype = I8 if form.rescaling else I32
    if form.kind == "matmul":
        return TensorType(dtype, (*x.shape[:-1], weights.shape[-1]))
    product = PRIMITIVES[form.kind].result_type(x, weights, bias, window=form.window, groups=form.groups)
    return TensorType(dtype, product.shape)


@layer.decomposition
def _in_plain_ops(x: Value, weights: Value, bias: Value, *, form: LayerForm, multiply_adds: int) -> Value:
    return form.rescaled(form.accumulator(x, weights, bias))


def is_depthwise(op: Value) -> bool:
    """True if `op` is a grouped layer with one input channel per group."""
    return op.prim is layer and op.attrs["form"].groups > 1 and op.operands[1].shape[-1] == 1
