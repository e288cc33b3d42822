"""Makes attention one op, whose scores never reach memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from converters.ir import Graph, TensorType, Trait, Value, ops, parameter
from converters.ir.builder import building, primitive
from converters.ir.graph import in_order
from converters.ir.regions import numbered_graph
from converters.ir.rewrite import absorb, inline, rewrite_graph, substituted
from converters.ir.types import is_float
from converters.passes.fuse_normalizations import guarded_softmax
from converters.targets.adreno.storage import LANES

_LONGEST_FORMULA = 16  # It is written out for each key of a block.
_WIDEST_VALUES = 128  # Wider ones are shared among work items that would each compute all the scores.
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
    """softmax(formula(queries × keys, *others)) × values. With `merges_heads` it is [batch, rows, heads × width]."""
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


@dataclass(frozen=True)
class _Attention:
    product: Value  # Of queries and keys.
    chain: Sequence[Value]  # From there to the scores.
    scores: Value
    inner: Sequence[Value]  # All that the fused op replaces.
    zeroes_nan: bool


def _keeps_places(op: Value) -> bool:
    return Trait.ELEMENTWISE in op.prim.traits or op.prim is ops.reshape


def _without_reshapes(x: Value) -> Value:
    return x.operands[0] if x.prim is ops.reshape and x.operands[0].shape[-1:] == x.shape[-1:] else x


def _attention_ending_in(op: Value, graph: Graph) -> _Attention | None:
    if op.prim is not ops.matmul or not is_float(op.dtype) or op.static_shape[-1] > _WIDEST_VALUES:
        return None
    weights = _without_reshapes(op.operands[0])
    softmax = weights if (guarded := guarded_softmax(weights)) is None else guarded
    if softmax.prim is not ops.softmax or softmax.attrs["axes"] != (softmax.rank - 1,):
        return None
    scores = softmax.operands[0]
    ends = in_order([scores], stop=lambda x: not _keeps_places(x) or x.size != scores.size)
    products = [x for x in ends if x.prim is ops.matmul and x.type == op.operands[0].type]
    if len(products) != 1:
        return None
    computed = products.copy()
    for x in ends:
        if _keeps_places(x) and x.size == scores.size and any(operand in computed for operand in x.operands):
            computed.append(x)
    after = [x for x in in_order([op.operands[0]], stop=lambda x: x is softmax) if not x.is_constant]
    inner = [*computed, *after]
    is_private = all(not graph.is_output(x) and {*graph.users[x]} <= {*inner, op} for x in inner)
    if not is_private or op.operands[1] in inner or len(computed) > _LONGEST_FORMULA:
        return None
    return _Attention(products[0], computed[1:], scores, inner, zeroes_nan=softmax is not weights)


def _fused(op: Value, found: _Attention, new: Mapping[Value, Value]) -> Value:
    product, computed = found.product, {found.product, *found.chain}
    others = list(dict.fromkeys(x for part in found.chain for x in part.operands if x not in computed))
    parameters = {x: parameter(x.type) for x in (product, *others)}
    with building():
        scores = substituted([found.scores], parameters)[0].reshape(product.shape)
    absorb(*found.inner)
    return fused_attention(
        *(new[x] for x in (*product.operands, op.operands[1], *others)),
        formula=numbered_graph(parameters.values(), [scores]),
        zeroes_nan=found.zeroes_nan,
        merges_heads=False,
        multiply_adds=product.static_size * (product.operands[0].static_shape[-1] + op.static_shape[-1]),
    )


def fuse_attention(graph: Graph) -> Graph:
    """Before and after:

    %0 = matmul(%q, %k)
    %1 = softmax(%0 * 0.125 + %mask)    →    %2 = fused_attention(%q, %k, %v, 0.125, %mask, formula=a * b + c)
    %2 = matmul(%1, %v)

    It also takes in the transpose that puts the heads side by side.
    """

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if found := _attention_ending_in(op, graph):
            return _fused(op, found, new)
        if op.prim is ops.transpose and op.attrs["perm"] == _HEADS_LAST and graph.has_one_use(op.operands[0]):
            heads = new[op.operands[0]]
            if heads.prim is fused_attention and heads.rank == 4 and heads.static_shape[-1] % LANES == 0:
                absorb(heads)
                return heads.with_operands(*heads.operands, merges_heads=True).reshape(op.shape)
        return None

    return rewrite_graph(graph, fuse) if any(op.prim is ops.softmax for op in graph.ops) else graph
