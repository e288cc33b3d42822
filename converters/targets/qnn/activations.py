"""Finds the activations that have a better form on QNN. Exporters write each in many ways, so values identify it."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from converters.ir import Array, Graph, Trait, Value, constant, ops
from converters.ir.builder import building
from converters.ir.ops import Quantization
from converters.ir.ops.elementwise import FLOATS, elementwise_op
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import F32, highest
from converters.passes.quantized_lowering.sink import is_known, known_value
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


_POINTS = np.array([*np.linspace(-8, 8, 129), -3e4, -300, -30, 30, 300, 3e4], F32)
_MOST_OPS = 10  # In one activation.

# Maps each tensor that alone determines an op to the op's values at `_POINTS`, and to the ops between the two.
_Functions = dict[Value, tuple[Array, tuple[Value, ...]]]


def _functions_of(op: Value, known: Mapping[Value, _Functions]) -> _Functions:
    tensors = [x for x in op.operands if not is_known(x)]
    is_plain = Trait.ELEMENTWISE in op.prim.traits and op.prim not in (ops.quantize, ops.dequantize)
    if not is_plain or not tensors or any(x.size != 1 for x in op.operands if x not in tensors):
        return {}
    options = [known.get(x, {}) | {x: (_POINTS, ())} for x in tensors]
    found: _Functions = {}
    for root in (x for x in options[0] if x.dtype == F32 and all(x in others for others in options)):
        between = tuple(dict.fromkeys(inner for option in options for inner in option[root][1]))
        if len(between) < _MOST_OPS:
            values = {x: option[root][0] for x, option in zip(tensors, options, strict=True)}
            operands = [constant(values[x]) if x in values else _as_scalar(x) for x in op.operands]
            found[root] = op.with_operands(*operands).array, (*between, op)
    return found


def _as_scalar(x: Value) -> Value:
    return (x if x.is_constant else known_value(x)).reshape(())


def _activation_with(values: Array) -> Callable[[Value], Value] | None:
    """Returns the known activation that has these values at `_POINTS`, if there is one."""
    if not np.isclose(values[-1], _POINTS[-1]):  # Every candidate leaves a large positive number unchanged.
        return None
    known: list[Callable[[Value], Value]] = [hard_swish, *(partial(ops.gelu, approximate=x) for x in (False, True))]
    known.append(mish)
    if 0 < (slope := float(values[0] / _POINTS[0])) < 1:
        known.append(partial(leaky_relu, slope=slope))
    return next((one for one in known if np.allclose(values, one(constant(_POINTS)).array, 1e-5, 2e-6)), None)


def fuse_activations(graph: Graph) -> Graph:
    """Replaces each written-out activation with one op.

    %x × 0.5 × (1 + erf(%x / √2))    →    gelu(%x)
    """
    functions: dict[Value, _Functions] = {}
    with np.errstate(all="ignore"), building():
        for op in graph.ops:
            functions[op] = _functions_of(op, functions)

    def fuse(op: Value, new: Mapping[Value, Value]) -> Value | None:
        for root, (values, between) in functions[op].items() if op.dtype == F32 else ():
            if len(between) > 1 and root.shape == op.shape and (activation := _activation_with(values)):
                absorb(*between[:-1])
                return activation(new[root])
        return _with_quantized_gate(op, graph, new)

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
