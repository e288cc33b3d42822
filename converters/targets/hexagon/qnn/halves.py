"""The HTP computes floats as float16, with no infinity and no NaN. These rewrites keep a model within that."""

import math
from collections.abc import Mapping

import numpy as np

from converters.diagnostics import Code, NodeError
from converters.ir import Graph, Trait, Value, constant, ops
from converters.ir.builder import OPAQUE, uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, compact
from converters.passes.narrow_types import ORDERING
from converters.passes.quantization.sink import keeps_values
from converters.report import Report

LARGEST_HALF = float(np.finfo(F16).max)
_SMALLEST_HALF, _SMALLEST_NORMAL = float(np.finfo(F16).smallest_subnormal), float(np.finfo(F16).smallest_normal)
_MASK = 20_000.0  # It silences any score, and three of them still add up.
_CARRYING_MASKS = (ops.add, ops.subtract, ops.multiply, ops.select, ops.concat, ops.pad, ops.maximum, ops.minimum)


def _scalar(x: Value) -> float | None:
    return None if (value := uniform_value(x)) is None else float(value)


def _total_of_squares(x: Value) -> tuple[Value, tuple[int, ...], float, float] | None:
    """If it is factor × mean(y²) + epsilon: y, the axes, the factor and epsilon."""
    epsilon = 0.0
    if x.prim is ops.add and (added := _scalar(x.operands[1])) is not None and added >= 0:
        x, epsilon = x.operands[0], added
    x = x.operands[0] if x.prim is ops.reshape else x
    if x.prim is not ops.mean and (x.prim is not ops.reduce or x.attrs["kind"] != "sum"):
        return None
    (square,) = x.operands
    if square.prim is not ops.multiply or square.operands[0] is not square.operands[1]:
        return None
    factor = 1 if x.prim is ops.mean else square.static_size // x.static_size
    return square.operands[0], tuple(x.attrs["axes"]), factor, epsilon


def _root_of_squares(y: Value, axes: tuple[int, ...], factor: float, epsilon: float) -> Value:
    floor = math.sqrt(epsilon / factor)
    unit = ops.maximum(ops.max_(abs(y), axes), max(floor, _SMALLEST_NORMAL))
    ratios, least = y / unit, floor / unit
    return ops.sqrt(ops.mean(ratios * ratios, axes=axes) + least * least) * unit * math.sqrt(factor)


def scale_statistics(graph: Graph) -> Graph:
    """A square leaves float16 from 256 on, and a long sum may do so although its mean is small.

    sqrt(sum(%x × %x))    →    sqrt(mean((%x / %m)²)) × %m × √n, where %m = max(|%x|)
    sum(%x) / 4096        →    mean(%x)
    """

    def scale(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.dtype != F32 or not op.operands or not op.size:
            return None
        x = new[op.operands[0]]
        if op.prim is ops.rms_norm:
            return x / _root_of_squares(x, tuple(op.attrs["axes"]), 1, op.attrs["epsilon"])
        if op.prim in (ops.sqrt, ops.rsqrt) and (found := _total_of_squares(x)):
            root = _root_of_squares(*found).reshape(op.shape)
            return root if op.prim is ops.sqrt else ops.reciprocal(root)
        total = x.operands[0] if x.prim is ops.reshape else x
        if op.prim is ops.divide and total.prim is ops.reduce and total.attrs["kind"] == "sum" and x.shape == op.shape:
            count, divisor = total.operands[0].static_size // total.static_size, _scalar(op.operands[1])
            if divisor and abs(divisor) > 1:
                return ops.mean(total.operands[0], axes=total.attrs["axes"]).reshape(op.shape) * (count / divisor)
        return None

    return rewrite_graph(graph, scale)


def sharpen_scores(graph: Graph) -> Graph:
    """The HTP's own sigmoid is off by 1e-4 however small it is, which swamps a low score. So one that is delivered:

    sigmoid(%x)    →    %e / (%e + 1), where %e = exp(min(%x, 10))
    """

    def is_passed_on(op: Value) -> bool:
        return keeps_values(op) or op.prim in (ops.select, ops.convert, ops.mean, ops.quantize, ops.dequantize)

    last = set(in_order(graph.outputs.values(), stop=lambda op: not is_passed_on(op)))
    delivered = {*graph.outputs.values(), *(x for op in last if is_passed_on(op) for x in op.operands)}

    def sharpen(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.sigmoid or op not in delivered or op.operands[0].prim is ops.dequantize:
            return None
        power = ops.exp(ops.minimum(new[op.operands[0]], 10))
        return power / (power + 1)

    return rewrite_graph(graph, sharpen)


def _masks(graph: Graph) -> set[Value]:
    """The ops whose results go nowhere but into scores of a softmax, or into a maximum."""
    found: set[Value] = set()
    for op in reversed(graph.ops):
        users = graph.users[op]
        ends = [x.prim is ops.softmax or (x.prim in (ops.reduce, ops.pool) and x.attrs["kind"] == "max") for x in users]
        carries = op.prim in _CARRYING_MASKS or Trait.MOVEMENT in op.prim.traits
        if carries and not graph.is_output(op) and all(end or x in found for end, x in zip(ends, users, strict=True)):
            found.add(op)
    return found


def _why_out_of_range(op: Value, x: Value) -> str | None:
    sizes = np.abs(compact(x.array))
    if (beyond := sizes[np.isfinite(sizes) & (sizes > LARGEST_HALF)]).size and op.prim not in ORDERING:
        return f"its constant {beyond.max():g} is beyond float16, and becomes {LARGEST_HALF:g}"
    if op.prim in (ops.multiply, ops.divide) and 0 < sizes.max() < _SMALLEST_HALF:
        return f"its constant {sizes.max():g} is below float16, and becomes 0"
    return None


def fit_constants(graph: Graph, report: Report) -> Graph:
    """A mask gets a size that can still be added to. Any other constant that float16 lacks gets a warning.

    softmax(%scores + %hidden × −3.4e38)    →    softmax(%scores + %hidden × −20000)
    """
    masks, named = _masks(graph), set[str]()

    def fitted(op: Value, x: Value) -> Value:
        if not x.is_constant or x.dtype != F32 or not x.size:
            return x
        if op not in masks and op.origins and op.origins[0].node not in named and (why := _why_out_of_range(op, x)):
            named.add((origin := op.origins[0]).node)
            hint = "Rescale that part of the model, or use backend=c, which computes in float32."
            found = origin.blame(NodeError(why, hint, Code.FLOAT16_RANGE))
            report.diagnostics.append(found.model_copy(update={"severity": "warning"}))
        data = compact(x.array)
        if not (is_beyond := np.abs(data) > LARGEST_HALF).any():
            return x
        limit = _MASK if op in masks else LARGEST_HALF
        return constant(
            np.broadcast_to(np.where(is_beyond, np.copysign(np.float32(limit), data), data), x.static_shape)
        )

    def fit(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not op.operands or op.regions or op.prim in (ops.quantize, ops.dequantize, OPAQUE):
            return None
        changes = {}
        if op.prim is ops.pad and op.dtype == F32:
            changes["value"] = float(np.clip(op.attrs["value"], -LARGEST_HALF, LARGEST_HALF))
        return op.with_operands(*(fitted(op, new[x]) for x in op.operands), **changes)

    return rewrite_graph(graph, fit)
