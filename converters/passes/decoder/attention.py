"""Finds attention over a cache by what it computes, however an exporter wrote it.

    %keys = concat(%past_keys, %new_keys)
    %values = concat(%past_values, %new_values)    →    %cache = write_cache(%cache, %new_keys, %new_values, …)
    softmax(%queries × %keys + %mask) × %values         cached_attention(%queries, %cache, …)

The mask is not matched but evaluated, at both ends of the context and in its middle.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from converters.diagnostics import Code, ConversionError, Diagnostic, NodeError
from converters.ir import Graph, TensorType, Trait, Value, constant, ops, parameter
from converters.ir.builder import building, uniform_value
from converters.ir.graph import in_order
from converters.ir.rewrite import absorb, rewrite_graph, substituted
from converters.ir.symbols import example_of
from converters.ir.types import F32, I32, is_float, rounded_up
from converters.passes.decoder.lengths import Lengths, affected_by_inputs
from converters.passes.fuse_normalizations import guarded_softmax
from converters.passes.legalize import blame

WITHOUT_LLM = 'Without "llm" it converts as it is, with its cache as inputs and outputs.'
_MASKED = -1e4  # Or less. The oldest exporters use this very number.
_CACHE_ROWS = 32  # Hexagon keeps so many positions side by side.
_VIEWS = (ops.reshape, ops.transpose, ops.broadcast, ops.convert)
_HEADS_LAST = (0, 2, 1, 3)


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NodeError(reason, WITHOUT_LLM, Code.NOT_A_DECODER)


@dataclass(frozen=True)
class _Attention:
    queries: Value
    keys: Value  # The past ones joined with the new ones.
    values: Value
    scale: float
    softcap: float
    window: int
    replaced: Sequence[Value]


def _scaled(op: Value) -> tuple[Value, float] | None:
    """If the op only multiplies a tensor by a number: those two."""
    if op.prim is ops.divide and (divisor := uniform_value(op.operands[1])):
        return op.operands[0], 1 / divisor
    for x, other in (op.operands, op.operands[::-1]) if op.prim is ops.multiply else ():
        if (factor := uniform_value(other)) is not None:
            return x, factor
    return None


def _way_from_cache(x: Value, caches: Container[Value]) -> tuple[list[Value], float] | None:
    """The ops from a concat onto a cache up to `x`, and what they multiply by. None if `x` is no view of one."""
    way, factor = [x], 1.0
    while not (x.prim is ops.concat and x.operands[0] in caches):
        if (step := (x.operands[0], 1.0) if x.prim in _VIEWS else _scaled(x)) is None:
            return None
        x, factor = step[0], factor * step[1]
        way.insert(0, x)
    return way, factor


def _require_grouped_heads(way: Sequence[Value], is_transposed: bool) -> None:
    """Follows the elements of an example through the views."""
    joined = way[0]
    _require(len(joined.operands) == 2 and joined.attrs["axis"] == 2, "its cache does not grow along axis 2")
    _, heads, length, width = map(example_of, joined.shape)
    moved = places = np.arange(heads * length * width).reshape(1, heads, length, width)
    for op in way[1:]:
        shape = tuple(map(example_of, op.shape))
        if op.prim is ops.transpose:
            moved = moved.transpose(op.attrs["perm"])
        else:
            moved = moved.reshape(shape) if op.prim is ops.reshape else np.broadcast_to(moved, shape)
    moved = moved.swapaxes(-1, -2) if is_transposed else moved
    wanted = np.repeat(places[0], moved.size // places.size, axis=0)
    is_grouped = moved.shape[-2:] == (length, width) and np.array_equal(moved.reshape(wanted.shape), wanted)
    _require(is_grouped, "the heads that share a head of the cache are no neighbours")


def _is_masking(x: Value) -> bool:
    return (number := uniform_value(x)) is not None and number <= _MASKED


class _Finder:
    def __init__(self, graph: Graph, caches: Container[Value], lengths: Lengths) -> None:
        self._caches, self._lengths = caches, lengths
        self._affected = affected_by_inputs(graph.outputs.values())
        self._windows: dict[Value, int] = {}  # By mask, which layers share.

    def _probes(self) -> Iterator[tuple[int, int]]:
        """Numbers of past tokens and of new ones."""
        context = self._lengths.context
        several = min(self._lengths.chunk, context, 3)
        yield from ((context - 1, 1), (0, several), ((context - several) // 2, several))

    def attention_ending_in(self, mix: Value) -> _Attention | None:
        """None if the product does not read values of the cache. Raises NodeError."""
        if (values := _way_from_cache(mix.operands[1], self._caches)) is None or mix.shape[-1] != values[0][0].shape[3]:
            return None
        softmax = self._softmax_behind(mix.operands[0])
        product, chain = self._scores_from_product(softmax.operands[0])
        keys = _way_from_cache(product.operands[1], self._caches)
        _require(keys, "its values come from the cache, but its keys are changed after it, or come from elsewhere")
        assert keys
        _require(keys[0][0].type == values[0][0].type and values[1] == 1, "its keys and its values differ in shape")
        _require(product.shape == mix.operands[0].shape, "its keys and its values have other groups of heads")
        _require_grouped_heads(keys[0], is_transposed=True)
        _require_grouped_heads(values[0], is_transposed=False)
        scale, softcap = self._scale_and_cap(product, chain)
        window = self._window(product, softmax.operands[0])
        replaced = [product, *chain, softmax]
        return _Attention(product.operands[0], keys[0][0], values[0][0], scale * keys[1], softcap, window, replaced)

    def _softmax_behind(self, weights: Value) -> Value:
        while weights.prim is not ops.softmax:
            if weights.prim in (ops.reshape, ops.convert):
                weights = weights.operands[0]
            elif (guarded := guarded_softmax(weights)) is not None:
                weights = guarded
            else:  # A guard for tokens that see nothing, of which a decoder has none.
                is_guard = weights.prim is ops.select and (holds := weights.operands[0]) not in self._affected
                is_idle = is_guard and all(self._lengths.value_at(holds, *call).all() for call in self._probes())
                _require(is_idle, "it mixes the cache's values by weights that are no plain softmax")
                weights = weights.operands[1]
        is_over_keys = weights.attrs["axes"] == (weights.rank - 1,)
        has_all_keys = example_of(weights.shape[-1]) == example_of(self._lengths.past + self._lengths.tokens)
        _require(is_over_keys and has_all_keys, "its softmax is not over just the past tokens and the new ones")
        return weights

    def _scores_from_product(self, scores: Value) -> tuple[Value, list[Value]]:
        chain: list[Value] = []
        while scores.prim is not ops.matmul:
            varying = [x for x in scores.operands if x in self._affected]
            keeps_places = scores.prim is ops.reshape or Trait.ELEMENTWISE in scores.prim.traits
            _require(keeps_places and len(varying) == 1, "its scores are more than queries times keys, and a mask")
            chain.insert(0, scores)
            scores = varying[0]
        return scores, chain

    def _scale_and_cap(self, product: Value, chain: Sequence[Value]) -> tuple[float, float]:
        factors = [1.0]  # Before a tanh, and after it.
        for before, op in zip([product, *chain], chain, strict=False):
            others = [x for x in op.operands if x is not before and is_float(x.dtype)]
            if scaled := _scaled(op):
                factors[-1] *= scaled[1]
            elif op.prim is ops.tanh and len(factors) == 1:
                factors.append(1.0)
            else:
                is_mask = op.prim in (ops.select, ops.maximum) and all(map(_is_masking, others))
                is_known = is_mask or op.prim in (ops.add, ops.reshape, ops.convert)
                _require(is_known, f"its scores go through {op.prim}, and may only be scaled, capped and masked")
        return float(np.prod(factors)), factors[1] if len(factors) > 1 else 0.0

    def _window(self, product: Value, scores: Value) -> int:
        (mask,) = substituted([scores], {product: ops.full(product.shape, 0, product.dtype)})
        if mask not in self._windows:
            self._windows[mask] = self._window_of_mask(mask)
        return self._windows[mask]

    def _window_of_mask(self, mask: Value) -> int:
        window = 0
        for past, tokens in self._probes():
            added = self._lengths.value_at(mask, past, tokens).reshape(-1, tokens, past + tokens)
            is_seen = added == 0
            _require((is_seen | (added <= _MASKED)).all(), "its scores get a bias by position, as with ALiBi")
            window = window or int(is_seen[0, -1].sum())
            distance = past + np.arange(tokens)[:, None] - np.arange(past + tokens)
            is_causal = window and (is_seen == ((distance >= 0) & (distance < window))).all()
            _require(is_causal, "its mask is not causal, with or without a sliding window")
        return window


def _by_token(heads: Value, lengths: Lengths, width: int) -> Value:
    by_head = heads.reshape((1, -1, lengths.tokens, width))
    return by_head.transpose(_HEADS_LAST).reshape((lengths.tokens, -1, width)).astype(F32)


def with_caches_as_state(
    graph: Graph, outputs: Sequence[str], past: Container[Value], lengths: Lengths
) -> tuple[Graph, list[str]]:
    """Gives the graph without its `past` inputs, and the names of its state. Raises ConversionError."""
    finder, found, refusals = _Finder(graph, past, lengths), dict[Value, _Attention](), list[Diagnostic]()
    graph = Graph(graph.inputs, {name: graph.outputs[name] for name in outputs})
    with building():
        for op in (op for op in graph.ops if op.prim is ops.matmul):
            try:
                if attention := finder.attention_ending_in(op):
                    found[op] = attention
            except NodeError as refusal:
                blame(op, refusal, refusals)
    if refusals:
        raise ConversionError(*refusals)
    written: dict[tuple[Value, Value], Value] = {}  # Layers may share a cache.

    def replace(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if (attention := found.get(op)) is None:
            return None
        absorb(*attention.replaced)
        _, heads, _, width = map(example_of, attention.keys.shape)
        span, pair = (constant(lengths.past, I32), constant(lengths.tokens, I32)), (attention.keys, attention.values)
        if pair not in written:
            cache = parameter(TensorType(F32, (rounded_up(lengths.context, _CACHE_ROWS), 2 * heads * width)))
            keys, values = (_by_token(new[joined.operands[1]], lengths, width) for joined in pair)
            written[pair] = ops.write_cache(cache, keys, values, *span)
        queries = _by_token(new[attention.queries], lengths, width)
        mixed = ops.cached_attention(
            queries, written[pair], *span, scale=attention.scale, reach=attention.window, softcap=attention.softcap
        )
        return mixed.astype(op.dtype).reshape((1, lengths.tokens, -1, width)).transpose(_HEADS_LAST).reshape(op.shape)

    rewritten = rewrite_graph(graph, replace)
    _refuse_other_readers(rewritten, past)
    state = {f"cache{number}": x for number, x in enumerate(written.values())}
    inputs = {name: x for name, x in graph.inputs.items() if x not in past}
    caches = {name: x.operands[0] for name, x in state.items()}
    return Graph(inputs | caches, {**rewritten.outputs, **state}), list(state)


def _refuse_other_readers(graph: Graph, past: Container[Value]) -> None:
    refusal = NodeError("it reads the cache, and is no part of attention", WITHOUT_LLM, Code.NOT_A_DECODER)
    found: list[Diagnostic] = []
    for op in in_order(graph.outputs.values()):
        if any(x in past for x in op.operands):
            blame(op, refusal, found)
    if found:
        raise ConversionError(*found)
