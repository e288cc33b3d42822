"""Hands whole layers to Qualcomm's compiler, in the forms that its emulation gets right.

The HTP has a kernel for each of these, which moves a fraction of the bytes that the layer's decomposition does.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from converters.ir import AnyPrimitive, Array, Graph, StaticShape, TensorType, Trait, Value, constant, ops
from converters.ir.builder import primitive
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F32
from converters.passes.permutations import Step, composed, factors_of
from converters.passes.quantized_lowering.sink import is_known
from converters.targets.onnx.native_node import native_node
from converters.targets.onnx.nodes import Nodes
from converters.targets.onnx.operators import EMITTERS

UPSAMPLING_FACTORS = range(1, 9)  # The tests sweep these. By 16, the HTP changes some 8-bit values by a step.
_PLANES = {1: {2, 3}, 3: {1, 2}}  # An image's spatial axes, by its channel axis.


def _repeated(x: Array, factors: ops.Ints) -> Array:
    return x.repeat(factors[0], 2).repeat(factors[1], 3)


@primitive(_repeated, Trait.MOVEMENT)
def upsample(x: Value, *, factors: ops.Ints) -> TensorType:
    """Repeats each pixel of a channels-first image."""
    return TensorType(x.dtype, (*x.shape[:2], x.shape[2] * factors[0], x.shape[3] * factors[1]))


@EMITTERS.register(upsample)
def _emit_upsample(out: Nodes, op: Value, x: str) -> str:
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return out.add("Resize", x, "", "", out.vector(op.shape), mode="nearest", **rounding)


def _blocks(shape: StaticShape, size: int, mode: str) -> Step:
    """Returns the view and the permutation by which ONNX defines DepthToSpace."""
    batch, channels, height, width = shape
    if mode == "DCR":
        return (batch, size, size, channels // size**2, height, width), (0, 3, 4, 1, 5, 2)
    return (batch, channels // size**2, size, size, height, width), (0, 1, 4, 2, 5, 3)


def _unfolded(shape: StaticShape, size: int) -> StaticShape:
    return shape[0], shape[1] // size**2, shape[2] * size, shape[3] * size


def _shuffled(x: Array, size: int, mode: str) -> Array:
    view, perm = _blocks(x.shape, size, mode)
    return x.reshape(view).transpose(perm).reshape(_unfolded(x.shape, size))


@primitive(_shuffled, Trait.MOVEMENT)
def depth_to_space(x: Value, *, size: int, mode: str) -> TensorType:
    """Spreads the channels of a channels-first image over blocks of pixels, as ONNX's DepthToSpace does."""
    return TensorType(x.dtype, _unfolded(x.static_shape, size))


@EMITTERS.register(depth_to_space)
def _emit_depth_to_space(out: Nodes, op: Value, x: str) -> str:
    return out.add("DepthToSpace", x, blocksize=op.attrs["size"], mode=op.attrs["mode"])


def _on_channels_first(layer: Callable[[Value], Value], x: Value, channel_axis: int) -> Value:
    return ops.move_axis(layer(ops.move_axis(x, channel_axis, 1)), 1, channel_axis)


def _as_depth_to_space(op: Value, new: Mapping[Value, Value]) -> Value | None:
    if op.prim is not ops.reshape or op.rank != 4 or op.dtype != F32 or not op.size:
        return None
    if (moved := op.operands[0]).prim is not ops.transpose or (view := moved.operands[0]).prim is not ops.reshape:
        return None
    if (x := view.operands[0]).rank != 4 or is_known(x) or (size := op.static_shape[2] // x.static_shape[2]) < 2:
        return None
    for channel_axis, first in (1, (0, 1, 2, 3)), (3, (0, 3, 1, 2)):
        image, result = (tuple(one.static_shape[axis] for axis in first) for one in (x, op))
        for mode in ("DCR", "CRD") if result == _unfolded(image, size) else ():
            steps = [(x.static_shape, first), _blocks(image, size, mode), (result, tuple(ops.inverse(first)))]
            if (factors := composed(steps)) is not None and factors == factors_of([moved]):
                absorb(view, moved)
                return _on_channels_first(partial(depth_to_space, size=size, mode=mode), new[x], channel_axis)
    return None


def _samples_whole(op: Value) -> bool:
    """True for a bilinear 2D grid sample. The HTP breaks ties between nearest pixels in another way."""
    is_plain = op.attrs["mode"] == "linear" and op.attrs["padding"] != "reflection" and op.rank == 4
    return is_plain and op.attrs["coordinates"] != "pixels" and all(x.dtype == F32 for x in op.operands)


def choose_whole_layers(graph: Graph) -> Graph:
    """Raises each depth-to-space, and writes out the grid samples that the HTP lacks, so that they get guards.

    reshape(transpose(reshape(%0, [1,3,2,2,8,8]), [0,1,4,2,5,3]), [1,3,16,16])    →    depth_to_space(%0, size=2)
    """

    def choose(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.grid_sample and op.prim.decompose and not _samples_whole(op):
            return op.prim.decompose(*(new[x] for x in op.operands), **op.attrs)
        return _as_depth_to_space(op, new)

    return rewrite_graph(graph, choose)


def _upsampling(op: Value) -> tuple[int, list[int]] | None:
    """Returns the channel axis and the two factors of a nearest resize that only repeats an image's pixels."""
    (x,), axes = op.operands, op.attrs["axes"]
    channel_axis = next((axis for axis, plane in _PLANES.items() if set(axes) <= plane), None)
    if op.rank != 4 or op.dtype != F32 or channel_axis is None:
        return None
    factors = [after // before for before, after in zip(x.static_shape, op.static_shape, strict=True)]
    for axis, taps in zip(axes, op.attrs["taps"], strict=True):
        repeats = np.arange(x.static_shape[axis]).repeat(factors[axis])
        if factors[axis] not in UPSAMPLING_FACTORS or not np.array_equal(taps.indices[0], repeats):
            return None
    return channel_axis, [factors[axis] for axis in sorted(_PLANES[channel_axis])]


def add_before_shuffling(graph: Graph) -> Graph:
    """Adds an upscaler's enlarged input before its depth-to-space, where the image still fills the HTP's tiles.

    depth_to_space(%0) + resize_nearest(%1)    →    depth_to_space(%0 + the channels of %1, repeated)
    """

    def add(op: Value, new: Mapping[Value, Value]) -> Value | None:
        for shuffled, enlarged in (op.operands, op.operands[::-1]) if op.prim is ops.add else ():
            if shuffled.prim is not depth_to_space or enlarged.prim is not ops.resize_nearest:
                continue
            size, channels = shuffled.attrs["size"], op.static_shape[1]
            is_float = all(x.operands[0].prim is not ops.dequantize for x in op.operands)
            if _upsampling(enlarged) != (1, [size, size]) or shuffled.type != enlarged.type or not is_float:
                continue
            repeated = np.repeat if shuffled.attrs["mode"] == "CRD" else np.tile
            filters = constant(np.eye(channels, dtype=F32)[repeated(np.arange(channels), size**2), None, None])
            absorb(shuffled, enlarged)
            small, bias = ops.move_axis(new[enlarged.operands[0]], 1, 3), ops.full(filters.shape[:1], 0, F32)
            copies = ops.conv(small, filters, bias, window=ops.Window.plain((1, 1)), groups=1)
            return shuffled.with_operands(new[shuffled.operands[0]] + ops.move_axis(copies, 3, 1))
        return None

    return rewrite_graph(graph, add)


def _instance_channel_axis(op: Value) -> int | None:
    """Returns the channel axis of a float layer norm over an image's two spatial axes."""
    if op.rank != 4 or op.operands[0].prim is ops.dequantize:
        return None
    return next((axis for axis, plane in _PLANES.items() if set(op.attrs["axes"]) == plane), None)


def _is_group_norm(op: Value, graph: Graph) -> bool:
    """True for a float layer norm between reshapes of an image to groups of its channels, and back.

    QNN fuses those only for one image that is no graph input. Unfused, an instance norm costs more than a layer norm.
    """
    if op.rank != 3 or op.operands[0].prim is not ops.reshape or (image := op.operands[0].operands[0]).rank != 4:
        return False
    is_grouped = image.shape[0] == op.shape[0] == 1 and image.static_shape[1] % op.static_shape[1] == 0
    is_restored = graph.has_one_use(op) and [x.shape for x in graph.users[op]] == [image.shape]
    return is_grouped and is_restored and bool(image.operands) and image.prim is not ops.dequantize


def _instance_norm(x: Value, epsilon: float) -> Value:
    scale, bias = (ops.full((x.shape[1],), value, F32) for value in (1, 0))
    return native_node("InstanceNormalization", x.type, x, scale, bias, epsilon=epsilon)


def is_taken_whole(op: Value) -> bool:
    """True for the layers that this file decides on, in a form that the HTP takes."""
    if op.prim is ops.prelu:
        x, slopes = op.operands
        return op.rank <= 4 and x.type == op.type and is_known(slopes) and slopes.size in slopes.shape
    if op.prim is ops.resize_nearest:
        return _upsampling(op) is not None
    if op.prim is ops.layer_norm:
        return _instance_channel_axis(op) is not None
    if op.prim is ops.average_pool:  # It gets other padded averages wrong, of few channels or with counted padding.
        x, is_small = op.operands[0], op.attrs["window"] == replace(ops.Window.plain((3, 3)), pads=((1, 1), (1, 1)))
        is_large = op.shape[0] == 1 and min(op.static_shape[1:3]) >= 3 and op.static_shape[-1] >= 32
        return is_small and is_large and x.prim not in (ops.pad, ops.dequantize)
    return op.prim in (depth_to_space, ops.grid_sample)


def whole_form(op: Value, graph: Graph, x: Value) -> Value | None:
    """Returns a nearest resize or a layer norm as the channels-first layer for which the HTP has a kernel."""
    if op.prim is ops.resize_nearest:
        found = _upsampling(op)
        return _on_channels_first(partial(upsample, factors=found[1]), x, found[0]) if found else None
    norm = partial(_instance_norm, epsilon=float(op.attrs["epsilon"]))
    if set(op.attrs["axes"]) != {op.rank - 1}:
        return _on_channels_first(norm, x, 3 if 1 in op.attrs["axes"] else 1)
    return norm(x) if _is_group_norm(op, graph) else None


def complete_group_norms(graph: Graph) -> Graph:
    """Gives each group norm a scale and a bias for each channel, without which the provider doesn't see it as one."""

    def next_step(x: Value | None, prim: AnyPrimitive) -> Value | None:
        users = graph.users[x] if x is not None and graph.has_one_use(x) else []
        steps = (op for op in users if op.prim is prim and op.operands[1].is_constant)
        return next((op for op in steps if op.operands[1].shape == (1, op.shape[1], 1, 1)), None)

    def complete(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.reshape or op.rank != 4:
            return None
        if (norm := op.operands[0]).rank != 3 or norm.attrs.get("op_type") != "InstanceNormalization":
            return None
        if next_step(next_step(op, ops.multiply), ops.add) is not None:
            return None
        scale, bias = (ops.full((1, op.shape[1], 1, 1), value, F32) for value in (1, 0))
        return native_node("Add", op.type, native_node("Mul", op.type, op.with_operands(new[norm]), scale), bias)

    return rewrite_graph(graph, complete)
