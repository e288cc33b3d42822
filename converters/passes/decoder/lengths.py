"""A decoder's open sizes, and the values that follow from them alone: masks, positions, rotary angles."""

import bisect
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

import converters.passes.padding.rules  # noqa: F401  (fills the table)
from converters.ir import Array, Graph, TensorType, Value, constant, ops
from converters.ir.builder import DIMENSIONS, PARAMETER, building, uniform_value
from converters.ir.graph import in_order
from converters.ir.interpreter import interpret
from converters.ir.rewrite import rewrite_graph, substituted
from converters.ir.symbols import Constraint, Dim, Size, Symbols, example_of
from converters.ir.types import I32, is_float, rounded_up
from converters.passes.padding.padder import Padder

PAST, TOKENS, SOURCE_TOKENS = "past", "tokens", "source_tokens"
_EXAMPLES = {PAST: 5, TOKENS: 3, SOURCE_TOKENS: 7}  # Not 0 or 1, at which exporters' shape logic takes other paths.
_THRESHOLDS = ops.greater, ops.greater_equal, ops.equal, ops.maximum, ops.minimum, ops.clamp
_CACHE_ROWS = 32  # Hexagon keeps this many positions side by side.


def cache_rows_for(positions: int) -> int:
    return rounded_up(positions, _CACHE_ROWS)


@dataclass
class Lengths:
    context: int
    chunk: int  # The most tokens in one call.
    most_tokens: int  # The most tokens that the imported graph is valid for. An export takes whole prompts.
    takes_one_token: bool = False  # The source itself can take no more in one call.
    longest_source: int = 1  # The most tokens that an encoder takes, if it takes tokens.
    long_rope_after: int | None = None
    symbols: Symbols = field(default_factory=Symbols)
    critical: set[int] = field(default_factory=set)  # See `critical_lengths`. The check takes a prompt beyond them.
    _padders: dict[tuple[int, ...], Padder] = field(default_factory=dict)

    @property
    def past(self) -> Size:
        return self.symbols.size(PAST, min(_EXAMPLES[PAST], self.context - 1), 0, self.context - 1)

    @property
    def tokens(self) -> Size:
        return self.symbols.size(TOKENS, min(_EXAMPLES[TOKENS], self.chunk), 1, self.most_tokens)

    @property
    def source(self) -> Dim:
        most = self.longest_source
        return self.symbols.size(SOURCE_TOKENS, min(_EXAMPLES[SOURCE_TOKENS], most), 1, most) if most > 1 else 1

    @property
    def cache_rows(self) -> int:
        return cache_rows_for(self.context)

    @property
    def probes(self) -> list[tuple[int, int]]:
        """The numbers of past and of new tokens at which masks are evaluated."""
        several = min(self.chunk, self.context, 3)
        return [(self.context - 1, 1), (0, several), ((self.context - several) // 2, several)]

    def _at(self, past: int, tokens: int, source: int | None) -> dict[str, int]:
        return {PAST: past, TOKENS: tokens, SOURCE_TOKENS: source or example_of(self.source)}

    def value_at(self, x: Value, past: int, tokens: int, source: int | None = None) -> Array:
        """Evaluates a value that depends on the lengths alone, and on no input of the model."""
        sizes = self._at(past, tokens, source)
        if (key := tuple(sizes.values())) not in self._padders:
            counts = {name: constant(size, I32) for name, size in sizes.items()}
            self._padders[key] = Padder({name: (size, size) for name, size in sizes.items()}, counts)
        with building():
            return interpret(Graph({}, {"x": self._padders[key](x)}), {})["x"]

    def broken_constraint(self, context: int, source: int | None = None) -> Constraint | None:
        """Returns a constraint of the import that a call at either end of such a context would break."""
        most = min(self.chunk, context)
        calls = [self._at(past, tokens, source) for tokens in (1, most) for past in (0, context - tokens)]
        return next((one for one in self.symbols.constraints if not all(map(one.holds_at, calls))), None)


def affected_by_inputs(roots: Iterable[Value], only: Container[Value] | None = None) -> set[Value]:
    """Returns the values that depend on an input, or on `only` those."""
    found: set[Value] = set()
    for op in in_order(roots):
        if (op.prim is PARAMETER and (only is None or op in only)) or not found.isdisjoint(op.operands):
            found.add(op)
    return found


def _counting_all(indices: Value) -> Value | None:
    """Returns the highest values of positions that count the tokens which are no padding, as M2M100's do.

    None if the indices depend on the tokens in any other way.
    """
    before = in_order([indices], stop=lambda x: isinstance(x.type, TensorType) and is_float(x.dtype))
    if not any(x.prim is ops.cumulative for x in before):
        return None
    tests = [x for x in before if x.prim is ops.equal and any(y.prim is PARAMETER for y in x.operands)]
    with building():
        (counted,) = substituted([indices], {x: ops.full(x.shape, False, x.dtype) for x in tests})
    return None if affected_by_inputs([counted]) else counted


def _rows_needed(graph: Graph, lengths: Lengths, context: int, source: int | None = None) -> dict[Value, int]:
    """Returns, for each lookup in a position table, the number of rows that a context and a source reach."""
    affected = affected_by_inputs(graph.outputs.values())
    look_ups = (op for op in graph.ops if op.prim is ops.gather and op.operands[0].is_constant)
    indices = {op: _counting_all(op.operands[1]) if op in affected else op.operands[1] for op in look_ups}
    # The first call of a sequence and its last token have all positions and all distances between them.
    calls = (0, min(lengths.chunk, context)), (context - 1, 1)
    return {
        op: max(int(lengths.value_at(x, *call, source).max()) for call in calls) + 1
        for op, x in indices.items()
        if x is not None
    }


def _outruns_a_table(graph: Graph, lengths: Lengths, context: int, source: int | None = None) -> bool:
    needed = _rows_needed(graph, lengths, context, source).items()
    is_beyond = any(rows > op.operands[0].static_shape[op.attrs["axis"]] for op, rows in needed)
    return is_beyond or lengths.broken_constraint(context, source) is not None


def _longest(most: int, is_too_long: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, most), True, key=is_too_long) if is_too_long(most) else most


def longest_source(graph: Graph, lengths: Lengths) -> int:
    """Returns the most tokens, up to `lengths.longest_source`, that the encoder has positions for."""
    return _longest(lengths.longest_source, lambda source: _outruns_a_table(graph, lengths, 1, source))


def values_by_position(graph: Graph, lengths: Lengths) -> list[Value]:
    """Returns the values that follow from the lengths alone and meet the tokens' data, such as rotary angles.

    Masks, which have an axis over the whole context, are examined with the attention that they belong to.
    """
    affected = affected_by_inputs(graph.outputs.values())
    read = dict.fromkeys(x for op in graph.ops if op in affected for x in op.operands if x not in affected)
    return [
        x
        for x in read
        if is_float(x.dtype) and any(op.prim is DIMENSIONS for op in in_order([x]))
        if [size for size in x.shape if isinstance(size, Size)] in ([], [lengths.tokens])
    ]


def depends_on_later_tokens(x: Value, lengths: Lengths, context: int) -> bool:
    """True if a token's value differs between a prompt that fills the context and a call that ends at that token."""
    whole = lengths.value_at(x, 0, context)
    for position in {1, context // 2} if context > 1 else ():
        within = whole.take([position], x.shape.index(lengths.tokens)) if lengths.tokens in x.shape else whole
        if not np.allclose(within, lengths.value_at(x, position, 1), 1e-4, 1e-4, equal_nan=True):
            return True
    return False


def longest_context(graph: Graph, lengths: Lengths, takes_prompts: bool) -> int:
    """Returns the longest context, up to `lengths.context`, in which the bundle can compute what the source does.

    The tables of positions must reach that far, and the shapes must fit. If the source takes a whole prompt in one
    call, nothing may depend on the prompt's total length, since the bundle takes it in chunks.
    """
    by_position = values_by_position(graph, lengths) if takes_prompts else []

    def is_too_long(context: int) -> bool:
        return _outruns_a_table(graph, lengths, context) or any(
            depends_on_later_tokens(x, lengths, context) for x in by_position
        )

    return _longest(lengths.context, is_too_long)


def critical_lengths(graph: Graph, lengths: Lengths) -> list[int]:
    """Returns the lengths within the context from which the graph behaves differently, such as a sliding window's."""
    affected, found = affected_by_inputs(graph.outputs.values()), set[int]()
    for op in graph.ops:
        if op.prim is ops.cached_attention and op.attrs["is_causal"]:
            found.add(op.attrs["reach"])
        elif op.prim in _THRESHOLDS and op not in affected:
            bounds = [*map(uniform_value, op.operands), op.attrs.get("low"), op.attrs.get("high")]
            found.update(int(x) for x in bounds if x is not None and abs(x) < lengths.context)
    return sorted(length for length in found if 1 < length < lengths.context)


def trim_position_tables(graph: Graph, lengths: Lengths) -> Graph:
    """Drops the table rows beyond the context. A model for 128,000 positions has 30 MB of rotary angles."""
    needed = _rows_needed(graph, lengths, lengths.context, lengths.longest_source)
    trimmed = dict[tuple[Value, int], Value]()

    def trim(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op not in needed:
            return None
        table, indices = op.operands
        kept = trimmed.setdefault((table, needed[op]), ops.along(table, op.attrs["axis"], slice(needed[op])))
        return op.with_operands(kept, new[indices])

    return rewrite_graph(graph, trim)
