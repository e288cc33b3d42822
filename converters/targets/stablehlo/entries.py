"""Writes each entry point of a module as a function. The functions take the weights as arguments, from one file."""

import json
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from converters.formats.mlir import writer as mlir
from converters.formats.streaming import LARGE_BYTES, Sink, write_array
from converters.ir import Graph, Module, TensorType, Value, parameter
from converters.ir.types import compact, digest_of, rounded_up
from converters.manifest.language import RESET
from converters.targets.stablehlo.emitter import Emitter, unfolded

_ALIGNMENT = 64  # XLA uses a mapped file without a copy at this alignment.


def _is_weight(op: Value) -> bool:
    return op.is_constant and compact(op.array).nbytes == op.array.nbytes >= LARGE_BYTES


@dataclass(frozen=True)
class WeightsFile:
    offsets: Mapping[Value, int]
    stored_as: Mapping[Value, Value]  # Maps each weight to the first one of equal content.

    @classmethod
    def of(cls, module: Module) -> "WeightsFile":
        offsets, end, by_content = {}, 0, dict[Hashable, Value]()
        weights = dict.fromkeys(op for graph in module.entries.values() for op in graph.all_ops if _is_weight(op))
        stored_as = {x: by_content.setdefault((x.type, digest_of(x.array)), x) for x in weights}
        for weight in by_content.values():
            offsets[weight], end = end, rounded_up(end + weight.array.nbytes, _ALIGNMENT)
        return cls(offsets, stored_as)

    def write(self, file: Sink) -> None:
        for weight in self.offsets:
            write_array(file, weight.array)
            file.write(bytes(-weight.array.nbytes % _ALIGNMENT))

    def index(self) -> str:
        rows = (json.dumps({"offset": at, "dtype": x.dtype.name, "shape": x.shape}) for x, at in self.offsets.items())
        return "[\n" + ",\n".join(rows) + "\n]\n"


class _EntryEmitter(Emitter):
    def __init__(self, weights: WeightsFile) -> None:
        super().__init__()
        self._weights, self._arguments = weights, dict[Value, mlir.Ref]()

    def begin(self, graph: Graph) -> None:
        self._arguments = {x: self.refs[stored] for x, stored in self._weights.stored_as.items()}

    def ref(self, value: Value) -> mlir.Ref:
        return self._arguments[value] if value in self._arguments else super().ref(value)

    def emit(self, op: Value) -> None:
        if op.prim is unfolded and op.operands[0] in self._arguments:  # An argument needs no barrier.
            self.refs[op] = self._arguments[op.operands[0]]
        else:
            super().emit(op)


def _entry(name: str, graph: Graph, weights: WeightsFile, state: Mapping[str, TensorType]) -> mlir.ModuleOp:
    """Builds one function. The state comes last on both sides, in the module's order, even if the entry ignores it."""
    stem = "weight"
    while any(re.fullmatch(rf"{stem}\d+", key) for key in (*graph.inputs, *state)):
        stem += "_"
    arguments = {f"{stem}{number}": x for number, x in enumerate(weights.offsets)}
    inputs, outputs = (
        {key: x for key, x in side.items() if key not in state} for side in (graph.inputs, graph.outputs)
    )
    for key, type in state.items():
        inputs[key] = graph.inputs[key] if key in graph.inputs else parameter(type)
        outputs[key] = graph.outputs.get(key, inputs[key])
    function = _EntryEmitter(weights).build(Graph(arguments | inputs, outputs))
    function.name, function.donated = name, state
    return function


def _reset(state: Mapping[str, TensorType]) -> mlir.ModuleOp:
    emitter = Emitter()
    emitter.module.name = RESET
    for name, type in state.items():
        emitter.module.outputs[name] = emitter.constant(np.broadcast_to(np.zeros((), type.dtype), type.static_shape))
    return emitter.module


def functions_of(module: Module, weights: WeightsFile) -> mlir.ModuleOp:
    """Returns a function for each entry point, and `reset`, which returns a fresh state.

    An entry's function takes all weights, its own inputs and the state, which it updates in place.
    """
    state = module.state_types
    first, *others = (_entry(name, graph, weights, state) for name, graph in module.entries.items())
    first.siblings = [*others, _reset(state)] if state else others
    return first
