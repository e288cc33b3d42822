"""Rewrites products of 16-bit activations for EXT-INT16, in which only a rescale may read an int48 accumulator."""

from collections.abc import Mapping

from converters.ir import Graph, Trait, Value, constant, ops
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import I8, I16, I64, converted
from converters.targets.tosa import native


def _as_int16(x: Value) -> Value | None:
    if x.prim is ops.convert and x.operands[0].dtype in (I8, I16):
        return x.operands[0].astype(I16)
    if Trait.MOVEMENT in x.prim.traits and (moved := _as_int16(x.operands[0])) is not None:
        return x.with_operands(moved, *x.operands[1:])
    data = converted(x.array, I16) if x.is_constant else None
    return None if data is None else constant(data)


def _native_sums(sums: Value) -> Value | None:
    if ops.is_wide_convolution(sums):
        return sums
    if sums.prim is not ops.matmul:
        return None
    a, b = map(_as_int16, sums.operands)
    if a is None or b is None:
        return None
    b = b.reshape((-1, *b.shape[-2:]))
    absorb(sums)
    return native.tosa_wide_matmul(a.reshape((b.shape[0], -1, a.shape[-1])), b)


def _rescale_by_groups(op: Value, sums: Value) -> Value:
    """Rescales each group of a convolution separately, since int48 accumulators can't be concatenated."""
    (x, weight, bias), factors, parts = sums.operands, op.operands[1:], []
    inputs, outputs = weight.static_shape[-1], weight.static_shape[0] // sums.attrs["groups"]
    for group in range(sums.attrs["groups"]):
        mine = slice(group * outputs, (group + 1) * outputs)
        own = sums.with_operands(x[..., group * inputs : (group + 1) * inputs], weight[mine], bias[mine], groups=1)
        parts.append(op.with_operands(own, *(factor[..., mine] if factor.size > 1 else factor for factor in factors)))
    return ops.concat(*parts, axis=op.rank - 1)


def _rescales_wide_sums(op: Value) -> bool:
    return op.prim is ops.rescale and op.operands[0].dtype == I64


def rescale_wide_sums(graph: Graph) -> Graph:
    """Puts each rescale of an int64 product directly after a native TOSA product.

    %2: i64 = matmul(convert(%0), convert(%1))    →    %2: i64 = tosa_wide_matmul(%0, %1)
    %3: i16 = rescale(reshape(%2), m, s)               %3: i16 = reshape(rescale(%2, m, s))
    """

    def rescale(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not _rescales_wide_sums(op):
            return None
        x, *factors = (new[operand] for operand in op.operands)
        sums = _native_sums(x.operands[0] if x.prim is ops.reshape else x)
        if sums is None or any(factor.size not in (1, sums.shape[-1]) for factor in factors):
            return None
        if sums.attrs.get("groups", 1) not in (1, sums.operands[0].shape[-1]):
            return _rescale_by_groups(op, sums).reshape(op.shape)
        return op.with_operands(sums, *(factor.reshape((-1,)) for factor in factors)).reshape(op.shape)

    return rewrite_graph(graph, rescale) if any(map(_rescales_wide_sums, graph.ops)) else graph
