"""Turns a language model's state into inputs and outputs, and writes its attention out for the HTP.

Keys and values are float16, as [1, KV heads, positions, width]. By Qualcomm's schedule, that layout costs the vector
unit a third less than transposed keys do. The HTP returns only the new ones, and the host writes them into the cache.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from converters.ir import Graph, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, I64
from converters.manifest.language import LOGITS, PAST, PRESENT
from converters.targets.onnx.native_node import native_node, onnx_node

_MASKED = -20_000  # The HTP has no infinity, and a score is added to this.
_KINDS = "key", "value"
_LEAST_ROWS_BY_HEAD = 16  # From here on, the HTP's slices of a batch of heads cost more than all else.

Pair = tuple[Value, Value]  # Keys and values.


def is_written_by_host(op: Value) -> bool:
    return op.prim is onnx_node and op.attrs["op_type"] in ("ScatterND", "Identity")


def _by_head(x: Value) -> Value:
    """Turns [tokens, heads, width] into [1, heads, tokens, width]."""
    return x.transpose((1, 0, 2)).reshape((1, x.shape[1], x.shape[0], x.shape[2]))


def _new_pair(write: Value, new: Mapping[Value, Value]) -> Pair:
    return _by_head(new[write.operands[1]]), _by_head(new[write.operands[2]])


def _written(cache: Value, fresh: Value, position: Value, count: Value) -> Value:
    """Writes a call's tokens into a cache, in place. Its padding repeats the last token, so it stays in the cache."""
    _, heads, tokens, _ = fresh.static_shape
    rows, shape = ops.minimum(ops.iota((tokens,), 0), count - 1), (1, heads, tokens)
    places = [
        ops.full(shape, 0, I64),
        *(ops.broadcast_to(x, shape).astype(I64) for x in (ops.iota(shape, 1), rows + position)),
    ]
    fresh = fresh.astype(F16)
    fresh = (
        fresh
        if tokens == 1
        else native_node("Gather", fresh.type, native_node("Identity", fresh.type, fresh), rows, axis=2)
    )
    return native_node("ScatterND", cache.type, cache, ops.stack(places, 3), fresh)


def _added_scores(op: Value, new: Mapping[Value, Value], lengths: Sequence[int]) -> Value | None:
    """Returns the mask and the bias as [KV heads or 1, rows, keys], for keys from caches of these lengths."""
    (_, _, position, _, *extras), shared = (new[x] for x in op.operands), ops.shared_heads(op)
    (tokens, heads, _), (bias, _), rows = (
        op.operands[0].static_shape,
        ops.bias_and_sinks(extras),
        op.operands[1].static_shape[0],
    )
    own, keys = ops.iota((tokens, 1), 0), ops.iota((1, lengths[0]), 1)
    is_seen = keys < position
    if op.attrs["is_causal"]:
        own, fresh = own + position, ops.iota((1, tokens), 1) + position
        keys, is_seen = (
            ops.concat(keys, fresh, axis=1),
            ops.concat(is_seen, ops.full((1, tokens), True, is_seen.dtype), axis=1),
        )
        is_seen &= (keys <= own) & (keys > own - op.attrs["reach"])
    elif bias is None and position.is_constant and int(position.array) == lengths[0]:
        return None
    added = (
        constant(0, F32) if bias is None else ops.maximum(ops.gather(bias, keys - own + (rows - 1), axis=1), _MASKED)
    )
    added = ops.select(is_seen, added, _MASKED)
    if bias is not None:
        return added.reshape((shared, -1, sum(lengths)))
    if not op.attrs["is_causal"]:
        return added.reshape((1, 1, -1))
    return ops.broadcast_to(added, (heads // shared, tokens, sum(lengths))).reshape((1, -1, sum(lengths)))


def _attention(op: Value, new: Mapping[Value, Value], pairs: Sequence[Pair], masks: dict[Any, Value | None]) -> Value:
    """Attends over the keys of all pairs, which are never concatenated. The queries of a KV head are one matrix."""
    (tokens, heads, width), shared = op.operands[0].static_shape, ops.shared_heads(op)
    lengths, softcap = [keys.static_shape[2] for keys, _ in pairs], op.attrs["softcap"]
    queries = _by_head(new[op.operands[0]]).reshape((1, shared, -1, width)) * op.attrs["scale"]
    bias, sinks = ops.bias_and_sinks(op.operands[4:])
    kind = (
        op.operands[2],
        op.attrs["reach"],
        tokens,
        heads,
        shared,
        *lengths,
        None if bias is None else bias.array.tobytes(),
    )
    if kind not in masks:  # Layers share their masks, which the host then computes once.
        masks[kind] = _added_scores(op, new, lengths)
    added = masks[kind]
    if sinks is not None:
        sinks = ops.broadcast_to(sinks.reshape((heads, 1)), (heads, tokens)).reshape((1, shared, -1, 1))

    def attend(span: slice) -> Value:
        own = partial(ops.along, axis=1, part=span)
        scores = ops.concat(
            *(ops.matmul(own(queries), own(keys).astype(F32).transpose((0, 1, 3, 2))) for keys, _ in pairs), axis=3
        )
        scores = softcap * ops.tanh(scores / softcap) if softcap else scores
        if added is not None:
            whole = added.reshape((1, *added.shape))
            scores += whole if whole.shape[1] == 1 else own(whole)
        weights = ops.softmax(scores if sinks is None else ops.concat(scores, own(sinks), axis=3), axes=[3])
        first, *others = (
            ops.matmul(weights[..., sum(lengths[:n]) : sum(lengths[: n + 1])], own(values).astype(F32))
            for n, (_, values) in enumerate(pairs)
        )
        return sum(others, first)

    step = 1 if queries.static_shape[2] >= _LEAST_ROWS_BY_HEAD else shared
    mixed = ops.concat(*(attend(slice(first, first + step)) for first in range(0, shared, step)), axis=1)
    return mixed.reshape((heads, tokens, width)).transpose((1, 0, 2)).reshape(op.shape)


def _cache_names(state: str) -> list[str]:
    """Names a cache's keys and values as onnxruntime-genai expects them, by the layer's number."""
    return [f"{state.removeprefix('cache')}.{kind}" for kind in _KINDS]


def with_explicit_state(graph: Graph, writes: Mapping[str, Value | None], positions: int) -> Graph:
    """Returns an entry point whose KV caches hold so many positions, with all its state as inputs and outputs.

    `writes` has each state's name, and for a cache, an op of any entry point that writes it.
    """
    inputs, pairs = {name: x for name, x in graph.inputs.items() if name not in writes}, dict[Value, Pair]()
    for name, x in ((name, x) for name, x in graph.inputs.items() if name in writes):
        if (write := writes[name]) is None:
            inputs[PAST + name] = x
            continue
        tokens, heads, width = write.operands[1].static_shape
        type = TensorType(F16, (1, heads, positions if name in graph.outputs else tokens, width))
        pairs[x] = parameter(type), parameter(type)
        inputs |= zip((PAST + own for own in _cache_names(name)), pairs[x], strict=True)
    outputs, masks = dict[str, Value](), dict[Any, Value | None]()

    def write_out(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.cached_attention:
            if (cache := op.operands[1]) in pairs:
                return _attention(op, new, [pairs[cache]], masks)
            return _attention(op, new, [*filter(None, [pairs.get(cache.operands[0])]), _new_pair(cache, new)], masks)
        for name in (name for name, x in graph.outputs.items() if x is op and writes.get(name) is not None):
            fresh, past, span = _new_pair(op, new), pairs.get(op.operands[0]), [new[x] for x in op.operands[3:]]
            kept = (
                [_written(*two, *span) for two in zip(past, fresh, strict=True)]
                if past
                else [x.astype(F16) for x in fresh]
            )
            outputs.update(zip((PRESENT + own for own in _cache_names(name)), kept, strict=True))
        return None

    rewritten = rewrite_graph(graph, write_out)
    with building():
        for name, x in rewritten.outputs.items():
            if name not in writes:
                outputs[name] = x.reshape((1, 1, -1)) if name == LOGITS else x
            elif writes[name] is None:  # The host copies it last, so no graph overwrites what it still reads.
                outputs[PRESENT + name] = native_node("Identity", x.type, x)
    return Graph(inputs, outputs)
