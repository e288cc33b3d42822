"""Avoids the HTP's coarsest kernels. Logits amplify their errors to several times that of float16 itself."""

from collections.abc import Mapping

import numpy as np

from converters.ir import Graph, Value, constant, ops
from converters.ir.rewrite import rewrite_graph
from converters.manifest.language import PAST
from converters.targets.qnn.halves import behind_barrier

_LEAST_EXPONENT = -20  # Its power is 0 in float16, and the HTP's Exp gives garbage far below it.
_MOST_KEYS = 16_383  # The HTP's Div gives 0 for any larger divisor.
_GELU_REACH = 5  # Further from zero, GELU is ReLU to within 2e-6.


def _gelu(x: Value, approximate: bool) -> Value:
    """Computes GELU as relu(x) − t × exp(p(t)), where t = |x| and p is a fitted cubic.

    Most of a layer's inputs are negative. There this is off by under 3e-4, and the HTP's table by 1.5e-3, with a bias
    that the next dense layer adds up.
    """
    points = np.linspace(0.01, _GELU_REACH, 500)
    tails = -ops.gelu(constant(-points), approximate=approximate).array
    cubic, square, linear, offset = map(float, np.polyfit(points, np.log(tails / points), 3, w=tails))
    t = ops.minimum(abs(x), _GELU_REACH)
    return ops.maximum(x, 0) - t * ops.exp(((cubic * t + square) * t + linear) * t + offset)


def _softmax(x: Value, axes: tuple[int, ...]) -> Value:
    """Computes a softmax from its parts, which are 10 dB finer than the HTP's kernel."""
    powers = ops.exp(ops.maximum(x - ops.max_(x, axes), _LEAST_EXPONENT))
    return powers / ops.sum_(powers, axes)


def refine_kernels(graph: Graph) -> Graph:
    """Rewrites a legal graph, with ops that need no guard.

    A decoder's GELU and softmax are written out. An encoder's are not, since it has so many rows that they would be
    dear, and attention averages its errors. An activation that is fused into the product before it has a table that is
    20 dB coarser still, so a barrier goes between.
    """
    is_decoder = any(name.startswith(PAST) for name in graph.inputs)

    def refine(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim not in (ops.sigmoid, ops.gelu, ops.softmax):
            return None
        x = new[op.operands[0]]
        if op.prim is ops.softmax:
            is_over_keys = op.attrs["axes"] == (op.rank - 1,) and op.static_shape[-1] <= _MOST_KEYS
            return _softmax(x, op.attrs["axes"]) if is_decoder and is_over_keys else None
        if is_decoder and op.prim is ops.gelu:
            return _gelu(x, op.attrs["approximate"])
        return op.with_operands(behind_barrier(x))

    return rewrite_graph(graph, refine)
