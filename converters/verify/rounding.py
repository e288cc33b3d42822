"""How far a right conversion of a quantized model may be from its reference.

One op may be one step off, since integer and float arithmetic round ties differently. In a network those steps
cascade, by an amount that depends on the network. So that amount is measured: the imported graph is interpreted
with a little dither before each rounding. That only sizes the tolerance; expected values still come from the reference.
"""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from converters.ir import Array, Graph, Value, ops
from converters.ir.graph import in_order
from converters.ir.interpreter import evaluate, interpret
from converters.ir.types import F64
from converters.passes.quantization.sink import data_operands, keeps_values

_DITHER = 1 / 8  # In steps. It flips about one rounding in sixteen.
_INPUT_DITHER = 2.0**-12  # Quantizing an input differs only where a division rounds differently.
_WANTED_ELEMENTS, _MOST_RUNS = 2000, 16


def _only_passes_on(op: Value) -> bool:
    return keeps_values(op) or op.prim in (ops.clamp, ops.flip_sign)


def _sources(value: Value) -> list[Value]:
    """The ops that computed the elements of a value, looking through those that only pass them on."""
    found, pending, seen = [], [value], {value}
    while pending:
        if not _only_passes_on(op := pending.pop()):
            found.append(op)
            continue
        pending += (fresh := [x for x in dict.fromkeys(data_operands(op)) if x not in seen])
        seen.update(fresh)
    return found


class Rounding:
    def __init__(self, graph: Graph, inputs: Mapping[str, Array]) -> None:
        self._graph, self._inputs = graph, inputs
        self.steps: dict[str, float] = {}  # For each output that depends on a rounding. 0 if float ops follow the last.
        self._last: set[Value] = set()
        for name, output in graph.outputs.items():
            if not any(op.prim is ops.quantize for op in Graph(graph.inputs, {name: output}).all_ops):
                continue
            self.steps[name] = 0.0
            for source in _sources(output):
                grid = ops.Quantization.of(source) if source.prim is ops.dequantize else None
                last = [op for op in (_sources(source.operands[0]) if grid else [source]) if op.prim is ops.quantize]
                if last:
                    self.steps[name] = max(self.steps[name], float(grid.scale.max()) if grid else 1.0)
                    self._last.update(last)

    @cached_property
    def noise(self) -> dict[str, Array]:
        """Samples of the change in each output that earlier roundings can cause."""
        random, graph = np.random.default_rng(0), self._graph
        model_inputs = set(graph.inputs.values())
        # A last rounding that also feeds further ops matters to those.
        feeds_more = set(in_order(x for op in graph.ops if self._computes(op) for x in op.operands))

        def dithered(op: Value, operands: list[Array], sign: int) -> Array:
            if op.prim is ops.quantize and (op not in self._last or op in feeds_more):
                is_input = model_inputs.issuperset(_sources(op.operands[0]))
                x, scale, zero = operands
                # An input is pushed up in one run and down in the next, which finds each of its near ties.
                dither = sign * _INPUT_DITHER if is_input else random.uniform(-_DITHER, _DITHER, op.shape)
                operands = [(x + dither * scale).astype(x.dtype), scale, zero]
            return evaluate(op, operands)

        plain = interpret(graph, self._inputs)
        smallest = min(max(plain[name].size, 1) for name in self.steps)
        count = min(max(-(-_WANTED_ELEMENTS // smallest), 2), _MOST_RUNS)
        runs = [interpret(graph, self._inputs, partial(dithered, sign=(-1) ** run)) for run in range(count)]
        with np.errstate(invalid="ignore"):
            changes = {name: np.stack([run[name].astype(F64) - plain[name] for run in runs]) for name in self.steps}
        return {name: np.where(np.isfinite(change), change, 0) for name, change in changes.items()}

    @staticmethod
    def _computes(op: Value) -> bool:
        return not _only_passes_on(op) and op.prim is not ops.dequantize
