"""Recognises softmax(queries × keys × scale + mask) × values by what it computes, however an exporter wrote it."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from converters.ir import Trait, Value, constant, ops
from converters.ir.builder import uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import substituted
from converters.ir.symbols import example_of
from converters.ir.types import is_float
from converters.passes import decline_unless
from converters.passes.fuse_normalizations import guarded_softmax
from converters.passes.quantized_lowering.sink import tightest

MASKED = -1e4  # A score this low or lower is masked. The oldest exporters use this very number.


@dataclass(frozen=True)
class Attention:
    queries: Value
    keys: Value
    values: Value
    score_ops: Sequence[Value]  # The chain from queries × keys to the softmax's operand.
    weight_ops: Sequence[Value]  # The chain from the softmax to the weights that multiply the values.
    score_inputs: Sequence[Value]  # The other operands of the score ops, such as the scale and the mask.
    zeroes_nan: bool  # NaN weights, which a fully masked row has, become 0.
    guards: Sequence[Value]  # Conditions of selects after the softmax. A weight is kept only where all hold.
    sinks: Value | None = None  # A further column of scores, whose weights are dropped.

    def mask(self) -> Value:
        """Returns the additive mask: the scores that result when queries × keys is zero."""
        product = self.score_ops[0]
        return substituted(self.score_ops[-1:], {product: ops.full(product.shape, 0, product.dtype)})[0]

    def scale_and_softcap(self) -> tuple[float, float]:
        """Returns the scale and the softcap, which is 0 if absent.

        Raises Declined unless the scores are only scaled, capped and masked.
        """
        factors = [1.0]  # A tanh starts a second factor.
        for before, op in zip(self.score_ops, self.score_ops[1:], strict=False):
            fillers = [uniform_value(x) for x in op.operands if x is not before and is_float(x.dtype)]
            is_mask = op.prim in (ops.select, ops.maximum) and all(x is not None and x <= MASKED for x in fillers)
            decline_unless(sum(x in self.score_ops for x in op.operands) == 1, "its scores are read more than once")
            if scaled := as_scaling(op):
                factors[-1] *= scaled[1]
            elif op.prim is ops.tanh and len(factors) == 1:
                factors.append(1.0)
            else:
                is_known = is_mask or op.prim in (ops.add, ops.reshape, ops.convert)
                decline_unless(is_known, f"its scores go through {op.prim}, and may only be scaled, capped and masked")
        return math.prod(factors), sum(factors[1:], 0.0)


def as_scaling(op: Value) -> tuple[Value, float] | None:
    """Returns the tensor and the factor, if the op only multiplies a tensor by a number."""
    if op.prim is ops.divide and (divisor := uniform_value(op.operands[1])):
        return op.operands[0], 1 / divisor
    pairs = (op.operands, op.operands[::-1]) if op.prim is ops.multiply else ()
    return next(((x, factor) for x, other in pairs if (factor := uniform_value(other)) is not None), None)


def over_scores(x: Value, op: Value, scores: Value) -> Value:
    """Gives an operand of an op between the two products the scores' axes. The op may see those reshaped."""
    if x.size == 1 or op.shape == scores.shape:
        return x.reshape((1,) * (scores.rank - x.rank) + x.shape[-scores.rank :])
    whole = ops.broadcast_to(x, op.shape).reshape(scores.shape)
    return constant(tightest(whole.array)) if whole.is_constant else whole


def _around_sinks(weights: Value) -> tuple[Value, Value, list[Value]] | None:
    """Matches `softmax(concat(scores, sinks))[…, :-1]`. Returns the scores, the sinks, and the ops from there on."""
    if weights.prim is not ops.slice_ or any(weights.attrs["starts"]) or {*weights.attrs["strides"]} != {1}:
        return None
    (softmax,), last = weights.operands, weights.rank - 1
    if softmax.prim is not ops.softmax or softmax.attrs["axes"] != (last,):
        return None
    chain, (joined,) = [softmax, weights], softmax.operands
    if joined.prim is ops.subtract and joined.operands[1].shape[-1] == 1:  # Shifting a row changes no weight.
        chain, joined = [joined, *chain], joined.operands[0]
    if joined.prim is not ops.concat or joined.attrs["axis"] != last or len(joined.operands) != 2:
        return None
    scores, sinks = joined.operands
    is_one_column = sinks.shape[-1] == 1 and [*map(example_of, scores.shape)] == [*map(example_of, weights.shape)]
    return (scores, sinks, [joined, *chain]) if is_one_column else None


def attention_ending_in(mix: Value, varying: Container[Value] | None = None, takes_sinks: bool = False) -> Attention:
    """Describes the attention whose last matmul is `mix`, or raises Declined. `varying` narrows the search for Q·Kᵀ."""
    weights, values = mix.operands
    x, weight_ops, guards, zeroes_nan = weights, list[Value](), list[Value](), False
    while x.prim is not ops.softmax and not (takes_sinks and _around_sinks(x)):
        decline_unless(x.prim in (ops.reshape, ops.convert, ops.select), "its attention weights are not a softmax")
        if (softmax := guarded_softmax(x)) is not None:
            weight_ops[:0], x, zeroes_nan = [x.operands[0].operands[0], x.operands[0], x], softmax, True
        elif x.prim is ops.select:
            weight_ops[:0], x, guards = [x], x.operands[1], [*guards, x.operands[0]]
        else:
            weight_ops[:0], x = [x], x.operands[0]
    scores, sinks, softmax_ops = _around_sinks(x) or (x.operands[0], None, [x])
    is_over_last = sinks is not None or x.attrs["axes"] == (x.rank - 1,)
    is_over_keys = is_over_last and example_of(x.shape[-1]) == example_of(weights.shape[-1])
    decline_unless(is_over_keys, "its softmax is not over the keys")

    def keeps_places(op: Value) -> bool:
        is_in_place = Trait.ELEMENTWISE in op.prim.traits or op.prim is ops.reshape
        return is_in_place and example_of(op.size) == example_of(x.size) and (varying is None or op in varying)

    reached = in_order([scores], stop=lambda op: not keeps_places(op))
    products = [op for op in reached if op.prim is ops.matmul and op.shape == weights.shape]
    score_ops = [op for op in products if op.dtype == weights.dtype] or products
    decline_unless(len(score_ops) == 1, "its scores are not one product of queries and keys, with the values' heads")
    for op in reached:
        score_ops += [op] if keeps_places(op) and any(operand in score_ops for operand in op.operands) else []
    inputs = dict.fromkeys(operand for op in score_ops[1:] for operand in op.operands if operand not in score_ops)
    queries, keys = score_ops[0].operands
    return Attention(
        queries, keys, values, score_ops, [*softmax_ops, *weight_ops], list(inputs), zeroes_nan, guards, sinks
    )
