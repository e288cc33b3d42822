"""Turns attention over a KV cache that is passed in and out into attention over state.

    %keys = concat(%past_keys, %new_keys)
    %values = concat(%past_values, %new_values)    →    %cache = write_cache(%cache, %new_keys, %new_values, …)
    softmax(%queries × %keys + %mask) × %values         cached_attention(%queries, %cache, …)

Cross-attention reads a cache in the same way, which the encoder's results fill. So does an encoder's own attention if
its length is open, so that its work follows the real length.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError
from converters.ir import Array, Graph, TensorType, Value, constant, ops, parameter
from converters.ir.builder import building
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.symbols import Dim, example_of, is_symbolic, static
from converters.ir.types import F16, F32, I32
from converters.passes import Declined, decline_unless
from converters.passes.attention import Attention, as_scaling, attention_ending_in
from converters.passes.decoder.lengths import Lengths, affected_by_inputs, cache_rows_for
from converters.passes.decoder.masks import Mask, causal_mask, open_mask
from converters.passes.legalize import blame

WITHOUT_LLM = 'Without "llm" it converts as it is, with its cache as inputs and outputs.'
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


@dataclass(frozen=True)
class Reader:
    """An attention that is to read a cache."""

    attention: Attention
    keys: Value  # The new ones, as [1, heads, tokens, width].
    values: Value
    rows: int  # Of the cache.
    past: Dim | None  # The position of the first new key. None if the attention is not causal, and has no past.
    scale: float
    softcap: float
    mask: Mask
    sinks: Array | None = None


def _as_heads(transposed_keys: Value, values: Value) -> tuple[Value, Value]:
    shape, rank = (1, -1, *values.shape[-2:]), values.rank
    return ops.move_axis(transposed_keys, rank - 1, rank - 2).reshape(shape), values.reshape(shape)


class CacheReaders:
    def __init__(self, graph: Graph, lengths: Lengths) -> None:
        self._lengths, self._affected = lengths, affected_by_inputs(graph.outputs.values())
        self._masks: dict[Value, Mask] = {}  # Layers share their mask, so each is evaluated once.

    def _attention(self, mix: Value, takes_sinks: bool) -> Attention:
        found, lengths = attention_ending_in(mix, self._affected, takes_sinks), self._lengths
        is_fixed = self._affected.isdisjoint([*found.score_inputs, *found.guards, found.sinks])
        decline_unless(is_fixed, "its mask or its score bias depends on the tokens, not only on their positions")
        is_idle = all(lengths.value_at(guard, *probe).all() for guard in found.guards for probe in lengths.probes)
        decline_unless(is_idle, "its attention weights are changed after the softmax")
        return found

    def _mask(self, found: Attention, describe: Callable[[Value], Mask]) -> Mask:
        if (mask := found.mask()) not in self._masks:
            self._masks[mask] = describe(mask)
        described = self._masks[mask]
        decline_unless(described.bias is None or not found.scale_and_softcap()[1], "it has a bias and a softcap")
        decline_unless(found.sinks is None or not described.is_offset, "its mask shifts its scores against its sinks")
        return described

    def _sinks(self, column: Value) -> Array:
        first, *others = (self._lengths.value_at(column, *x).reshape(-1, x[1]) for x in self._lengths.probes)
        decline_unless(all((x == first).all() for x in others), "its sinks differ from token to token")
        return first.reshape(-1).astype(F32)

    def over_past(self, mix: Value, caches: Container[Value]) -> Reader | None:
        """Describes attention over a KV cache. None if the matmul does not read cached values. Raises Declined."""
        values, value_scale = _path_from_cache(mix.operands[1], caches)
        if not values or mix.shape[-1] != values[0].shape[3]:
            return None
        found, lengths = self._attention(mix, takes_sinks=True), self._lengths
        keys, key_scale = _path_from_cache(found.keys, caches)
        decline_unless(keys, "its values come straight from the KV cache, but its keys do not")
        decline_unless(keys[0].type == values[0].type and value_scale == 1, "its keys and values differ in shape")
        has_all_keys = example_of(found.keys.shape[-1]) == example_of(lengths.past + lengths.tokens)
        decline_unless(has_all_keys, "its softmax is not over exactly the past and the new tokens")
        _require_grouped_heads(keys, is_transposed=True)
        _require_grouped_heads(values, is_transposed=False)
        (scale, softcap), mask = found.scale_and_softcap(), self._mask(found, partial(causal_mask, lengths=lengths))
        new = keys[0].operands[1], values[0].operands[1]
        sinks = None if found.sinks is None else self._sinks(found.sinks)
        return Reader(found, *new, lengths.cache_rows, lengths.past, scale * key_scale, softcap, mask, sinks)

    def over_source(self, mix: Value, is_across: bool) -> Reader:
        """Describes attention over all that an encoder took, from the decoder if `is_across`. Raises Declined."""
        found, lengths = self._attention(mix, takes_sinks=False), self._lengths
        *batch, length, width = found.values.shape
        is_alike = found.keys.shape == (*batch, width, length) and found.queries.shape[:-2] == tuple(batch)
        is_sized = not is_symbolic([*batch, width]) and (length == lengths.source or isinstance(length, int))
        is_by_token = found.queries.shape[-2] == (lengths.tokens if is_across else length)
        decline_unless(is_alike and is_sized and is_by_token, "its queries, keys and values differ in shape")
        most = length if isinstance(length, int) else lengths.longest_source
        rows = cache_rows_for(most)
        mask = self._mask(found, partial(open_mask, lengths=lengths, keys=most, rows=rows, is_across=is_across))
        return Reader(found, *_as_heads(found.keys, found.values), rows, None, *found.scale_and_softcap(), mask)


def _by_token(heads: Value, tokens: Dim, width: Dim) -> Value:
    return heads.reshape((1, -1, tokens, width)).transpose(_HEADS_LAST).reshape((tokens, -1, width)).astype(F32)


def empty_cache(reader: Reader) -> TensorType:
    _, heads, _, width = reader.keys.shape
    return TensorType(F32, (reader.rows, 2 * heads * width))


def written_cache(cache: Value, reader: Reader, keys: Value, values: Value) -> Value:
    *_, tokens, width = keys.shape
    span = constant(0 if reader.past is None else reader.past, I32), constant(tokens, I32)
    return ops.write_cache(cache, _by_token(keys, tokens, width), _by_token(values, tokens, width), *span)


def attended(mix: Value, reader: Reader, queries: Value, tokens: Dim, cache: Value) -> Value:
    """Returns what replaces the attention's last matmul."""
    absorb(*reader.attention.score_ops, *reader.attention.weight_ops)
    *_, keys, width = reader.keys.shape
    queries, bias = _by_token(queries, tokens, width), reader.mask.bias
    heads = static(queries.shape[1])
    extras = [] if bias is None else [constant(np.ascontiguousarray(np.broadcast_to(bias, (heads, bias.shape[1]))))]
    extras += [] if reader.sinks is None else [constant(np.broadcast_to(reader.sinks, heads))]
    mixed = ops.cached_attention(
        queries,
        cache,
        constant(keys if reader.past is None else reader.past, I32),
        constant(tokens, I32),
        *extras,
        scale=reader.scale,
        reach=reader.mask.reach,
        softcap=reader.softcap,
        is_causal=reader.past is not None,
    )
    return mixed.astype(mix.dtype).reshape((1, tokens, -1, width)).transpose(_HEADS_LAST).reshape(mix.shape)


def readers_of_past(graph: Graph, past: Container[Value], lengths: Lengths) -> dict[Value, Reader]:
    """Finds each attention over the KV cache, by its last matmul. Raises ConversionError."""
    readers, found, refusals = CacheReaders(graph, lengths), {}, list[Diagnostic]()
    with building():
        for op in (op for op in graph.ops if op.prim is ops.matmul):
            try:
                if reader := readers.over_past(op, past):
                    found[op] = reader
            except Declined as reason:
                blame(op, NodeError(str(reason), WITHOUT_LLM, Code.NOT_A_DECODER), refusals)
    if refusals:
        raise ConversionError(*refusals)
    return found


def with_caches_as_state(graph: Graph, past: Container[Value], lengths: Lengths) -> tuple[Graph, list[str]]:
    """Returns the graph without its `past` inputs, and the names of its state. Raises ConversionError."""
    found, refusals = readers_of_past(graph, past, lengths), list[Diagnostic]()
    written: dict[tuple[Value, Value], Value] = {}  # Layers may share a cache.

    def use_state(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if (reader := found.get(op)) is None:
            return None
        if (pair := (reader.keys, reader.values)) not in written:
            written[pair] = written_cache(parameter(empty_cache(reader)), reader, *(new[x] for x in pair))
        return attended(op, reader, new[reader.attention.queries], lengths.tokens, written[pair])

    rewritten = rewrite_graph(graph, use_state)
    for op in (op for op in rewritten.ops if any(x in past for x in op.operands)):
        blame(op, NodeError("it reads the KV cache outside attention", WITHOUT_LLM, Code.NOT_A_DECODER), refusals)
    if refusals:
        raise ConversionError(*refusals)
    state = {f"cache{number}": x for number, x in enumerate(written.values())}
    inputs = {name: x for name, x in graph.inputs.items() if x not in past}
    caches = {name: x.operands[0] for name, x in state.items()}
    return Graph(inputs | caches, {**rewritten.outputs, **state}), list(state)


def attend_through_caches(
    graph: Graph, lengths: Lengths, by_tokens: Container[Value], is_static_too: bool = False
) -> Graph:
    """Puts the keys and values of attention over an encoder's input into caches. Any other form stays as it is.

    `by_tokens` has the values of the decoder. An encoder's own attention at a fixed length is taken if `is_static_too`.
    """
    readers = CacheReaders(graph, lengths)

    def use_cache(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is not ops.matmul or op.rank < 3 or op.operands[1] in by_tokens or op.dtype not in (F16, F32):
            return None
        if not (op in by_tokens or is_static_too or is_symbolic(op.shape)):
            return None
        with suppress(Declined):
            reader = readers.over_source(op, is_across=op in by_tokens)
            found = reader.attention
            decline_unless(found.keys not in by_tokens, "its keys depend on the tokens")
            keys, values = _as_heads(new[found.keys], new[found.values])
            cache = written_cache(ops.full(empty_cache(reader).shape, 0, F32), reader, keys, values)
            return attended(op, reader, new[found.queries], found.queries.shape[-2], cache)
        return None

    return rewrite_graph(graph, use_cache)


def attend_only_through_caches(graph: Graph) -> Graph:
    """Does the same at fixed lengths in a language model's entry point, for a target with no other quick attention."""
    has_caches = any(op.prim is ops.write_cache for op in graph.ops)
    return attend_through_caches(graph, Lengths(1, 1, 1), (), is_static_too=True) if has_caches else graph
