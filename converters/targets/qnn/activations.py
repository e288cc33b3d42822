"""Finds the activations that have a better form on QNN."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from converters.ir import Array, Graph, Value, ops
from converters.ir.ops import Quantization
from converters.ir.ops.elementwise import FLOATS, elementwise_op
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F32, highest
from converters.passes.activations import GELUS, POINTS, Activation, activation_raiser
from converters.targets.onnx.nodes import Nodes
from converters.targets.onnx.operators import EMITTERS

hard_swish = elementwise_op("hard_swish", None, FLOATS)
leaky_relu = elementwise_op("leaky_relu", None, FLOATS)
mish = elementwise_op("mish", lambda x: x * np.tanh(np.logaddexp(x, 0)), FLOATS)
OWN_OPS = (hard_swish, leaky_relu)


@mish.decomposition
def _mish_by_one_exponential(x: Value) -> Value:
    """Computes Mish without a tanh, whose error of 3e-5 at zero x would multiply. From 4.4 on, the gate is 1."""
    power = ops.exp(ops.clip(x, -20, 4.4))
    rest = power * (power + 2)
    return x * (rest / (rest + 2))


@hard_swish.decomposition
def _hard_swish(x: Value) -> Value:
    return x * ops.clip(x / 6 + 0.5, 0, 1)


@leaky_relu.decomposition
def _leaky_relu(x: Value, *, slope: float) -> Value:
    return ops.select(x < 0, x * slope, x)


@EMITTERS.register(leaky_relu)
def _emit_leaky_relu(out: Nodes, op: Value, x: str) -> str:
    return out.add("LeakyRelu", x, alpha=op.attrs["slope"])


@EMITTERS.register(hard_swish)
def _emit_hard_swish(out: Nodes, op: Value, x: str) -> str:
    return out.add("HardSwish", x)


def _candidates(values: Array) -> list[Activation]:
    slope = float(values[0] / POINTS[0])
    return [hard_swish, *GELUS, mish, *([partial(leaky_relu, slope=slope)] if 0 < slope < 1 else [])]


def fuse_activations(graph: Graph) -> Graph:
    """Replaces each written-out activation with one op.

    %x × 0.5 × (1 + erf(%x / √2))    →    gelu(%x)
    """
    raised = activation_raiser(graph, _candidates)

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        found = raised(op, new)
        return _with_quantized_gate(op, graph, new) if found is None else found

    return rewrite_graph(graph, fuse)


def _with_quantized_gate(op: Value, graph: Graph, new: Mapping[Value, Value]) -> Value | None:
    """Quantizes the gate of a quantized x × sigmoid(x), so that both ops run on integers."""
    if op.prim is not ops.multiply or not graph.users[op] or any(x.prim is not ops.quantize for x in graph.users[op]):
        return None
    for x, gate in (op.operands, op.operands[::-1]):
        if gate.prim is ops.sigmoid and gate.operands[0] is x and (own := Quantization.of(new[x])):
            last = int(highest(own.dtype))
            grid = Quantization(np.asarray(1 / (last + 1), F32), np.zeros((), own.dtype), 0, last)
            return new[x] * grid.dequantize(grid.quantize(new[gate])) if own.dtype.kind == "u" else None
    return None
