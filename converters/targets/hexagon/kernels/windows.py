"""Plans the convolution and pool kernels, and packs their weights. The headers describe the layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from converters.ir import Array, DType, StaticShape, Value, constant, ops
from converters.ir.symbols import (
    static,
)
from converters.ir.types import I8, I16, I32, rounded_up
from converters.passes import Declined
from converters.passes.quantization.products import Accumulation, accumulation
from converters.passes.zero_points import sum_of_bytes, with_signed_operands
from converters.targets.hexagon.kernels.record import Buffers, Plan, batch_parts, defined_in
from converters.targets.hexagon.kernels.scaling import grid_fields, scaling_for

_VECTOR = defined_in("vector.h", "VECTOR_BYTES")
_BLOCK = defined_in("conv.h", "CONV_BLOCK")
_LANES = defined_in("conv.h", "CONV_LANES")
_MOST_PIXELS = defined_in("conv.h", "CONV_MOST_PIXELS")
_MOST_BYTE_TAPS = defined_in("depthwise.h", "DEPTHWISE_MOST_UNROLLED")
_MOST_SUMS = 18  # In a tile. A vector of sums takes one of the 32 registers.
_BAND_BYTES = 64 << 10  # Of input. With ResNet's largest block of weights, 288 KB, it fits a 512 KB cache.


@dataclass(frozen=True)
class _Image:
    """An op's input as [batch, height, width, channels], under a 2-D window."""

    shape: StaticShape
    window: ops.Window

    @classmethod
    def of(cls, x: Value, window: ops.Window) -> "_Image":
        if window.rank > 2:
            raise Declined("the kernels take 1-D and 2-D windows")
        flat = 2 - window.rank
        return cls((x.static_shape[0], *[1] * flat, *x.static_shape[1:]), window.with_unit_axes(flat, 0))

    @property
    def outputs(self) -> StaticShape:
        return tuple(map(static, self.window.output_space(self.shape[1:3])))

    @property
    def seen(self) -> StaticShape:
        """The height and width that the windows cover, padding included."""
        axes = zip(self.outputs, self.window.strides, self.window.extents, strict=True)
        return tuple((count - 1) * stride + extent for count, stride, extent in axes)

    @property
    def window_name(self) -> str:
        return "x".join(map(str, self.window.sizes))

    def parts(self, op: Value) -> dict[str, Sequence[int]]:
        """A call takes one image."""
        return batch_parts(self.shape[0], **{"in": op.operands[0], "out": op})

    def fields(self) -> dict[str, int]:
        window = self.window
        names = "height width channels kernel_y kernel_x stride_y stride_x dilation_y dilation_x top left"
        names += " out_height out_width"
        befores = [before for before, _ in window.pads]
        values = (*self.shape[1:], *window.sizes, *window.strides, *window.dilations, *befores, *self.outputs)
        return {f"w.{name}": value for name, value in zip(names.split(), values, strict=True)}


def _padded_to(x: Value, block: int) -> Value:
    return ops.pad_axis(x, x.rank - 1, 0, -x.static_shape[-1] % block, 0)


def _deinterleaved(x: Value, times: int) -> Value:
    """Each vector of the last axis in the order that HVX's widening gives: the even lanes, then the odd ones.

    0 1 2 3 4 5 6 7 becomes 0 2 4 6 1 3 5 7, and after a second widening, 0 4 2 6 1 5 3 7.
    """
    x = _padded_to(x, _VECTOR)
    by_bit = x.reshape((-1, _VECTOR >> times, *[2] * times))
    return by_bit.transpose((0, *range(times + 1, 0, -1))).reshape(x.shape)


def _pixels_per_tile(width: int, channels: int) -> int:
    """Each tile costs its pixels and about two more, for its loads of weights and its loop."""
    most = min(width, _MOST_PIXELS, _MOST_SUMS // max(-(-channels // _LANES), 1))
    return min(range(most, 0, -1), key=lambda pixels: -(-width // pixels) * (pixels + 2))


def _tile_fields(width: int, outputs: int) -> dict[str, int]:
    """Whole blocks go one at a time, so that their weights stay in the cache. Others fill a vector for each store."""
    channels = _VECTOR if outputs % _BLOCK else _BLOCK
    rest = outputs % channels
    pixels = {"tile.pixels": _pixels_per_tile(width, channels), "rest.pixels": _pixels_per_tile(width, rest)}
    return pixels | {"tile.channels": channels, "rest.channels": rest}


def _in_long_rows(shape: StaticShape, depth: int) -> _Image:
    """A 1×1 window sees pixels in any order. Long rows fill the tiles, and several keep a band within the cache."""
    pixels, most = math.prod(shape[1:-1]), max(_BAND_BYTES // depth, _MOST_PIXELS)
    width = max(n for n in range(1, min(pixels, most) + 1) if pixels % n == 0)
    width = width if width >= _MOST_PIXELS else pixels
    return _Image((shape[0], pixels // width, width, shape[-1]), ops.Window.plain((1, 1)))


def _conv(op: Value, name: str, image: _Image, filters: Value, sums: Accumulation | None) -> Plan:
    """`filters` is [sets, outputs, kernel y, kernel x, inputs], with one set, or one for each image.

    Without `sums`, the op is a plain product of signed bytes, and gives its int32 sums.
    """
    sets, outputs, *_, channels = filters.static_shape
    if sums:
        input_zero, offsets = int(op.attrs["inputs"][0].zero), sums.weight_zero.astype(I32) + 128
        scaling = scaling_for(sums.ratio, sums.bound)
        bias, result = constant(sums.bias + scaling.rounding), grid_fields(op.attrs["output"])
    else:
        input_zero, offsets = op.attrs["zeros"][0], np.full(outputs, op.attrs["zeros"][1] + 128, I32)
        scaling = scaling_for([1], 0)  # Never read.
        bias, result = op.operands[2] if op.prim is ops.conv else constant(0, I32), {"raw": 1}
    depth = rounded_up(channels, 4)
    if image.window == ops.Window.plain((1, 1)):
        image = _in_long_rows(image.shape if sets > 1 else (1, *image.shape), depth)

    # Padding meets activations that equal their zero point, so the bias must take it in like any other weight.
    padded = ops.pad(filters, pads=[(0, 0), (0, -outputs % _BLOCK), (0, 0), (0, 0), (0, depth - channels)], value=0)
    groups = ops.flip_sign(padded).reshape((sets * padded.shape[1] // _BLOCK, _BLOCK, -1, 4))
    weight_sums = sum_of_bytes(filters, [2, 3, 4]).reshape((sets, outputs))
    weight_sums -= constant((offsets - 128) * math.prod(padded.shape[2:]))
    biases = bias - input_zero * weight_sums
    zeros = [input_zero, result.pop("grid.zero", 0)]
    operands = {
        "in": op.operands[0],
        "weights": groups.transpose((0, 2, 1, 3)),
        "biases": _padded_to(biases, _BLOCK),
        "shifts": _padded_to(constant(scaling.shift), _BLOCK),
        "multipliers": _padded_to(constant(scaling.multiplier), _BLOCK),
        "weight_offsets": _padded_to(constant(offsets), _BLOCK),
        "zeros": constant(zeros, I32),
    }

    (out_height, out_width), seen = image.outputs, image.seen
    band = min(max(_BAND_BYTES // (seen[1] * depth * image.window.strides[0]), 1), out_height)
    is_padded = any(before for before, _ in image.window.pads) or seen[0] > image.shape[1] or seen[1] > image.shape[2]
    sums_at = rounded_up(math.prod(seen) * depth, _VECTOR)
    scratch = sums_at + 4 * band * out_width
    fields = image.fields() | result
    if image.window.sizes[1] > image.window.strides[1] and image.window.dilations[1] == 1:
        fields["columns_at"] = rounded_up(scratch, _VECTOR)
        scratch = fields["columns_at"] + rounded_up(4 * seen[1], _VECTOR)
    fields |= {"out_channels": outputs, "depth": depth}
    fields["weight_offset"] = int(offsets[0]) if (offsets == offsets[0]).all() else -1
    fields |= _tile_fields(out_width, outputs) | {"band": band, "sums_at": sums_at}

    def with_alignment(buffers: Buffers) -> dict[str, int]:
        """The caller's own buffers may start anywhere."""
        staged = is_padded or depth != channels or buffers["in"].space in ("input", "output")
        return fields | {"staged": int(staged), "aligned": int(buffers["out"].space == "workspace")}

    batch, parts = image.shape[0], image.parts(op)
    if sets > 1:
        parts |= batch_parts(batch, weights=operands["weights"], biases=operands["biases"])
    return Plan(name, op, operands, with_alignment, scratch, [batch], parts)


def _pixels_per_span(image: _Image) -> int:
    """Without a stride, a row's windows are runs of bytes. A chunk costs about one more vector, for its constants."""
    width, channels = image.outputs[1], image.shape[-1]
    most = min(width, _VECTOR // math.gcd(channels, _VECTOR)) if image.window.strides[1] == 1 else 1
    return min(range(1, most + 1), key=lambda pixels: -(-pixels * channels // _VECTOR) * (-(-width // pixels) + 1))


def _fit_bytes(weights: Array) -> bool:
    """Only -128 × -128, twice, takes the sum of two products out of 16 bits."""
    pairs = weights[:-1:2] + weights[1::2]
    return len(weights) <= _MOST_BYTE_TAPS and weights.min() >= -128 and weights.max() < 128 and (pairs > -256).all()


def _depthwise(
    op: Value,
    name: str,
    image: _Image,
    weights: Array,
    bias: Array,
    ratios: Array,
    bound: Array,
    divisors: Array | None,
) -> Plan:
    """`weights` is [taps, channels] with no zero point left, and `ratios` is [divisors, channels]."""
    input_zero, scaling = int(op.attrs["inputs"][0].zero), scaling_for(ratios, bound)
    taps, is_pool = math.prod(image.window.sizes), divisors is not None
    biases = bias + scaling.rounding.min(0) - input_zero * weights.sum(0, np.int64) * (taps // len(weights))
    pixels, byte_weights = (1, False) if is_pool else (_pixels_per_span(image), _fit_bytes(weights))

    def for_a_span(by_channel: Array, dtype: DType, widenings: int) -> Value:
        return _deinterleaved(constant(np.tile(by_channel, pixels), dtype), widenings)

    filters = for_a_span(weights, I8, 0) if byte_weights else for_a_span(weights, I16, 1)
    operands = {
        "in": op.operands[0],
        "weights": filters.reshape((len(weights), -1, _VECTOR)).transpose((1, 0, 2)),
        "biases": for_a_span(biases, I32, 2),
        "shifts": for_a_span(scaling.shift, I32, 2),
        "multipliers": for_a_span(scaling.multiplier, I16, 1),
        "divisors": constant([0] if divisors is None else divisors, I16),
    }
    fields = image.fields() | grid_fields(op.attrs["output"]) | {"input_zero": input_zero, "pixels": pixels}
    fields |= {"byte_weights": int(byte_weights), "pooling": int(is_pool)}
    scratch = (math.prod(image.seen) + image.outputs[1]) * image.shape[-1] + 2 * _VECTOR
    return Plan(name, op, operands, lambda _: fields, scratch, image.shape[:1], image.parts(op))


def _dense_convolution(op: Value, window: ops.Window, weights: Value, sums: Accumulation | None) -> Plan:
    image = _Image.of(op.operands[0], window)
    filters = weights.reshape((1, weights.static_shape[0], *image.window.sizes, -1))
    return _conv(op, f"hvx_conv_{image.window_name}", image, filters, sums)


def convolution(op: Value) -> Plan:
    sums = accumulation(op)
    return _dense_convolution(op, ops.core_attributes(op)["window"], sums.weights, sums)


def depthwise_convolution(op: Value) -> Plan:
    attrs, sums = ops.core_attributes(op), accumulation(op)
    image, weights = _Image.of(op.operands[0], attrs["window"]), sums.weights
    if not (attrs["groups"] == image.shape[-1] == op.shape[-1] and weights.is_constant):
        raise Declined("the kernels take one group, or one constant filter for each channel")
    taps = weights.array.reshape(op.static_shape[-1], -1).T.astype(I16) - sums.weight_zero
    return _depthwise(
        op, f"hvx_depthwise_{image.window_name}", image, taps, sums.bias, sums.ratio[None], sums.bound, None
    )


def _matrix_product(op: Value, weights: Value, sums: Accumulation | None) -> Plan:
    depth, outputs = weights.static_shape[-2:]
    filters = weights.reshape((-1, depth, 1, 1, outputs)).transpose((0, 4, 2, 3, 1))
    shape = (filters.static_shape[0], 1, op.operands[0].static_size // (filters.static_shape[0] * depth), depth)
    return _conv(op, "hvx_matmul", _Image(shape, ops.Window.plain((1, 1))), filters, sums)


def matrix_product(op: Value) -> Plan:
    return _matrix_product(op, (sums := accumulation(op)).weights, sums)


def integer_product(op: Value) -> Plan:
    """Of bytes, with int32 sums as its result. So is every layer of a dynamically quantized model."""
    op = op if (signed := with_signed_operands(op)) is None else signed
    if op.prim is ops.matmul:
        return _matrix_product(op, op.operands[1], None)
    if op.attrs["groups"] > 1:
        raise Declined("the kernel for int32 sums takes one group")
    return _dense_convolution(op, op.attrs["window"], op.operands[1], None)


def average_pool(op: Value) -> Plan:
    (x,), (grid,), attrs = op.operands, op.attrs["inputs"], ops.core_attributes(op)
    if op.attrs["kind"] == "average_pool":
        image = _Image.of(x, attrs["window"])
    else:
        first, last = min(attrs["axes"], default=0), max(attrs["axes"], default=0)
        if (count := math.prod(x.static_shape[first : last + 1])) != x.size // op.size:
            raise Declined("its axes are not neighbours")
        image = _Image(
            (math.prod(x.static_shape[:first]), 1, count, math.prod(x.static_shape[last + 1 :])),
            ops.Window.plain((1, count)),
        )
    counts, divisors = np.unique(np.maximum(image.window.counts(image.shape[1:3]), 1), return_inverse=True)
    ones = np.ones((1, image.shape[-1]), I16)
    ratios = float(grid.scale) / float(op.attrs["output"].scale) / counts[:, None] * ones
    return _depthwise(
        op, "hvx_average_pool", image, ones, ones[0] * 0, ratios, counts.max() * float(grid.reach), divisors
    )


def max_pool(op: Value) -> Plan:
    (x,) = op.operands
    image = _Image.of(x, op.attrs["window"])
    scratch = image.seen[1] * image.shape[-1] + 2 * _VECTOR
    return Plan("hvx_max_pool", op, {"in": x}, lambda _: image.fields(), scratch, image.shape[:1], image.parts(op))
