"""Splits off what depends on an encoder's input alone. The entry point `encode` computes it once, into state."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from converters.ir import Graph, TensorType, Value, parameter
from converters.ir.builder import building
from converters.ir.symbols import Ranges, Size
from converters.ir.types import F32, I32, is_integer
from converters.manifest.language import SOURCE, SOURCE_LENGTH
from converters.passes.decoder.lengths import PAST, SOURCE_TOKENS, TOKENS, Lengths, affected_by_inputs
from converters.passes.padding.padder import Padder, open_names

_KEPT_LENGTH = "encoded_length"


@dataclass(frozen=True)
class Encoding:
    entry: Graph | None = None
    state: dict[str, Value] = field(default_factory=dict)  # The parameters through which the decoder reads it.
    results: Mapping[Value, Value] = field(default_factory=dict)  # The parameter for each value of the whole graph.
    ranges: Ranges = field(default_factory=dict)  # These two tell a padder the number of source tokens, if it is open.
    counts: Mapping[str, Value] = field(default_factory=dict)


def decoder_values(graph: Graph, source: str) -> set[Value]:
    """Returns the values that change from token to token."""
    found = {x for name, x in graph.inputs.items() if name != source}
    for op in graph.ops:
        if not found.isdisjoint(op.operands) or open_names(op) & {PAST, TOKENS}:
            found.add(op)
    return found


def encoding_of(graph: Graph, source: str, lengths: Lengths) -> Encoding:
    given, by_tokens = graph.inputs[source], decoder_values(graph, source)
    encoded = affected_by_inputs(graph.outputs.values(), only={given}) - by_tokens
    results = dict.fromkeys(x for op in graph.ops if op in by_tokens for x in op.operands if x in encoded)
    is_open, length = isinstance(lengths.source, Size), parameter(TensorType(I32, ()))
    ranges = {SOURCE_TOKENS: (1, lengths.longest_source)}
    pad = Padder(ranges, {SOURCE_TOKENS: length})
    has_tokens, shape = is_integer(given.dtype), pad.capacities(given.shape)
    inputs = {SOURCE: parameter(TensorType(I32 if has_tokens else F32, shape[1:]))}
    with building():
        pad.padded |= {length: length, given: inputs[SOURCE].reshape(shape).astype(given.dtype)}
        outputs = {f"encoded{number}": pad(x) for number, x in enumerate(results)}
    outputs |= {_KEPT_LENGTH: length} if is_open else {}
    state = {name: parameter(x.type) for name, x in outputs.items()}
    read = dict(zip(results, state.values(), strict=False)) | {x: x for x in state.values()}
    entry = Graph(inputs | ({SOURCE_LENGTH: length} if has_tokens else {}), outputs)
    return Encoding(entry, state, read, ranges, {SOURCE_TOKENS: state[_KEPT_LENGTH]} if is_open else {})
