"""Recognises written-out activations. Exporters write each in many ways, so its values identify it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from converters.ir import Array, Graph, Trait, Value, constant, ops
from converters.ir.builder import building
from converters.ir.rewrite import Rewrite, absorb
from converters.ir.types import F32
from converters.passes.quantized_lowering.sink import is_known, known_value

Activation = Callable[[Value], Value]

GELUS: list[Activation] = [partial(ops.gelu, approximate=x) for x in (False, True)]
POINTS = np.array([*np.linspace(-8, 8, 129), -3e4, -300, -30, 30, 300, 3e4], F32)
_MOST_OPS = 10  # In one activation.

# Maps each tensor that alone determines an op to the op's values at `POINTS`, and to the ops between the two.
_Functions = dict[Value, tuple[Array, tuple[Value, ...]]]


def _functions_of(op: Value, known: Mapping[Value, _Functions]) -> _Functions:
    tensors = [x for x in op.operands if not is_known(x)]
    is_plain = Trait.ELEMENTWISE in op.prim.traits and op.prim not in (ops.quantize, ops.dequantize)
    if not is_plain or not tensors or any(x.size != 1 for x in op.operands if x not in tensors):
        return {}
    options = [known.get(x, {}) | {x: (POINTS, ())} for x in tensors]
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


def activation_raiser(graph: Graph, candidates: Callable[[Array], Sequence[Activation]]) -> Rewrite:
    """Returns a rewrite that replaces each written-out activation with one op.

    `candidates` gets an op's values at `POINTS`. Each candidate must leave a large positive number unchanged.
    """
    functions: dict[Value, _Functions] = {}
    with np.errstate(all="ignore"), building():
        for op in graph.ops:
            functions[op] = _functions_of(op, functions)

    def rewrite(op: Value, new: Mapping[Value, Value]) -> Value | None:
        for root, (values, between) in functions[op].items() if op.dtype == F32 else ():
            may_match = len(between) > 1 and root.shape == op.shape and np.isclose(values[-1], POINTS[-1])
            for activation in candidates(values) if may_match else ():
                if np.allclose(values, activation(constant(POINTS)).array, 1e-5, 2e-6):
                    absorb(*between[:-1])
                    return activation(new[root])
        return None

    return rewrite
