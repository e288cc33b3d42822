"""Holds what convolutions and pools share: their window attributes, and the change to channels-last."""

from collections.abc import Sequence

from converters.importers.builders.windows import PaddedWindow, same_padding
from converters.importers.operands import one_of
from converters.ir import Value, ops
from converters.ir.symbols import Dim, Size
from converters.ir.types import require

OptionalInts = Sequence[int] | None


def channels_last(x: Value) -> Value:
    require(x.rank >= 3, f"it needs batch, channel and spatial axes, got shape {list(x.shape)}")
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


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
    ceil_mode: int = 0,
) -> PaddedWindow:
    """Returns the window that the attributes describe. `x` is channels-first, as in ONNX."""
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    require(len(kernel) == x.rank - 2 > 0, f"a {len(kernel)}-D kernel does not fit an input of shape {list(x.shape)}")
    window = explicit_window(kernel, strides, dilations, pads)
    if auto_pad.startswith("SAME"):  # SAME rounds the output size up, with or without ceil_mode.
        return same_padding(window, x.shape[2:], auto_pad == "SAME_UPPER")
    window = window.unpadded() if auto_pad == "VALID" else window
    if not ceil_mode:
        return PaddedWindow.of(window)
    axes = zip(x.shape[2:], window.strides, window.extents, window.pads, strict=True)
    return PaddedWindow.of(window, [_pads_of_ceil_mode(*axis) for axis in axes])


def _pads_of_ceil_mode(size: Dim, stride: int, extent: int, pads: tuple[int, int]) -> tuple[int, int]:
    """Expresses `ceil_mode` as more padding at the end. A last window that would start in that padding is dropped."""
    before, after = pads
    enough = max(min(after + stride - 1, extent - 1), after - 1)  # This gives the right outputs at every size.
    unreached = 0 if isinstance(size, Size) else (size + before + enough - extent) % stride
    return before, max(enough - unreached, 0)
