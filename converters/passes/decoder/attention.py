"""Turns attention over a KV cache that is passed in and out into attention over state.

    %keys = concat(%past_keys, %new_keys)
    %values = concat(%past_values, %new_values)    →    %cache = write_cache(%cache, %new_keys, %new_values, …)
    softmax(%queries × %keys + %mask) × %values         cached_attention(%queries, %cache, …)

The mask is not matched but evaluated, at both ends of the context and in its middle.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError
from converters.ir import Graph, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import example_of
from converters.ir.types import F32, I32, rounded_up
from converters.passes import Declined, decline_unless
from converters.passes.attention import MASKED, Attention, as_scaling, attention_ending_in
from converters.passes.decoder.lengths import Lengths, affected_by_inputs
from converters.passes.legalize import blame

WITHOUT_LLM = 'Without "llm" it converts as it is, with its cache as inputs and outputs.'
_CACHE_ROWS = 32  # Hexagon keeps this many positions side by side.
_VIEWS = (ops.reshape, ops.transpose, ops.broadcast, ops.convert)
_HEADS_LAST = (0, 2, 1, 3)


def _path_from_cache(x: Value, caches: Container[Value]) -> tuple[list[Value], float]:
    """Returns the ops from a concat onto a KV cache up to `x`, and their scale. No ops if `x` is no view of a cache."""
    path, factor = [x], 1.0
    while not (x.prim is ops.concat and x.operands[0] in caches):
        if (step := (x.operands[0], 1.0) if x.prim in _VIEWS else as_scaling(x)) is None:
            return [], 1.0
        x, factor = step[0], factor * step[1]
        path.insert(0, x)
    return path, factor


def _require_grouped_heads(path: Sequence[Value], is_transposed: bool) -> None:
    """Checks the layout of grouped-query attention, by following an example's elements through the views."""
    joined = path[0]
    decline_unless(len(joined.operands) == 2 and joined.attrs["axis"] == 2, "its KV cache does not grow along axis 2")
    _, heads, length, width = map(example_of, joined.shape)
    moved = places = np.arange(heads * length * width).reshape(1, heads, length, width)
    for op in path[1:]:
        shape = tuple(map(example_of, op.shape))
        if op.prim is ops.transpose:
            moved = moved.transpose(op.attrs["perm"])
        else:
            moved = moved.reshape(shape) if op.prim is ops.reshape else np.broadcast_to(moved, shape)
    moved = moved.swapaxes(-1, -2) if is_transposed else moved
    wanted = np.repeat(places[0], moved.size // places.size, axis=0)
    is_grouped = moved.shape[-2:] == (length, width) and np.array_equal(moved.reshape(wanted.shape), wanted)
    decline_unless(is_grouped, "the query heads of one KV head must be contiguous")


class _CacheReaders:
    def __init__(self, graph: Graph, caches: Container[Value], lengths: Lengths) -> None:
        self._caches, self._lengths = caches, lengths
        self._affected = affected_by_inputs(graph.outputs.values())
        self._windows: dict[Value, int] = {}  # Layers share their mask, so each is evaluated once.
        context, several = lengths.context, min(lengths.chunk, lengths.context, 3)
        self._probes = (context - 1, 1), (0, several), ((context - several) // 2, several)  # Past and new tokens.

    def describe(self, mix: Value) -> tuple[Attention, dict[str, Any]] | None:
        """Returns the attention, with the cache's two concats as keys and values, and `cached_attention`'s attributes.

        None if the matmul does not read cached values. Raises Declined.
        """
        values, value_scale = _path_from_cache(mix.operands[1], self._caches)
        if not values or mix.shape[-1] != values[0].shape[3]:
            return None
        found, lengths = attention_ending_in(mix, self._affected), self._lengths
        keys, key_scale = _path_from_cache(found.keys, self._caches)
        decline_unless(keys, "its values come straight from the KV cache, but its keys do not")
        decline_unless(keys[0].type == values[0].type and value_scale == 1, "its keys and values differ in shape")
        has_all_keys = example_of(found.keys.shape[-1]) == example_of(lengths.past + lengths.tokens)
        decline_unless(has_all_keys, "its softmax is not over exactly the past and the new tokens")
        is_fixed = self._affected.isdisjoint([*found.score_inputs, *found.guards])
        decline_unless(is_fixed, "its mask or its score bias depends on the tokens, not only on their positions")
        is_idle = all(lengths.value_at(guard, *probe).all() for guard in found.guards for probe in self._probes)
        decline_unless(is_idle, "its attention weights are changed after the softmax")
        _require_grouped_heads(keys, is_transposed=True)
        _require_grouped_heads(values, is_transposed=False)
        (scale, softcap), mask = found.scale_and_softcap(), found.mask()
        self._windows[mask] = reach = self._windows.get(mask) or self._sliding_window(mask)
        attributes = {"scale": scale * key_scale, "softcap": softcap, "reach": reach}
        return replace(found, keys=keys[0], values=values[0]), attributes

    def _sliding_window(self, mask: Value) -> int:
        window = 0
        for past, tokens in self._probes:
            added = self._lengths.value_at(mask, past, tokens).reshape(-1, tokens, past + tokens)
            is_seen = added == 0
            decline_unless((is_seen | (added <= MASKED)).all(), "its scores get a bias by position, as with ALiBi")
            window = window or int(is_seen[0, -1].sum())
            distance = past + np.arange(tokens)[:, None] - np.arange(past + tokens)
            is_causal = window and (is_seen == ((distance >= 0) & (distance < window))).all()
            decline_unless(is_causal, "its mask is not causal, with or without a sliding window")
        return window


def _by_token(heads: Value, lengths: Lengths, width: int) -> Value:
    by_head = heads.reshape((1, -1, lengths.tokens, width))
    return by_head.transpose(_HEADS_LAST).reshape((lengths.tokens, -1, width)).astype(F32)


def with_caches_as_state(
    graph: Graph, outputs: Sequence[str], past: Container[Value], lengths: Lengths
) -> tuple[Graph, list[str]]:
    """Returns the graph without its `past` inputs, and the names of its state. Raises ConversionError."""
    readers, found, refusals = _CacheReaders(graph, past, lengths), {}, list[Diagnostic]()
    graph = Graph(graph.inputs, {name: graph.outputs[name] for name in outputs})
    with building():
        for op in (op for op in graph.ops if op.prim is ops.matmul):
            try:
                found[op] = readers.describe(op)
            except Declined as reason:
                blame(op, NodeError(str(reason), WITHOUT_LLM, Code.NOT_A_DECODER), refusals)
    if refusals:
        raise ConversionError(*refusals)
    written: dict[tuple[Value, Value], Value] = {}  # Layers may share a cache.

    def use_state(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if (described := found.get(op)) is None:
            return None
        attention, attributes = described
        absorb(*attention.score_ops, *attention.weight_ops)
        _, heads, _, width = map(example_of, attention.keys.shape)
        span, pair = (constant(lengths.past, I32), constant(lengths.tokens, I32)), (attention.keys, attention.values)
        if pair not in written:
            cache = parameter(TensorType(F32, (rounded_up(lengths.context, _CACHE_ROWS), 2 * heads * width)))
            keys, values = (_by_token(new[joined.operands[1]], lengths, width) for joined in pair)
            written[pair] = ops.write_cache(cache, keys, values, *span)
        mixed = ops.cached_attention(
            _by_token(new[attention.queries], lengths, width), written[pair], *span, **attributes
        )
        return mixed.astype(op.dtype).reshape((1, lengths.tokens, -1, width)).transpose(_HEADS_LAST).reshape(op.shape)

    rewritten = rewrite_graph(graph, use_state)
    for op in (op for op in rewritten.ops if any(x in past for x in op.operands)):
        blame(op, NodeError("it reads the KV cache outside attention", WITHOUT_LLM, Code.NOT_A_DECODER), refusals)
    if refusals:
        raise ConversionError(*refusals)
    state = {f"cache{number}": x for number, x in enumerate(written.values())}
    inputs = {name: x for name, x in graph.inputs.items() if x not in past}
    caches = {name: x.operands[0] for name, x in state.items()}
    return Graph(inputs | caches, {**rewritten.outputs, **state}), list(state)
