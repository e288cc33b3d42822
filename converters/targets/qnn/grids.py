"""Brings quantized tensors to QNN's form: unsigned, with one grid each, and read only by a dequantize.

A grid is a scale with a zero point.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from converters.ir import Graph, Trait, Value, constant, ops
from converters.ir.ops import Quantization
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32, highest, lowest
from converters.manifest import TensorInfo
from converters.passes.quantized_lowering.sink import below_dequantize, data_operands, is_known, keeps_values, tightest
from converters.targets.qnn.element_types import is_narrow


def _is_native(op: Value) -> bool:
    """True if QNN has this quantize or dequantize: per tensor, or per channel for weights."""
    if (grid := Quantization.of(op)) is None or op.operands[1].dtype != F32:
        return False
    if op.prim is ops.dequantize and op.operands[0].is_constant:
        varying = np.broadcast_shapes(tightest(grid.scale).shape, tightest(grid.zero).shape)
        return sum(size > 1 for size in varying) <= 1
    return grid.per_tensor and grid.dtype.itemsize <= 2


def compute_other_grids(graph: Graph) -> Graph:
    """Turns quantization by blocks, or with scales that are known only at run time, into plain arithmetic.

    dequantize(%0, %scale, %zero)    →    (f32(%0) − f32(%zero)) × %scale
    """

    def compute(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if Trait.MOVEMENT in op.prim.traits and all(is_known(new[x]) for x in op.operands):
            return below_dequantize(op, [new[x] for x in op.operands])  # Weights are moved as integers.
        if op.prim not in (ops.quantize, ops.dequantize):
            return None
        x, scale, zero = (new[operand] for operand in op.operands)
        if _is_native(op):
            return op.with_operands(x, constant(tightest(scale.array)), constant(tightest(zero.array)))
        if op.prim is ops.dequantize:
            return (x.astype(F32) - zero.astype(F32)) * scale
        steps = ops.round_even(x / scale) + zero.astype(F32)
        return ops.clip(steps, lowest(op.dtype), highest(op.dtype)).astype(op.dtype)

    return rewrite_graph(graph, compute)


def _data_of(op: Value) -> tuple[Value, ...]:
    """Returns the operands whose integers an op only moves or selects. Any other op has none."""
    if not is_narrow(op.dtype) or op.is_constant:
        return ()
    if op.prim is ops.select:
        return op.operands[1:]
    is_choice = keeps_values(op) or op.prim in (ops.maximum, ops.minimum, ops.clamp, ops.flip_sign)
    return data_operands(op) if is_choice else ()


def _unsigned(grid: Quantization) -> Quantization:
    if grid.dtype.kind == "u":
        return grid
    zero = ops.flip_sign(constant(grid.zero)).array
    return Quantization(grid.scale, zero, 0, int(highest(zero.dtype)))


def _of_type(grid: Quantization, x: Value) -> Quantization:
    if x.dtype.kind == "u":
        return grid
    return Quantization(
        grid.scale, ops.flip_sign(constant(grid.zero)).array, int(lowest(x.dtype)), int(highest(x.dtype))
    )


def _shared_grids(graph: Graph) -> dict[Value, Quantization]:
    """Gives tensors that are linked by data movement one unsigned grid: the first that is stated for any of them."""
    linked: dict[Value, list[Value]] = {}
    for op in graph.ops:
        for x in (x for x in _data_of(op) if not x.is_constant):
            linked.setdefault(op, []).append(x)
            linked.setdefault(x, []).append(op)
    grids: dict[Value, Quantization] = {}
    for op in graph.ops:
        stored = op if op.prim is ops.quantize else op.operands[0] if op.prim is ops.dequantize else None
        if stored is None or stored.is_constant or (grid := Quantization.of(op)) is None:
            continue
        waiting = [stored]
        while waiting:
            if (x := waiting.pop()) not in grids:
                grids[x] = _unsigned(grid)
                waiting += linked.get(x, [])
    return grids


def _read_with(real: Value, own: Quantization, wanted: Quantization) -> Value:
    """Returns the real values that the same integers have on the grid `wanted`."""
    if own.same_grid(wanted):
        return real
    shift = (int(own.zero) - int(wanted.zero)) * float(wanted.scale)
    return wanted.dequantize(wanted.quantize(real * (float(wanted.scale) / float(own.scale)) + shift))


def _on_reals(op: Value, operands: list[Value], grid: Quantization) -> Value:
    own = _of_type(grid, op)

    def meaning(stored: float) -> float:
        return (stored - int(own.zero)) * float(own.scale)

    if op.prim is ops.flip_sign:
        return operands[0]
    if op.prim is ops.clamp:
        return ops.clip(operands[0], meaning(op.attrs["low"]), meaning(op.attrs["high"]))
    return op.with_operands(*operands, **({"value": meaning(op.attrs["value"])} if op.prim is ops.pad else {}))


def state_grids(graph: Graph) -> Graph:
    """Makes a QDQ group of each op on quantized integers. Signed inputs and outputs are converted at the edge.

    %1: i8 = quantize(%0)              %1: u8 = quantize(%0)
    %2: i8 = reshape(%1)          →    %2: u8 = quantize(reshape(dequantize(%1)))
    %3: f32 = dequantize(%2)           %3: f32 = dequantize(%2)
    """
    grids, reals = _shared_grids(graph), dict[Value, Value]()

    def real_of(x: Value, grid: Quantization, new: Mapping[Value, Value]) -> Value:
        if x.is_constant:
            return grid.dequantize(x if x.dtype.kind == "u" else ops.flip_sign(x))
        if x not in reals:
            real = _of_type(grid, x).dequantize(new[x])
            reals[x] = real if x.dtype.kind == "u" else grid.dequantize(grid.quantize(real))
        return reals[x]

    def state(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.dequantize and (own := grids.get(op.operands[0])) and (wanted := Quantization.of(op)):
            return _read_with(real_of(op.operands[0], own, new), own, _unsigned(wanted))
        if (grid := grids.get(op)) is None:
            return None
        if op.prim is ops.quantize and (wanted := Quantization.of(op)):
            target = _unsigned(wanted)
            stored = target.quantize(new[op.operands[0]])
            if not target.same_grid(grid):
                stored = _read_with(target.dequantize(stored), target, grid).operands[0]
        elif data := _data_of(op):
            moved = _on_reals(op, [real_of(x, grid, new) if x in data else new[x] for x in op.operands], grid)
            stored = moved.operands[0] if moved.prim is ops.dequantize else grid.quantize(moved)
        else:
            return None
        reals[op] = grid.dequantize(stored)
        return stored if op.dtype.kind == "u" else _of_type(grid, op).quantize(reals[op])

    return rewrite_graph(graph, state) if grids else graph


def with_unsigned_outputs(graph: Graph, infos: Sequence[TensorInfo]) -> Graph:
    """Leaves the sign of quantized outputs to the host, and says so in `infos`.

    A probe returns the result of every layer, and QNN fails to compile a signed one after a softmax or a layer norm.
    """
    outputs = dict(graph.outputs)
    for info in infos:
        if (x := outputs[info.name]).prim is not ops.quantize or x.dtype.kind != "i":
            continue
        real, wanted = x.operands[0], Quantization.of(x)
        own = Quantization.of(real) if real.prim is ops.dequantize else None
        if own and wanted and own.same_grid(_unsigned(wanted)):
            outputs[info.name] = real.operands[0]
            info.artifact_dtype, info.scale, info.zero_point = own.dtype.name, 1, -int(lowest(x.dtype))
    return Graph(graph.inputs, outputs)
