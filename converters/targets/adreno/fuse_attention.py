"""Fuses attention into one op, whose scores never reach memory."""

from collections.abc import Mapping
from contextlib import suppress

from converters.ir import Graph, TensorType, Value, ops, parameter
from converters.ir.builder import building, credited_to, primitive
from converters.ir.regions import numbered_graph
from converters.ir.rewrite import absorb, inline, rewrite_graph, substituted
from converters.passes import Declined
from converters.passes.attention import Attention, as_scaling, attention_ending_in
from converters.targets.adreno.storage import LANES

_LONGEST_FORMULA = 16  # The score formula is unrolled for each key of a block.
_WIDEST_VALUES = 128  # Wider values are split among work items, which would each compute all scores.
_LEAST_SCALE = 2.0**-6  # A smaller one may be there to keep the products from overflowing.
_HEADS_LAST = (0, 2, 1, 3)


@primitive()
def fused_attention(
    queries: Value,
    keys: Value,
    values: Value,
    *others: Value,
    formula: Graph,
    zeroes_nan: bool,
    merges_heads: bool,
    multiply_adds: int,
) -> TensorType:
    """Computes softmax(formula(queries × keys, *others)) × values.

    With `merges_heads` the result is [batch, rows, heads × width].
    """
    *batch, rows, _ = queries.shape
    width = values.shape[-1]
    return TensorType(values.dtype, (batch[0], rows, batch[1] * width) if merges_heads else (*batch, rows, width))


@fused_attention.decomposition
def _in_three_steps(
    queries: Value,
    keys: Value,
    values: Value,
    *others: Value,
    formula: Graph,
    zeroes_nan: bool,
    merges_heads: bool,
    multiply_adds: int,
) -> Value:
    (scores,) = inline(formula, [ops.matmul(queries, keys), *others])
    weights = ops.softmax(scores, axes=[scores.rank - 1])
    heads = ops.matmul(ops.select(ops.equal(weights, weights), weights, 0) if zeroes_nan else weights, values)
    return heads.transpose(_HEADS_LAST).reshape((heads.shape[0], heads.shape[2], -1)) if merges_heads else heads


def _fits_the_kernel(op: Value, found: Attention, graph: Graph) -> bool:
    inner = {*found.score_ops, *found.weight_ops}
    is_private = all(not graph.is_output(x) and {*graph.users[x]} <= {*inner, op} for x in inner)
    is_plain = not found.guards and found.score_ops[0].dtype == op.dtype and found.values not in inner
    is_small = op.static_shape[-1] <= _WIDEST_VALUES and len(found.score_ops) <= _LONGEST_FORMULA
    return is_private and is_plain and is_small and all(x.prim is not ops.convert for x in found.weight_ops)


def _unscaled(x: Value) -> tuple[Value, float]:
    """Takes a scale that a model applies to its queries or its keys out from under their views."""
    if x.prim in (ops.reshape, ops.transpose):
        source, factor = _unscaled(x.operands[0])
        if factor != 1:
            with credited_to(x):
                return x.with_operands(source), factor
    elif (scaling := as_scaling(x)) and scaling[0].type == x.type and _LEAST_SCALE <= scaling[1] <= 1:
        absorb(x)
        return scaling
    return x, 1


def _fused(op: Value, found: Attention, new: Mapping[Value, Value]) -> Value:
    product = found.score_ops[0]
    parameters = {x: parameter(x.type) for x in (product, *found.score_inputs)}
    (queries, first), (keys, second) = _unscaled(new[found.queries]), _unscaled(new[found.keys])
    with building():
        scaled = parameters[product] * (first * second) if first * second != 1 else parameters[product]
        scores = substituted(found.score_ops[-1:], parameters | {product: scaled})[0].reshape(product.shape)
    absorb(*found.score_ops, *found.weight_ops)
    return fused_attention(
        queries,
        keys,
        *(new[x] for x in (found.values, *found.score_inputs)),
        formula=numbered_graph(parameters.values(), [scores]),
        zeroes_nan=found.zeroes_nan,
        merges_heads=False,
        multiply_adds=product.static_size * (found.queries.static_shape[-1] + op.static_shape[-1]),
    )


def fuse_attention(graph: Graph) -> Graph:
    """Fuses each attention that fits the kernel.

    %0 = matmul(%q, %k)
    %1 = softmax(%0 * 0.125 + %mask)    →    %2 = fused_attention(%q, %k, %v, 0.125, %mask, formula=a * b + c)
    %2 = matmul(%1, %v)

    The transpose that concatenates the heads is fused too.
    """

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        with suppress(Declined):
            if op.prim is ops.matmul and _fits_the_kernel(op, found := attention_ending_in(op), graph):
                return _fused(op, found, new)
        if op.prim is ops.transpose and op.attrs["perm"] == _HEADS_LAST and graph.has_one_use(op.operands[0]):
            heads = new[op.operands[0]]
            if heads.prim is fused_attention and heads.rank == 4 and heads.static_shape[-1] % LANES == 0:
                absorb(heads)
                return heads.with_operands(*heads.operands, merges_heads=True).reshape(op.shape)
        return None

    return rewrite_graph(graph, fuse) if any(op.prim is ops.softmax for op in graph.ops) else graph
