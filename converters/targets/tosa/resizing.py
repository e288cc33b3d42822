"""Brings a resize to TOSA's form: an image's height and width, sampled evenly."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from converters.ir import Value, ops
from converters.ir.types import I8, U8, is_float
from converters.targets.tosa.native import tosa_resize

_LONGEST_AXIS, _LARGEST_UNIT, _LARGEST_FACTOR = 16383, 2048, 256  # The last is a limit of level 8K.


def border(sampling: ops.Sampling, length: int, size: int) -> int:
    """Returns how far the last output lies past the last input."""
    return sampling.start + (size - 1) * sampling.step - (length - 1) * sampling.unit


def _is_within_limits(sampling: ops.Sampling, length: int, size: int) -> bool:
    unit, step, start = sampling
    ends_fit = -unit <= start < 16 * unit and -16 * unit <= border(sampling, length, size) < unit
    is_small = unit <= min(_LARGEST_UNIT, _LARGEST_FACTOR * step) and max(length, size) <= _LONGEST_AXIS
    return ends_fit and is_small and step < 16 * unit


def samplings_of(x: Value, axes: ops.Ints, taps: Sequence[ops.Taps]) -> list[ops.Sampling] | None:
    """Returns the sampling of the height and of the width, or None if TOSA's resize can't have these taps."""
    if sorted(axes) != list(range(min(axes), min(axes) + min(len(axes), 2))):
        return None
    found = [ops.Sampling(1, 1, 0)]
    for axis, one in sorted(zip(axes, taps, strict=True), key=lambda pair: pair[0]):
        if (sampling := one.sampling(length := x.static_shape[axis])) is None:
            return None
        if not is_float(one.weights.dtype) and len(one.weights) > 1:  # The sums must keep their size.
            sampling = sampling.times((total := int(one.weights[:, 0].sum())) // sampling.unit)
            if sampling.unit != total:
                return None
        if not _is_within_limits(sampling, length, one.size):
            return None
        found.append(sampling)
    return found[-2:]


def on_image(x: Value, axes: ops.Ints, shape: ops.Ints, change: Callable[[Value, ops.Ints], Value]) -> Value:
    """Views one or two adjacent axes as an image's height and width. `change` gets the image, and its new sizes."""
    first, end = min(axes), max(axes) + 1
    outer, inner = math.prod(shape[:first]), math.prod(shape[end:])
    image, sizes = x.reshape((outer, *(1, *x.shape[first:end])[-2:], inner)), (1, *shape[first:end])[-2:]
    order = (3, 1, 2, 0) if inner == 1 else (0, 1, 2, 3)  # Channels that come first move to the end.
    return change(image.transpose(order), sizes).transpose(order).reshape(shape)


def native_resize(op: Value) -> Value | None:
    (x,), is_linear = op.operands, op.prim is ops.resize
    samplings = samplings_of(x, **op.attrs)
    if samplings is None or not (is_float(x.dtype) or x.dtype in (I8, U8)):
        return None
    if is_linear and any(len(taps.weights) == 1 for taps in op.attrs["taps"]):
        return None

    def resized(image: Value, sizes: ops.Ints) -> Value:
        whole = partial(tosa_resize, samplings=samplings, sizes=sizes, is_linear=is_linear)
        return ops.in_float32(whole, image) if is_linear and is_float(x.dtype) else whole(image)

    return on_image(x, op.attrs["axes"], op.static_shape, resized)
