"""Plans the convolution kernel, and packs its weights. c/conv.h describes the layouts."""

import math
from dataclasses import replace

import numpy as np

from converters.ir import Array, Value, constant, ops
from converters.ir.types import I8, I32, ceil_divide, rounded_up
from converters.loops.passes.parts import PLANNED_PARTS, balance
from converters.passes.zero_points import sum_of_bytes
from converters.targets.hexagon.kernels.dense_filters import LANES, Filters
from converters.targets.hexagon.kernels.image import BAND_BYTES, Image, kernel_name, padded_to
from converters.targets.hexagon.kernels.record import VECTOR, Buffers, Plan, defined_in
from converters.targets.hexagon.kernels.scaling import downs_of, grid_fields

_BLOCK = defined_in("conv.h", "CONV_BLOCK")
_MOST_PIXELS = defined_in("conv.h", "CONV_MOST_PIXELS")
_SUMS_TOGETHER = defined_in("conv_windows.h", "CONV_SUMS_TOGETHER")
_MOST_SUMS = 18  # The most accumulator vectors in a tile. Each takes one of the 32 registers.
_MOST_SLIDING = 1024  # The limit on a window's step times its width, in bytes. There, a window takes two packets.


def _pixels_per_tile(width: int, channels: int) -> int:
    """Chooses the tile width. A tile costs its pixels plus about two, for its weight loads and its loop."""
    most = min(width, _MOST_PIXELS, _MOST_SUMS // max(ceil_divide(channels, LANES), 1))
    return min(range(most, 0, -1), key=lambda pixels: ceil_divide(width, pixels) * (pixels + 2))


def _tile_fields(width: int, outputs: int) -> dict[str, int]:
    """Chooses the tile shapes.

    Whole blocks of channels go one at a time, so that their weights stay in the cache. Otherwise a tile has enough
    channels to fill a vector for each store.
    """
    channels = VECTOR if outputs % _BLOCK else _BLOCK
    rest = outputs % channels
    return {
        "tile.channels": channels,
        "tile.pixels": _pixels_per_tile(width, channels) if outputs >= channels else 1,
        "rest.channels": rest,
        "rest.pixels": _pixels_per_tile(width, rest) if rest else 1,
    }


def _offset_pitch(window: ops.Window, depth: int) -> int:
    """Returns the spacing of window sums, in words.

    Narrow windows are summed at every word, which is cheaper than picking out each window's words.
    """
    step, run = window.strides[1] * depth, window.sizes[1] * depth
    return step // 4 if window.dilations[1] == 1 and run <= VECTOR and step * run <= _MOST_SLIDING else 1


def _schedule(image: Image, outputs: int, depth: int) -> tuple[dict[str, int], int]:
    """Returns the fields for tiles, bands, thread sharing and scratch layout, and the scratch size in bytes."""
    (height, width), window = image.outputs, image.window
    fields = _tile_fields(width, outputs)
    pixels = fields["tile.pixels"], fields["rest.pixels"]
    if height == window.sizes[0] == 1:
        units = width // max(pixels)
        band = rounded_up(max(BAND_BYTES // (depth * window.strides[1]), 1), math.lcm(*pixels))
        band_rows, band_width = 1, min(band + max(pixels), width)
    else:
        units = height
        band = band_rows = min(max(BAND_BYTES // (image.seen[1] * depth * window.strides[0]), 1), height)
        band_width = width
    # Threads that split the channels each stage all rows, so that split must be clearly better balanced.
    by_channels = (
        outputs % _BLOCK == 0 and balance(outputs // _BLOCK, PLANNED_PARTS) > balance(units, PLANNED_PARTS) + 0.1
    )
    offsets_at = rounded_up(image.seen_by(band_rows, 0) * image.seen_by(band_width, 1) * depth, VECTOR) + VECTOR
    pitch = _offset_pitch(window, depth)
    columns_at = offsets_at + rounded_up(4 * band_rows * band_width * pitch, VECTOR) + 2 * VECTOR
    fields |= {"band": band, "by_channels": int(by_channels), "offsets_at": offsets_at, "columns_at": columns_at}
    fields["offset_pitch"] = pitch
    return fields, columns_at + image.seen_by(band_width + _SUMS_TOGETHER, 1) * depth + 3 * VECTOR


def _staging_places(channels: int, pitch: int, depth: int) -> tuple[int, Array]:
    """Returns how many pixels one vector repacks from `pitch` to `depth` bytes each, and each lane's source byte."""
    together, lanes = VECTOR // max(pitch, depth), np.arange(VECTOR)
    is_used = (lanes % depth < channels) & (lanes // depth < together)
    return together, np.where(is_used, lanes // depth * pitch + lanes % depth, -1).astype(I8)


def _packed(filters: Filters, depth: int) -> dict[str, Value]:
    form, (sets, outputs, *kernel, channels) = filters.form, filters.weights.static_shape

    def by_group(entries: Array) -> Value:
        return padded_to(constant(entries.reshape(form.groups, -1), I32), _BLOCK)

    # The depth is padded with the weights' zero point, so the inputs there don't matter.
    weights = ops.concat(filters.weights, constant(filters.zero_weights(*kernel, depth - channels)), axis=4)
    blocks = ops.flip_sign(ops.pad_axis(weights, 1, 0, -outputs % _BLOCK, 0))
    weight_zero = constant(form.weight_zero.reshape(form.groups, -1), I32)
    biases = ops.broadcast_to(filters.bias.reshape((form.groups, -1)), (sets, outputs))
    if form.input_zero:
        taps = filters.weights.reshape((sets, outputs, -1))
        is_short = taps.static_shape[2] <= LANES  # Lanes along so short a sum would be mostly empty.
        sums = sum_of_bytes(taps.transpose((0, 2, 1)), [1]) if is_short else sum_of_bytes(taps, [2])
        sums = sums.reshape((sets, outputs))
        biases -= form.input_zero * (sums - weight_zero * (math.prod(kernel) * channels))
    unused = np.zeros(form.groups)
    return {
        "weights": blocks.reshape((sets * ceil_divide(outputs, _BLOCK), _BLOCK, -1, 4)).transpose((0, 2, 1, 3)),
        "biases": padded_to(biases, _BLOCK),
        "multipliers": by_group(form.rescaling.multiplier if form.rescaling else unused),
        "downs": by_group(downs_of(form.rescaling) if form.rescaling else unused),
        "weight_offsets": by_group(form.weight_zero.astype(I32) + 128),
        "zeros": constant([form.input_zero, form.rescaling.zero if form.rescaling else 0], I32),
    }


def convolution(op: Value) -> Plan:
    filters = Filters.of(op).with_full_lanes()
    form, (sets, outputs, *_, channels) = filters.form, filters.weights.static_shape
    (batch, *space, pitch), depth = filters.image.shape, rounded_up(channels, 4)
    image = replace(filters.image, shape=(batch, *space, channels))
    together, places = _staging_places(channels, pitch, depth)
    operands = {"in": op.operands[0], **_packed(filters, depth), "places": constant(places)}

    fields, scratch = _schedule(image, outputs, depth)
    fields |= image.fields() | grid_fields(form.rescaling) | {"depth": depth, "together": together}
    fields |= {"out_channels": outputs, "in_pitch": pitch, "out_pitch": outputs * form.groups}
    fields["weight_offset"] = int(form.weight_zero[0]) + 128 if np.ptp(form.weight_zero.astype(I32)) == 0 else -1

    def with_alignment(buffers: Buffers) -> dict[str, int]:
        """Adds the fields that depend on the buffers. The caller's inputs and outputs may be unaligned."""
        staged = image.is_padded or depth != pitch or form.groups > 1 or buffers["in"].space in ("input", "output")
        return fields | {"staged": int(staged), "aligned": int(buffers["out"].space == "workspace")}

    strides = {"in": (filters.image.size, channels), "out": (op.static_size // batch, outputs)}
    for name in ("weights", "biases", "multipliers", "downs", "weight_offsets"):
        size = operands[name].static_size
        is_by_image = form.groups == 1 and sets > 1 and name in ("weights", "biases")
        strides[name] = (size // sets, 0) if is_by_image else (0, size // form.groups)
    return Plan(kernel_name(op), op, operands, with_alignment, scratch, (batch, form.groups), strides)
