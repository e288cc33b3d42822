"""Makes the entry points share their weights again, after passes have rewritten each entry point by itself."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from converters.ir import Array, Module, Value
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import compact
from converters.passes import PassContext
from converters.passes.blocks import are_equal

_ELEMENTS_IN_A_KEY = 16


def _bits_of(x: Value) -> Array:
    return compact(x.array).view(f"u{x.dtype.itemsize}")


def share_constants(module: Module, context: PassContext) -> Module:
    """Replaces each constant with the first one that has the same bits, so that it is stored once."""
    if len(module.entries) == 1:
        return module
    known = defaultdict[Hashable, list[Value]](list)

    def share(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not op.is_constant or not op.rank:
            return None
        bits = _bits_of(op)
        alike = known[op.type, bits.shape, bits.flat[:_ELEMENTS_IN_A_KEY].tobytes()]
        if op in alike:
            return op
        if (first := next((x for x in alike if are_equal(_bits_of(x), bits)), None)) is None:
            alike.append(first := op)
        return first

    return module.map(lambda graph: rewrite_graph(graph, share))
