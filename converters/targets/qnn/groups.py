"""QNN runs a node on integers if a dequantize gives each of its inputs and a quantize takes its result: a group."""

from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from converters.ir import constant, ops
from converters.ir.types import F32, I8, U16
from converters.targets.qnn.editor import DEQUANTIZE, QUANTIZE, Editor
from converters.targets.qnn.forms import support
from converters.targets.qnn.halves import LARGEST_HALF

_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization")
_ALL_ARE_DATA = ("Add", "Concat", "Div", "Max", "Min", "Mul", "Pow", "Sub", "LayerNormalization", *_WITH_WEIGHTS)
_WITH_CONSTANTS = ("Add", "LayerNormalization", "Max", "Min", "Mul", "Sub")
_NORMALIZED_REACH = 4  # In standard deviations. Few elements lie further out.
_GIVING_NO_FLOAT = ("ArgMax", "Equal", "Greater", "GreaterOrEqual")
# QNN gives these results its own scale and zero point, whatever the model says.
_FIXED_AT_16_BITS = {"Sigmoid": (2.0**-16, 0), "Tanh": (2.0**-15, 2**15)}


def _data_inputs(node: NodeProto) -> Sequence[str]:
    if node.op_type == "Where":
        return node.input[1:]
    return node.input if node.op_type in _ALL_ARE_DATA else node.input[:1]


def _keep_one_bound(clip: NodeProto, is_lower: bool, is_zero: bool) -> None:
    """After a convolution, QNN drops a whole Clip if either of its bounds lies beyond the grid."""
    clip.op_type = "Min" if not is_lower else "Relu" if is_zero else "Max"
    clip.input[1:] = [] if clip.op_type == "Relu" else [clip.input[1 if is_lower else 2]]


def _separate_clips(edit: Editor) -> None:
    """A clip before a quantize is dropped if the grid ends there anyway, and otherwise becomes a group of its own."""
    for node in edit.graph.node:
        if node.op_type not in ("Relu", "Clip") or not (after := edit.quantizer(node)):
            continue
        scale, zero = map(edit.array, after.input[1:])
        bounds = [0, np.inf] if node.op_type == "Relu" else [edit.array(name) for name in node.input[1:]]
        (low, high), limits = np.rint(np.array(bounds) / scale) + zero, np.iinfo(zero.dtype)
        if low <= limits.min and high >= limits.max:
            after.input[0] = node.input[0]
            continue
        if node.op_type == "Clip" and (high >= limits.max or low <= limits.min):
            _keep_one_bound(node, is_lower=bool(high >= limits.max), is_zero=bool(bounds[0] == 0))
        layer = edit.producer.get(node.input[0])
        if layer is not None and layer.op_type != DEQUANTIZE and any(map(edit.dequantizer, layer.input)):
            edit.regrid(node, *after.input[1:])
    edit.finish()


def _gain_of(edit: Editor, node: NodeProto, place: int, data: NodeProto) -> float:
    """How far the node's result moves, at most, for an error of 1 in the constant at that place."""
    scale, zero = map(edit.array, data.input[1:])
    if node.op_type == "Mul":
        return float(scale) * max(int(zero), np.iinfo(zero.dtype).max - int(zero))
    return _NORMALIZED_REACH if node.op_type == "LayerNormalization" and place == 1 else 1


def _quantize_constants(edit: Editor, node: NodeProto) -> None:
    """Float constants get grids where that makes the node a group, and moves its result by half a step at most."""
    after, data = edit.quantizer(node), next(filter(None, map(edit.dequantizer, node.input)))
    constants = {place: edit.array(name) for place, name in enumerate(node.input) if name in edit.stored}
    if node.op_type not in _WITH_CONSTANTS or after is None or len(constants) != len(node.input) - 1:
        return
    if data.input[0] in edit.stored:  # Arithmetic on weights alone.
        return
    step, dtype = edit.array(after.input[1]), edit.array(after.input[2]).dtype
    grids, error = {}, 0.0
    for place, real in constants.items():
        low, high, last = min(real.min(), 0), max(real.max(), 0), np.iinfo(dtype).max
        scale = np.asarray((high - low) / last or 1, F32)
        zero = np.rint(-low / scale)
        stored = np.clip(np.rint(real / scale) + zero, 0, last)
        error += float(np.abs((stored - zero) * scale - real).max()) * _gain_of(edit, node, place, data)
        grids[place] = np.asarray(stored, dtype), scale, np.asarray(zero, dtype)
    if error <= step / 2:
        for place, parts in grids.items():
            node.input[place] = edit.insert(node, DEQUANTIZE, *(edit.constant(part, node.name) for part in parts))


def _why_in_float(edit: Editor, node: NodeProto) -> str | None:
    sources = [edit.dequantizer(name) for name in _data_inputs(node) if name]
    if node.op_type in _WITH_WEIGHTS:
        sources = sources[:2]  # QNN quantizes a float bias itself.
    if None in sources:
        return "not all of its operands are quantized"
    if (after := edit.quantizer(node)) is None:
        return "its result is not quantized"
    for place, source in enumerate(filter(None, sources)):
        scale, zero = map(edit.array, source.input[1:])
        is_weight, is_bias = place == 1 and node.op_type in _WITH_WEIGHTS, place == 2 and node.op_type in _WITH_BIAS
        if (scale.size > 1 and not is_weight and not is_bias) or (zero.itemsize > 2 and not is_bias):
            return "QNN takes such a grid only for weights"
    width = f"u{8 * edit.array(after.input[2]).itemsize}"
    return None if support()["groups"].get(node.op_type, {}).get(width) == "works" else "QNN has no integer form of it"


def _fold(edit: Editor, source: NodeProto) -> str:
    data, scale, zero = map(edit.array, source.input)
    shape = [1] * data.ndim
    if scale.size > 1:
        shape[source.attribute[0].i] = -1
    return edit.constant((data.astype(F32) - zero.astype(F32).reshape(shape)) * scale.reshape(shape), source.name)


def _run_in_float(edit: Editor, node: NodeProto) -> None:
    """A Max that changes nothing parts it from its dequantize. Otherwise QNN would take it for a group, and ONNX
    Runtime would quantize its weights."""
    for place, name in enumerate(node.input):
        if (source := edit.dequantizer(name)) and source.input[0] in edit.stored:
            node.input[place] = _fold(edit, source)
    places = [place for place, name in enumerate(node.input) if edit.dequantizer(name)]
    could_be_group = edit.quantizer(node) and len(places) == len(_data_inputs(node))
    if places and (could_be_group or node.op_type in _WITH_WEIGHTS):
        lowest = edit.constant(np.array(-LARGEST_HALF, F32), node.name)
        node.input[places[0]] = edit.insert(node, "Max", node.input[places[0]], lowest)


def _fit_group(edit: Editor, node: NodeProto, after: NodeProto) -> None:
    scale, zero = map(edit.array, after.input[1:])
    fixed = _FIXED_AT_16_BITS.get(node.op_type) if zero.dtype == U16 else None
    if node.op_type == "Softmax" and zero:
        fixed = (1 / (np.iinfo(zero.dtype).max + 1), 0)
    if fixed and fixed != (float(scale), int(zero)):
        edit.regrid(
            after,
            edit.constant(np.asarray(fixed[0], F32), node.name),
            edit.constant(np.asarray(fixed[1], zero.dtype), node.name),
        )
    for place, name in enumerate(_data_inputs(node)):
        source = edit.dequantizer(name)
        if source is None or source.input[0] not in edit.stored or edit.array(source.input[2]).dtype.kind == "u":
            continue
        if node.op_type in _WITH_WEIGHTS and place == 1:
            _pack_four_bits(edit, node, source)
        elif edit.array(source.input[2]).itemsize <= 2:  # A constant among activations has their sign.
            for number in (0, 2):
                source.input[number] = edit.constant(
                    ops.flip_sign(constant(edit.array(source.input[number]))).array, source.name
                )


def _pack_four_bits(edit: Editor, node: NodeProto, source: NodeProto) -> None:
    data, scale, zero = map(edit.array, source.input)
    fits = data.dtype == I8 and scale.size > 1 and not zero.any() and data.min() >= -8 and data.max() <= 7
    if fits and support()["groups"][node.op_type].get("i4") == "works":
        source.input[0], source.input[2] = (edit.constant(x.astype(ml_dtypes.int4), source.name) for x in (data, zero))


def settle_groups(model: ModelProto) -> dict[str, str | None]:
    """Makes each group one that QNN takes, or plainly none. Gives each node that reads a quantized tensor, and why it
    runs in float if it does."""
    _separate_clips(Editor(model))
    edit, found = Editor(model), {}
    for node in edit.graph.node:
        if node.op_type not in (QUANTIZE, DEQUANTIZE) and any(map(edit.dequantizer, node.input)):
            _quantize_constants(edit, node)
            found[node.name] = reason = _why_in_float(edit, node)
            if reason:
                _run_in_float(edit, node)
            elif after := edit.quantizer(node):
                _fit_group(edit, node, after)
    edit.finish()
    return found


def float_nodes(model: ModelProto, routes: Mapping[str, str | None]) -> Iterator[str]:
    """Those that compute in float, given what `settle_groups` found."""
    graph = model.graph
    floats = {x.name for x in graph.input if x.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)}
    for node in graph.node:
        is_cast = node.op_type == "Cast"
        if node.op_type == DEQUANTIZE or (is_cast and node.attribute[0].i == TensorProto.FLOAT):
            floats.update(node.output)
        elif node.op_type != QUANTIZE and not is_cast and not floats.isdisjoint(node.input):
            floats.update(() if node.op_type in _GIVING_NO_FLOAT else node.output)
            if routes.get(node.name, "not a group"):
                yield node.name
