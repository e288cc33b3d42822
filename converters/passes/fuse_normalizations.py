"""Recognises normalizations and softmax that an exporter wrote out, so that kernels and integer forms apply to them."""

from collections.abc import Callable

from converters.ir import AnyPrimitive, Graph, Shape, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import product_of
from converters.ir.types import is_float

Match = tuple[Value, dict[str, object]] | None  # The operand and the attributes.


def _reduction(op: Value, kind: str) -> tuple[Value, Shape] | None:
    return (op.operands[0], op.attrs["axes"]) if op.prim is ops.reduce and op.attrs["kind"] == kind else None


def _mean(op: Value) -> tuple[Value, Shape] | None:
    if op.prim is ops.mean:
        return op.operands[0], op.attrs["axes"]
    total = _reduction(op.operands[0], "sum") if op.prim is ops.divide else None
    is_mean = total and uniform_value(op.operands[1]) == product_of(total[0].shape[axis] for axis in total[1])
    return total if is_mean else None


def _other_operand(op: Value, prim: AnyPrimitive) -> tuple[Value, Value] | None:
    """Returns the operands of a commutative op, with the one that `prim` made first."""
    return next(((a, b) for a, b in (op.operands, op.operands[::-1]) if a.prim is prim), None)


def _scaled_by_root(op: Value) -> tuple[Value, Value, float] | None:
    """Matches x / sqrt(variance + epsilon), or its form with rsqrt, and returns x, the variance and epsilon."""
    if op.prim is ops.divide:
        parts = op.operands[::-1] if op.operands[1].prim is ops.sqrt else None
    else:
        parts = _other_operand(op, ops.rsqrt)
    if parts is None or (padded := _unbroadcast(parts[0].operands[0])).prim is not ops.add:
        return None
    for variance, constant in (padded.operands, padded.operands[::-1]):
        if (epsilon := uniform_value(constant)) is not None:
            return parts[1], variance, epsilon
    return None


def _unbroadcast(x: Value) -> Value:
    return x.operands[0] if x.prim is ops.broadcast else x


def _square_root_of(square: Value | None) -> Value | None:
    is_square = square is not None and square.prim is ops.multiply and square.operands[0] is square.operands[1]
    return square.operands[0] if square is not None and is_square else None


def _axes_of_variance(variance: Value, deviation: Value) -> Shape | None:
    """Matches mean((x − mean)²), or mean(x²) − mean² as Flax writes it, and returns the axes."""
    x, center = deviation.operands
    if variance.prim is ops.maximum:
        variance = next((a for a, b in (variance.operands, variance.operands[::-1]) if uniform_value(b) == 0), variance)
    if variance.prim is ops.subtract:
        squares, squared_mean = _mean(variance.operands[0]), _square_root_of(variance.operands[1])
        fits = squares and _square_root_of(squares[0]) is x and squared_mean is center
    else:
        squares = _mean(variance)
        fits = squares and _square_root_of(squares[0]) is deviation
    return squares[1] if squares and fits else None


def _layer_norm(op: Value) -> Match:
    """Matches (x − mean) / sqrt(variance + epsilon)."""
    if (parts := _scaled_by_root(op)) is None or parts[0].prim is not ops.subtract:
        return None
    deviation, variance, epsilon = parts
    x, center = deviation.operands
    axes = _axes_of_variance(variance, deviation)
    return (x, {"axes": axes, "epsilon": epsilon}) if axes and _mean(center) == (x, axes) else None


def _rms_norm(op: Value) -> Match:
    """Matches x / sqrt(mean(x²) + epsilon)."""
    if (parts := _scaled_by_root(op)) is None or (squares := _mean(parts[1])) is None:
        return None
    x, _, epsilon = parts
    return (x, {"axes": squares[1], "epsilon": epsilon}) if _square_root_of(squares[0]) is x else None


def _softmax(op: Value) -> Match:
    """Matches exp(x − max) / sum(exp(x − max))."""
    weights, total = op.operands[0], _reduction(op.operands[1], "sum")
    if op.prim is not ops.divide or not total or total[0] is not weights or weights.prim is not ops.exp:
        return None
    if weights.operands[0].prim is not ops.subtract:
        return None
    x, peak = weights.operands[0].operands
    return (x, {"axes": total[1]}) if _reduction(peak, "max") == (x, total[1]) else None


def guarded_softmax(op: Value) -> Value | None:
    """Matches `select(is_nan(p), 0, p)`, as PyTorch writes attention, and returns the softmax p."""
    if op.prim is not ops.select or op.operands[2].prim is not ops.softmax or uniform_value(op.operands[1]) != 0:
        return None
    test, _, weights = op.operands
    is_guard = test.prim is ops.not_ and test.operands[0].prim is ops.equal
    return weights if is_guard and test.operands[0].operands == (weights, weights) else None


_PATTERNS: dict[AnyPrimitive, Callable[[Value], Match]] = {
    ops.layer_norm: _layer_norm,
    ops.rms_norm: _rms_norm,
    ops.softmax: _softmax,
}


def as_composite(op: Value, new: Callable[[Value], Value] = lambda x: x) -> Value | None:
    """Returns the written-out normalization that ends in `op` as one op, applied to the `new` value of its input."""
    if op.prim not in (ops.divide, ops.multiply) or not is_float(op.dtype):
        return None
    for prim, find in _PATTERNS.items():
        if (match := find(op)) and match[0].type == op.type:
            x, attributes = match
            absorb(*(part for part in in_order([op], stop={x}.__contains__) if part is not x and not part.is_constant))
            return prim(new(x), **attributes)
    return None


def fuse_normalizations(graph: Graph) -> Graph:
    """Replaces each written-out layer norm, RMS norm and softmax with one op.

    %1 = exp(%0 - max(%0, axes=[1]))
    %2 = %1 / sum(%1, axes=[1])         →    %2 = softmax(%0, axes=[1])
    """
    return rewrite_graph(graph, lambda op, new: as_composite(op, new.__getitem__))
