"""Splits an entry point into graphs that run one after the other, and that pass tensors on by their names.

The host computes all that comes before the first dense layer: embeddings, the log-mel front end, rotary angles and
masks. Those are lookups, or need more than float16. It also writes the caches. The HTP computes the rest, in one part
for each context binary.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from converters.engines.log_mel import LOG_MEL
from converters.ir import Graph, TensorType, Value, ops, parameter
from converters.ir.builder import building
from converters.ir.graph import in_order
from converters.ir.rewrite import substituted
from converters.ir.types import F16, F32
from converters.manifest.language import EMBEDDINGS, PAST, SOURCE, TOKEN_IDS
from converters.passes.decoder.lengths import affected_by_inputs
from converters.targets.qnn.language.caches import is_written_by_host

MOST_CONTEXT_BYTES = 1 << 30  # The HTP addresses 32 bits, and maps each context's weights in one piece.
BEFORE, AFTER = -1, 1 << 16  # The host's parts. The HTP's are numbered from 0.
_PACKED_A_SECOND, _FLOATS_A_SECOND = 3e6, 3e7  # The weights that Qualcomm's emulation gets through.


def _weights_of(op: Value) -> list[Value]:
    """Returns the stored weights of a dense layer or a convolution."""
    if ops.multiply_adds(op) is None or any(origin.op == LOG_MEL for origin in op.origins):
        return []
    return [x for x in (ops.matrix_of(op)[:2] if op.prim in ops.MATRIX_READERS else op.operands[:2]) if x.is_constant]


def _layers(graph: Graph) -> dict[Value, list[Value]]:
    data = {x for name, x in graph.inputs.items() if name in (TOKEN_IDS, EMBEDDINGS, SOURCE)}
    affected = affected_by_inputs(graph.outputs.values(), only=data)
    return {op: weights for op in graph.ops if op in affected and (weights := _weights_of(op))}


def _key(weights: Value) -> Any:
    return weights.array.ctypes.data, weights.shape


def _emulation_seconds(layer: Value, weights: Value) -> float:
    bits: int | None = layer.attrs.get("bits")
    return weights.static_size * 8 / bits / _PACKED_A_SECOND if bits else weights.static_size / _FLOATS_A_SECOND


@dataclass(frozen=True)
class Placement:
    """Says which context binary holds each layer's weights, for all entry points and tiers."""

    binaries: Mapping[Any, int]
    nbytes: int  # Of all those weights, as the HTP holds them.
    emulation_seconds: float  # How long Qualcomm's emulation takes to go through them once.

    @classmethod
    def of(cls, graphs: Iterable[Graph]) -> "Placement":
        layers = {_key(weights[0]): (op, weights) for graph in graphs for op, weights in _layers(graph).items()}
        sizes = [sum(x.static_size * min(x.dtype.itemsize, 2) for x in weights) for _, weights in layers.values()]
        binaries, filled = {}, [0]
        share = sum(sizes) / -(-sum(sizes) // MOST_CONTEXT_BYTES) if sizes else 0
        for key, size in zip(layers, sizes, strict=True):
            if filled[-1] and (filled[-1] >= share or filled[-1] + size > MOST_CONTEXT_BYTES):
                filled.append(0)
            binaries[key], filled[-1] = len(filled) - 1, filled[-1] + size
        return cls(binaries, sum(sizes), sum(_emulation_seconds(op, weights[0]) for op, weights in layers.values()))


def _parts_of(graph: Graph, placement: Placement) -> dict[Value, int]:
    """Returns the part that computes each value. Constants and views of a cache have none: each part has its own."""
    layers, parts = _layers(graph), dict[Value, int]()
    free = {x for name, x in graph.inputs.items() if name.startswith(PAST) and x.dtype == F16}
    given = set(graph.inputs.values()) - free
    for op in graph.ops:
        earlier = [parts[x] for x in op.operands if x in parts]
        if is_written_by_host(op):
            parts[op] = AFTER
        elif op in layers:
            parts[op] = max([placement.binaries[_key(layers[op][0])], *earlier])
        elif earlier or not given.isdisjoint(op.operands):
            parts[op] = max(earlier, default=BEFORE)
    return parts


def split(graph: Graph, placement: Placement, prefix: str) -> dict[int, Graph]:
    """Returns the parts in the order in which they run. The tensors between them get names that start with `prefix`."""
    parts, names = _parts_of(graph, placement), {x: name for name, x in graph.inputs.items()}
    results: dict[int, dict[str, Value]] = {number: {} for number in sorted({*parts.values(), AFTER})}
    for name, x in graph.outputs.items():
        results[parts.get(x, AFTER)][name] = x
    passed = dict.fromkeys(x for op in parts for x in op.operands if x in parts and parts[x] != parts[op])
    stand_ins = {}
    for number, x in enumerate(passed):
        assert isinstance(x.type, TensorType)
        stand_ins[x] = parameter(TensorType(F16 if x.dtype == F32 else x.dtype, x.shape or (1,)))
        names[stand_ins[x]] = f"{prefix}{number}"

    def part(number: int) -> Graph:
        with building():
            read = {x: y.astype(x.dtype).reshape(x.shape) for x, y in stand_ins.items() if parts[x] < number}
            given = {names[y]: x.astype(y.dtype).reshape(y.shape) for x, y in stand_ins.items() if parts[x] == number}
            roots = given | results[number]
            outputs = dict(zip(roots, substituted(list(roots.values()), read), strict=True))
        return Graph({names[x]: x for x in in_order(outputs.values()) if x in names}, outputs)

    return {number: one for number in results if (one := part(number)).outputs}
