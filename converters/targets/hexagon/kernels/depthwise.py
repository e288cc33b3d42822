"""Plans the per-channel kernels: depthwise convolution and the pools. Their C headers describe the layouts."""

import math
from collections.abc import Mapping

import numpy as np

from converters.ir import Array, DType, Value, constant, ops
from converters.ir.types import I8, I16, I32, ceil_divide, rounded_up
from converters.passes import decline_unless
from converters.passes.quantized_lowering.layers import Rescaling
from converters.passes.quantized_lowering.raise_layers import rescaling_for
from converters.targets.hexagon.kernels.image import BAND_BYTES, Image, kernel_name, padded_to
from converters.targets.hexagon.kernels.record import VECTOR, Plan, batch_strides, defined_in
from converters.targets.hexagon.kernels.scaling import downs_of, grid_fields

_MOST_BYTE_TAPS = defined_in("depthwise.h", "DEPTHWISE_MOST_UNROLLED")


def _deinterleaved(x: Value, times: int) -> Value:
    """Reorders each vector of the last axis as HVX's widening does: the even lanes, then the odd ones.

    0 1 2 3 4 5 6 7 becomes 0 2 4 6 1 3 5 7, and after a second widening, 0 4 2 6 1 5 3 7.
    """
    x = padded_to(x, VECTOR)
    by_bit = x.reshape((-1, VECTOR >> times, *[2] * times))
    return by_bit.transpose((0, *range(times + 1, 0, -1))).reshape(x.shape)


def _span_and_planes(image: Image) -> tuple[int, int]:
    """Chooses the pixels per span, and the number of planes that the input is deinterleaved into."""
    width, channels, (stride_y, stride) = image.outputs[1], image.shape[-1], image.window.strides
    per_vector = 3 * math.prod(image.window.sizes) + 12
    is_shuffle = stride == 2 and VECTOR % channels == 0
    per_dealt_pixel = channels / VECTOR * 2 if is_shuffle else 3 + 2 * ceil_divide(channels, VECTOR)

    def cost(pixels: int) -> float:
        """Estimates a row's packets. A chunk costs about half a vector more, for its constants."""
        dealing = width * stride * stride_y * per_dealt_pixel if pixels > 1 and stride > 1 else 0
        return ceil_divide(pixels * channels, VECTOR) * (ceil_divide(width, pixels) + 0.5) * per_vector + dealing

    pixels = min(range(1, min(width, VECTOR // math.gcd(channels, VECTOR)) + 1), key=cost)
    return pixels, stride if pixels > 1 else 1


def _fit_bytes(weights: Array) -> bool:
    """True if the byte kernel can take the weights. Only -128 × -128, twice, overflows its 16-bit sums of pairs."""
    pairs = weights[:-1:2] + weights[1::2]
    return len(weights) <= _MOST_BYTE_TAPS and weights.min() >= -128 and weights.max() < 128 and (pairs > -256).all()


def _scratch(image: Image, planes: int, item: int) -> tuple[dict[str, int], int]:
    """Returns the fields for the band and its scratch layout, and the scratch size in bytes."""
    (height, width), channels = image.outputs, image.shape[-1]
    row_bytes = rounded_up(image.seen[1], planes) * channels
    band = min(max(BAND_BYTES // (row_bytes * image.window.strides[0]), 1), height)
    staged = image.seen_by(band, 0) * row_bytes
    end = rounded_up(staged, VECTOR) + 2 * VECTOR
    fields = {"band": band, "planes": planes}
    if planes > 1:
        fields |= {"planes_at": end, "plane_bytes": rounded_up(staged // planes, VECTOR) + VECTOR}
        end += planes * fields["plane_bytes"]
    return fields | {"spare_at": end}, end + (width * channels + VECTOR) * item


def _plan(
    op: Value,
    name: str,
    image: Image,
    taps: Array,
    biases: Array,
    input_zero: int,
    rescaling: Rescaling | None,
    divisors: Array | None = None,
    pool_fields: Mapping[str, int] | None = None,
) -> Plan:
    """Plans a call.

    `taps` is [taps, channels], minus the zero point. With `divisors`, `rescaling` has a row for each.
    """
    pixels, planes = _span_and_planes(image) if divisors is None else (1, 1)
    byte_weights = not pool_fields and _fit_bytes(taps)

    def for_a_span(by_channel: Array, dtype: DType, widenings: int) -> Value:
        return _deinterleaved(constant(np.tile(by_channel, pixels).astype(dtype)), widenings)

    filters = for_a_span(taps, I8, 0) if byte_weights else for_a_span(taps, I16, 1)
    operands = {
        "in": op.operands[0],
        "weights": filters.reshape((len(taps), -1, VECTOR)).transpose((1, 0, 2)),
        "biases": for_a_span(biases, I32, 2),
        "multipliers": for_a_span(rescaling.multiplier if rescaling else biases, I32, 2),
        "downs": for_a_span(downs_of(rescaling) if rescaling else biases, I32, 2),
        "divisors": constant([0] if divisors is None else divisors, I16),
        "zeros": constant([input_zero, rescaling.zero if rescaling else 0], I32),
    }
    fields, scratch = _scratch(image, planes, op.dtype.itemsize)
    fields |= image.fields() | grid_fields(rescaling) | {"pixels": pixels, "byte_weights": int(byte_weights)}
    fields |= pool_fields or {}
    strides = batch_strides(image.shape[0], **{"in": op.operands[0], "out": op})
    return Plan(name, op, operands, lambda _: fields, scratch, image.shape[:1], strides)


def depthwise_convolution(op: Value) -> Plan:
    (x, weights, bias), form = op.operands, op.attrs["form"]
    taps = weights.array.reshape(op.static_shape[-1], -1).T.astype(I16) - form.weight_zero.astype(I16)
    biases = bias.array - form.input_zero * taps.sum(0, np.int64)
    return _plan(op, kernel_name(op), Image.of(x, form.window), taps, biases, form.input_zero, form.rescaling)


def _counts(image: Image) -> tuple[Array, Array]:
    """Returns the distinct element counts of the windows, and each output's index into them."""
    counts, divisors = np.unique(np.maximum(image.window.counts(image.shape[1:3]), 1), return_inverse=True)
    decline_unless(math.prod(image.window.sizes) < 2**23, "its accumulator could overflow int32")
    return counts[:, None].repeat(image.shape[-1], 1), divisors


def _pool(op: Value, image: Image, input_zero: int, rescaling: Rescaling, divisors: Array) -> Plan:
    ones, divides = np.ones((1, image.shape[-1]), I16), bool(divisors.any())
    biases = np.full(image.shape[-1], -input_zero * math.prod(image.window.sizes))
    fields = {"pooling": 1, "divides": int(divides)}
    return _plan(
        op, "hvx_average_pool", image, ones, biases, input_zero, rescaling, divisors if divides else None, fields
    )


def average_pool(op: Value) -> Plan:
    (x,), (grid,), output, attrs = op.operands, op.attrs["inputs"], op.attrs["output"], ops.core_attributes(op)
    if op.attrs["kind"] == "average_pool":
        image = Image.of(x, attrs["window"])
    else:
        first, last = min(attrs["axes"], default=0), max(attrs["axes"], default=0)
        count = math.prod(x.static_shape[first : last + 1])
        decline_unless(count == x.size // op.size, "its reduced axes are not adjacent")
        channels = math.prod(x.static_shape[last + 1 :])
        decline_unless(channels > 1, "it reduces the last axis")
        image = Image((math.prod(x.static_shape[:first]), 1, count, channels), ops.Window.plain((1, count)))
    counts, divisors = _counts(image)
    rescaling = rescaling_for(float(grid.scale) / float(output.scale) / counts, output)
    return _pool(op, image, int(grid.zero), rescaling, divisors)


def integer_average_pool(op: Value) -> Plan:
    image, (input_zero, zero) = Image.of(op.operands[0], op.attrs["window"]), op.attrs["zeros"]
    counts, divisors = _counts(image)
    multiplier, shift = ops.reciprocal_of_counts(counts)
    return _pool(op, image, input_zero, Rescaling(multiplier, shift.astype(I32), False, zero), divisors)


def max_pool(op: Value) -> Plan:
    (x,) = op.operands
    image = Image.of(x, op.attrs["window"])
    scratch = image.seen[1] * image.shape[-1] + 3 * VECTOR
    strides = batch_strides(image.shape[0], **{"in": x, "out": op})
    return Plan("hvx_max_pool", op, {"in": x}, lambda _: image.fields(), scratch, image.shape[:1], strides)
