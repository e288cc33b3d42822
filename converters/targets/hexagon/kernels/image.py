"""The image geometry that the planners of convolutions and pools share."""

import math
from dataclasses import dataclass

from converters.ir import StaticShape, Value, ops
from converters.ir.symbols import static
from converters.passes import decline_unless
from converters.passes.quantized_lowering.layers import is_depthwise

BAND_BYTES = 64 << 10  # Input bytes per band. With ResNet's largest weight block, 288 KB, this fits a 512 KB cache.


@dataclass(frozen=True)
class Image:
    """An op's input as [batch, height, width, channels], under a 2-D window."""

    shape: StaticShape
    window: ops.Window

    @classmethod
    def of(cls, x: Value, window: ops.Window) -> "Image":
        decline_unless(window.rank <= 2, "the kernels take only 1-D and 2-D windows")
        flat = 2 - window.rank
        return cls((x.static_shape[0], *[1] * flat, *x.static_shape[1:]), window.with_unit_axes(flat, 0))

    @property
    def outputs(self) -> StaticShape:
        return tuple(map(static, self.window.output_space(self.shape[1:3])))

    @property
    def size(self) -> int:
        """The number of elements in one image of the batch."""
        return math.prod(self.shape[1:])

    def seen_by(self, outputs: int, axis: int) -> int:
        """Returns the input rows or columns that `outputs` windows cover, including padding."""
        return (outputs - 1) * self.window.strides[axis] + self.window.extents[axis]

    @property
    def seen(self) -> StaticShape:
        return tuple(self.seen_by(count, axis) for axis, count in enumerate(self.outputs))

    @property
    def is_padded(self) -> bool:
        is_beyond = any(seen > size for seen, size in zip(self.seen, self.shape[1:3], strict=True))
        return is_beyond or any(before for before, _ in self.window.pads)

    def fields(self) -> dict[str, int]:
        window = self.window
        names = "height width channels kernel_y kernel_x stride_y stride_x dilation_y dilation_x top left"
        names += " out_height out_width"
        befores = [before for before, _ in window.pads]
        values = (*self.shape[1:], *window.sizes, *window.strides, *window.dilations, *befores, *self.outputs)
        return {f"w.{name}": value for name, value in zip(names.split(), values, strict=True)}


def kernel_name(op: Value) -> str:
    """Returns the name that the report gives a layer's kernel."""
    form = op.attrs["form"]
    if form.kind == "matmul":
        return "hvx_matmul"
    sizes = (1,) * (2 - form.window.rank) + form.window.sizes
    return f"hvx_{'depthwise' if is_depthwise(op) else 'conv'}_{'x'.join(map(str, sizes))}"


def padded_to(x: Value, block: int) -> Value:
    return ops.pad_axis(x, x.rank - 1, 0, -x.static_shape[-1] % block, 0)
