"""Fits loops and conditionals to TOSA's limits on tensor count and rank, by packing tensors of one type together."""

from collections.abc import Sequence

from converters.ir import DType, Graph, Value, ops
from converters.ir.rewrite import inline_region
from converters.targets.tosa.legality import LEGALITY


def _dtypes(values: Sequence[Value]) -> list[DType]:
    return list(dict.fromkeys(x.dtype for x in values))


def _packed(values: Sequence[Value]) -> list[Value]:
    return [ops.concat(*(x.reshape((-1,)) for x in values if x.dtype == dtype), axis=0) for dtype in _dtypes(values)]


def _unpacked(packs: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    by_dtype = dict(zip(_dtypes(like), packs, strict=True))
    starts, values = dict.fromkeys(by_dtype, 0), []
    for x in like:
        start, starts[x.dtype] = starts[x.dtype], starts[x.dtype] + x.static_size
        values.append(by_dtype[x.dtype][start : start + x.size].reshape(x.shape))
    return values


@LEGALITY.rule(ops.while_)
def _loop_over_packs(op: Value) -> Value:
    condition, body = op.regions
    state, captures = ops.state_and_captures(op.operands, body)
    captured = _packed(captures)

    def run(region: Graph, now: Sequence[Value]) -> list[Value]:
        return inline_region(region, [*_unpacked(now, state), *_unpacked(captured, captures)])

    last = ops.while_loop(_packed(state), lambda now: run(condition, now)[0], lambda now: _packed(run(body, now)))
    return ops.tuple_(*_unpacked(last, state))


@LEGALITY.rule(ops.if_)
def _conditional_over_packs(op: Value) -> Value:
    (condition, *captures), (then, otherwise) = op.operands, op.regions
    captured = _packed(captures)

    def run(region: Graph) -> list[Value]:
        return _packed(inline_region(region, _unpacked(captured, captures)))

    packs = ops.conditional(condition, lambda: run(then), lambda: run(otherwise))
    return ops.tuple_(*_unpacked(packs, list(then.outputs.values())))
