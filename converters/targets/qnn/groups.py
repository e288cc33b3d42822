"""Settles the QDQ groups of a graph in native form.

QNN runs an op on integers if a dequantize gives each of its inputs and a quantize alone reads its result.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from converters.ir import Array, Graph, Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, F64, I16, I32, U8, U16, highest, is_float
from converters.passes.quantized_lowering.sink import is_known, known_value
from converters.targets.hexagon.chips import Chip
from converters.targets.onnx.grids import on_grid
from converters.targets.qnn.activations import leaky_relu
from converters.targets.qnn.forms import operator_of, runs_as_group
from converters.targets.qnn.halves import behind_barrier
from converters.targets.qnn.weights import stored_weights

_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WITH_CONSTANTS = ("Add", "LayerNormalization", "Max", "Min", "Mul", "PRelu", "Sub")
_VECTOR_BYTES = 128
_WITHOUT_INT16_PRODUCTS = ("v68", "v69")
_NORMALIZED_REACH = 4  # Few results of a layer norm lie beyond this many standard deviations.
_FINEST_LOGITS = {1: 2.0**-5, 2: 2.0**-17}  # The least scale that a softmax takes, by the bytes of its input.
# QNN gives these results its own scale and zero point, whatever the model says.
_FIXED_AT_16_BITS = {"Sigmoid": (2.0**-16, 0), "Tanh": (2.0**-15, 2**15)}


class Route(NamedTuple):
    """Says whether an op on real numbers runs on integers or in float."""

    op: Value
    reads_quantized: bool
    why_float: str | None  # None means that it runs on integers.


def _input_grid(x: Value) -> Quantization | None:
    return Quantization.of(x) if x.prim is ops.dequantize else None


def output_grid(graph: Graph, op: Value) -> Quantization | None:
    users = graph.users[op]
    return Quantization.of(users[0]) if graph.has_one_use(op) and users and users[0].prim is ops.quantize else None


def separate_clips(graph: Graph) -> Graph:
    """Drops a clip whose quantize saturates there anyway, and makes any other a group of its own.

    A bound beyond the quantized range goes too, because after a convolution QNN would drop the whole Clip for it.
    """

    def separate(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.clamp or not (grid := output_grid(graph, op)):
            return None
        x, low, high = new[op.operands[0]], op.attrs["low"], op.attrs["high"]
        needs_low, needs_high = grid.stored(low) > grid.low, grid.stored(high) < grid.high
        if not (needs_low or needs_high):
            return x
        x = on_grid(x, grid) if any(map(_input_grid, x.operands)) else x
        if needs_low and needs_high and grid.dtype == U16:  # After an Add or a Mul, QNN drops a 16-bit Clip.
            return ops.minimum(on_grid(ops.maximum(x, low) if low else ops.relu(x), grid), high)
        if needs_low and needs_high:
            return op.with_operands(x)
        return ops.minimum(x, high) if needs_high else ops.maximum(x, low) if low else ops.relu(x)

    return rewrite_graph(graph, separate)


def split_leaky_relus(graph: Graph) -> Graph:
    """Writes a 16-bit LeakyRelu as a Mul and a Max. After a product, QNN's own gives the lowest value for zero."""

    def split(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not leaky_relu or not (grid := output_grid(graph, op)) or grid.dtype != U16:
            return None
        x = new[op.operands[0]]
        return ops.maximum(x, on_grid(x * op.attrs["slope"], grid)) if _input_grid(x) else None

    return rewrite_graph(graph, split)


def _with_quantized_constants(name: str, operands: list[Value], output: Quantization) -> list[Value]:
    """Quantizes the float constants beside one quantized tensor, if that moves the result by half a step at most."""
    tensors = [x for x in operands if not x.is_constant]
    if name == "Concat" and all(map(_input_grid, tensors)):
        return [on_grid(x, output) if x.is_constant else x for x in operands]
    if name not in _WITH_CONSTANTS or len(tensors) != 1 or is_known(tensors[0]):
        return operands
    if not (data := _input_grid(tensors[0])):
        return operands
    gains: dict[str, list[float]] = {
        **{product: [float(data.scale) * data.reach] * 2 for product in ("Mul", "PRelu")},
        "LayerNormalization": [1, _NORMALIZED_REACH, 1],
    }
    rounded, error = list(operands), 0.0
    for place, x in enumerate(operands):
        if x.is_constant:
            low, high = min(x.array.min(), 0), max(x.array.max(), 0)
            scale = np.asarray((high - low) / output.high or 1, F32)
            rounded[place] = on_grid(
                x, Quantization(scale, np.asarray(np.rint(-low / scale), output.dtype), 0, output.high)
            )
            error += np.abs(known_value(rounded[place]).array - x.array).max() * gains.get(name, [1, 1])[place]
    return rounded if error <= output.scale / 2 else operands


def _data_places(name: str, operands: Sequence[Value]) -> list[int]:
    """Returns the operands that a group needs quantized. QNN quantizes the float bias of a product itself."""
    places = [place for place, x in enumerate(operands) if is_float(x.dtype) and x.size]
    return places[:2] if name in _WITH_WEIGHTS else places


def _accumulator_scale(x: Value, weights: Value) -> Array:
    """Returns the scale of a layer's sums. ONNX Runtime merges two quantizations of `x` in a row into the finer one."""
    stored, scale = x.operands[0], float(x.operands[1].array.min())
    if stored.prim is ops.quantize and (earlier := _input_grid(stored.operands[0])) and earlier.dtype == stored.dtype:
        scale = min(scale, float(earlier.scale.min()))
    return np.asarray(scale * weights.operands[1].array.astype(F64).reshape(-1))


def _with_usable_bias(name: str, operands: list[Value]) -> list[Value]:
    """Dequantizes an int32 bias unless it has the accumulator's scale, which QNN assumes. QNN quantizes it anew."""
    if name not in _WITH_WEIGHTS or len(operands) != 3 or not all(map(_input_grid, operands)):
        return operands
    x, weights, bias = operands
    fits = np.allclose(bias.operands[1].array.reshape(-1), _accumulator_scale(x, weights), rtol=1e-5, atol=0)
    return operands if fits or not is_known(bias) else [x, weights, known_value(bias)]


def _bias_overflows(x: Value, weights: Value, bias: Value) -> bool:
    """True if a float bias exceeds int32 at the accumulator's scale, to which QNN quantizes it without a check."""
    return bias.is_constant and bool((np.abs(bias.array) > _accumulator_scale(x, weights) * highest(I32)).any())


def _wide_factor(name: str, operands: Sequence[Value]) -> Quantization | None:
    """Returns the scale and zero point of a product's second operand, if that is a uint16 activation."""
    grid = _input_grid(operands[1]) if name in ("Gemm", "MatMul") and not is_known(operands[1]) else None
    return grid if grid and grid.dtype == U16 else None


def _why_float(name: str, operands: Sequence[Value], output: Quantization | None, chip: Chip) -> str | None:
    grids = {place: _input_grid(operands[place]) for place in _data_places(name, operands)}
    if None in grids.values():
        return "not all of its operands are quantized"
    if output is None:
        return "its result is not quantized"
    for place, grid in grids.items():
        is_weight, is_bias = place == 1 and name in _WITH_WEIGHTS, place == 2 and name == "LayerNormalization"
        if grid and not is_bias and (grid.dtype.itemsize > 2 or not (grid.per_tensor or is_weight)):
            return "QNN takes per-channel scales only for weights, and int32 only for a bias"
    if name in _WITH_WEIGHTS and len(operands) == 3 and _bias_overflows(*operands):
        return "its bias does not fit int32 at the scale of its accumulator"
    if _wide_factor(name, operands) and chip.arch in _WITHOUT_INT16_PRODUCTS and chip.has_float16:
        return "before v73, the HTP rounds its second operand to 8 bits"
    return None if runs_as_group(name, f"u{8 * output.dtype.itemsize}") else "QNN has no integer form of it"


def _in_float(op: Value, name: str, operands: list[Value], output: Quantization | None) -> Value:
    """Dequantizes the weights, and adds a barrier where QNN would still see a group, or ONNX Runtime would make one."""
    operands = [known_value(x) if _input_grid(x) and is_known(x) else x for x in operands]
    places = [place for place, x in enumerate(operands) if _input_grid(x)]
    if places and (name in _WITH_WEIGHTS or (output and places == _data_places(name, operands))):
        operands[places[0]] = behind_barrier(operands[places[0]])
    return op.with_operands(*operands)


def _lengthened(x: Value, axis: int, at_start: bool) -> Value:
    """Adds a slice of another value to a quantized constant whose elements are all equal. Returns any other as is."""
    if not is_known(x) or np.ptp(stored := x.operands[0].array):
        return x
    parts = [stored.take([0], axis) ^ 1, stored]
    return x.with_operands(constant(np.concatenate(parts if at_start else parts[::-1], axis)), *x.operands[1:])


def _concat_as_group(op: Value, operands: list[Value], output: Quantization) -> Value:
    """Hides a uniform constant at either end, because QNN would make a Pad of it, and gets that wrong."""
    axis, (first, *middle, last) = op.attrs["axis"], operands
    parts = [_lengthened(first, axis, at_start=True), *middle, _lengthened(last, axis, at_start=False)]
    joined, start = op.with_operands(*_with_stored_constants("Concat", parts)), int(parts[0] is not first)
    if joined.shape == op.shape:
        return joined
    return ops.along(on_grid(joined, output), axis, slice(start, start + op.static_shape[axis]))


def _with_stored_constants(name: str, operands: Sequence[Value]) -> list[Value]:
    """Gives each quantized constant of a group its own initializer, of a type that QNN takes."""

    def stored_form(x: Value, is_weight: bool) -> Value:
        if not (_input_grid(x) and is_known(x)):
            return x
        stored, scale, zero = x.operands
        if not is_weight and stored.dtype.kind == "i" and stored.dtype.itemsize <= 2:
            x = ops.dequantize(ops.flip_sign(stored), scale, ops.flip_sign(zero))  # Unsigned, as activations are.
        return stored_weights(x, may_pack=is_weight and runs_as_group(name, "i4"))

    return [stored_form(x, place == 1 and name in _WITH_WEIGHTS) for place, x in enumerate(operands)]


def _with_symmetric_scale(operands: list[Value]) -> list[Value]:
    """Centres a layer norm's 16-bit scale on zero. QNN takes another zero point only beside a bias of 8 or 16 bits."""
    x, scale, *bias = operands
    grid = _input_grid(scale)
    if not grid or grid.dtype.itemsize != 2 or not is_known(scale) or any(b.operands[0].dtype != I32 for b in bias):
        return operands
    step = np.asarray(np.abs((real := known_value(scale)).array).max() / (2**15 - 1) or 1, F32)
    return [x, on_grid(real, Quantization(step, np.asarray(2**15, U16), 0, 2**16 - 1)), *bias]


def _softmax_of_fine_logits(op: Value, x: Value, grid: Quantization) -> Value:
    """Computes in 16 bits, at a scale that is coarse enough. Below that the HTP's softmax is off by up to a half."""
    step = np.asarray(max(float(grid.scale) * grid.reach / (2**15 - 1), _FINEST_LOGITS[2]), F32)
    logits = on_grid(x, Quantization(step, np.asarray(2**15, U16), 0, 2**16 - 1))
    return on_grid(op.with_operands(logits), Quantization(np.asarray(2.0**-16, F32), np.zeros((), U16), 0, 2**16 - 1))


def _as_group(op: Value, name: str, operands: list[Value], output: Quantization, chip: Chip) -> Value:
    """Gives operands the types that QNN takes, and the result the scale that QNN fixes for it."""
    if name == "Concat":
        return _concat_as_group(op, operands, output)
    if name == "LayerNormalization":
        operands = _with_symmetric_scale(operands)
    if name == "Softmax" and (grid := _input_grid(operands[0])) and grid.scale < _FINEST_LOGITS[grid.dtype.itemsize]:
        return _softmax_of_fine_logits(op, operands[0], grid)
    if (grid := _wide_factor(name, operands)) and chip.arch not in _WITHOUT_INT16_PRODUCTS:
        # QNN rounds a uint16 second operand to 8 bits, and keeps all 16 of a symmetric int16.
        step = np.asarray(grid.scale * (grid.reach / 2**15), F32)
        operands[1] = on_grid(operands[1], Quantization(step, np.zeros((), I16), -(2**15), 2**15 - 1))
    result = op.with_operands(*_with_stored_constants(name, operands))
    fixed = _FIXED_AT_16_BITS.get(name) if output.dtype == U16 else None
    if name == "Softmax" and output.zero:
        fixed = (1 / (highest(output.dtype) + 1), 0)
    if not fixed or fixed == (float(output.scale), int(output.zero)):
        return result
    return on_grid(result, Quantization(np.asarray(fixed[0], F32), np.asarray(fixed[1], output.dtype), 0, output.high))


def _through_16_bits(op: Value, x: Value) -> Value | None:
    """Quantizes float16 to uint8 in two steps, because in one the HTP truncates the last, partial vector."""
    if op.dtype != U8 or op.static_size % _VECTOR_BYTES == 0 or not (grid := Quantization.of(op)):
        return None
    fine = Quantization(grid.scale / np.float32(256), grid.zero.astype(U16) << 8, 0, int(highest(U16)))
    return grid.quantize(on_grid(x, fine))


def settle_groups(graph: Graph, chip: Chip) -> tuple[Graph, list[Route]]:
    """Makes each op either a group that QNN takes or plainly a float op, and returns which it is."""
    routes: list[Route] = []
    in_half = {op for op in graph.ops if op.prim is ops.convert and op.operands[0].dtype == F16}

    def settle(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.quantize and op.operands[0] in in_half:
            return _through_16_bits(op, new[op.operands[0]])
        if op.prim in (ops.quantize, ops.dequantize, ops.convert) or not any(is_float(x.dtype) for x in op.operands):
            return None
        operands = [new[x] for x in op.operands]
        if not any(map(_input_grid, operands)):
            routes.append(Route(op, False, "none of its operands is quantized"))
            in_half.add(op)
            return None
        name, output = operator_of(op), output_grid(graph, op)
        operands = _with_usable_bias(name, _with_quantized_constants(name, operands, output) if output else operands)
        routes.append(Route(op, True, reason := _why_float(name, operands, output, chip)))
        if output and not reason:
            return _as_group(op, name, operands, output, chip)
        in_half.add(op)
        return _in_float(op, name, operands, output)

    return rewrite_graph(graph, settle), routes
