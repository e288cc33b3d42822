"""Handles long rope: a model that rotates all of a prompt by other angles once the whole prompt is long.

A bundle takes a prompt in chunks, so it is told where the prompt ends, and chooses the angles by that.
"""

import bisect
from collections.abc import Mapping

from converters.ir import Graph, TensorType, Value, ops, parameter
from converters.ir.graph import in_order
from converters.ir.rewrite import rewrite_graph, substituted
from converters.ir.types import BOOL, I32
from converters.manifest.language import PROMPT_END
from converters.passes.decoder.lengths import Lengths, depends_on_later_tokens, values_by_position


def _last_short_length(condition: Value, lengths: Lengths) -> int | None:
    """Returns the total length after which a condition changes, if it follows from that length alone."""

    def holds(total: int, tokens: int = 1) -> bool:
        return bool(lengths.value_at(condition, total - tokens, tokens).item())

    length = bisect.bisect_left(range(1, lengths.context + 1), True, key=lambda total: holds(total) != holds(1))
    totals = (1, length, length + 1, lengths.context) if length < lengths.context else ()
    return length if totals and all(holds(total, total) == holds(total) for total in totals) else None


def with_prompt_end(graph: Graph, lengths: Lengths) -> tuple[Graph, int | None]:
    """Returns a graph that takes the prompt's end, and the longest short sequence, if the model switches its angles."""
    if lengths.takes_one_token:
        return graph, None
    angles = [x for x in values_by_position(graph, lengths) if depends_on_later_tokens(x, lengths, lengths.context)]
    flags = (x for x in in_order(angles) if x.operands and isinstance(x.type, TensorType) and x.dtype == BOOL)
    switches = {x: length for x in flags if x.size == 1 and (length := _last_short_length(x, lengths))}
    if len({*switches.values()}) != 1:
        return graph, None
    (length,), end = {*switches.values()}, parameter(TensorType(I32, ()))

    def choose(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op not in angles:
            return None
        short, long = (
            substituted([op], {x: ops.full(x.shape, lengths.value_at(x, past, 1).item(), BOOL) for x in switches})[0]
            for past in (0, length)
        )
        return ops.select(end > length, long, short)

    chosen = rewrite_graph(graph, choose)
    return Graph({**chosen.inputs, PROMPT_END: end}, chosen.outputs), length
