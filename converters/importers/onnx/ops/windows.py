"""What convolutions and pools share: their window attributes, and the change to channels-last."""

from collections.abc import Sequence
from dataclasses import replace

from converters.importers.operands import one_of
from converters.ir import Value, ops
from converters.ir.symbols import (
    Dim,
    guard_at_least,
    guard_max,
    static,
)
from converters.ir.types import ceil_divide, require

OptionalInts = Sequence[int] | None


def channels_last(x: Value) -> Value:
    require(x.rank >= 3, f"it needs batch, channel and spatial axes, got shape {list(x.shape)}")
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def split_padding(total: int, extra_at_end: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if extra_at_end else (total - total // 2, total // 2)


def explicit_window(
    kernel: Sequence[int], strides: OptionalInts, dilations: OptionalInts, pads: OptionalInts
) -> ops.Window:
    rank = len(kernel)
    pads = pads or [0] * (2 * rank)
    require(len(pads) == 2 * rank, f"{len(pads)} pads for a {rank}-D kernel")
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True))
    return ops.Window(tuple(kernel), tuple(strides or [1] * rank), tuple(dilations or [1] * rank), pairs)


def window_over(
    x: Value,
    kernel: Sequence[int],
    strides: OptionalInts,
    dilations: OptionalInts,
    pads: OptionalInts,
    auto_pad: str,
) -> ops.Window:
    """`x` is channels-first, as ONNX has it."""
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    require(len(kernel) == x.rank - 2 > 0, f"a {len(kernel)}-D kernel on an input of shape {list(x.shape)}")
    window = explicit_window(kernel, strides, dilations, pads)
    if auto_pad in ("NOTSET", ""):
        return window
    if auto_pad == "VALID":
        return window.unpadded()
    axes = zip(x.shape[2:], window.strides, window.extents, strict=True)
    totals = [
        static(guard_max((ceil_divide(size, stride) - 1) * stride + extent - size, 0)) for size, stride, extent in axes
    ]
    return replace(window, pads=tuple(split_padding(total, auto_pad == "SAME_UPPER") for total in totals))


def end_pads_of_ceil_mode(x: Value, window: ops.Window) -> list[Dim]:
    """`ceil_mode` as more padding at the end. A window that would start in the padding there is dropped."""
    pads = []
    for size, stride, extent, (before, after) in zip(
        x.shape[2:], window.strides, window.extents, window.pads, strict=True
    ):
        last_start = ceil_divide(size + before + after - extent, stride) * stride
        if guard_at_least(last_start, size + before):
            last_start -= stride
        pads.append(guard_max(last_start + extent - size - before, 0))
    return pads


def rounded_up(x: Value, window: ops.Window) -> ops.Window:
    pairs = zip(window.pads, end_pads_of_ceil_mode(x, window), strict=True)
    return replace(window, pads=tuple((before, static(after)) for (before, _), after in pairs))
