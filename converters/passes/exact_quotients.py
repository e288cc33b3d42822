"""Makes quotients, roots and powers exact where they are rounded or compared next.

TOSA has no float division or square root, XLA turns division by a broadcast value into a product, and OpenCL lets a
division be 2.5 units in the last place off. Then 41 / 41 can be 0.99999994, and its floor 0. Random samples would never
show that.

In float16 a constant's reciprocal is off the same way in every element: 1/6 by 0.02%. Over the hard-swishes of a
network that adds up, so such a quotient is computed in float32.
"""

from collections.abc import Callable, Mapping
from functools import partial

from converters.ir import Graph, Trait, Value, constant, ops
from converters.ir.ops.exact import exact_power, exact_quotient, exact_root, split
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import product_of
from converters.ir.types import F16, F32, is_float

_ROUNDINGS = {ops.floor, ops.ceil, ops.round_even, ops.equal}
_THRESHOLDS = {ops.greater, ops.greater_equal}
_KEEP_TIES = {ops.abs_, ops.add, ops.clamp, ops.convert, ops.multiply, ops.negate, ops.subtract}  # With constants.
_LONGEST_WAY = 4  # The most ops between a quotient and its rounding.


def _steps(x: Value, scale: Value) -> Value:
    """Computes x / scale for a quantize. Only small results near a tie must be exact, which takes fewer ops."""
    rough = x / scale
    nearest = ops.floor(rough * 2 + 0.5) * 0.5
    high, low = split(scale)
    refined = nearest + (x - nearest * high - nearest * low) / scale
    return ops.select(abs(refined) < 2**11, refined, rough)  # False for NaN too.


def _mean(x: Value, axes: ops.Ints) -> Value:
    return exact_quotient(ops.sum_(x, axes), constant(product_of(x.shape[axis] for axis in axes), x.dtype))


_EXACT: dict[object, Callable[..., Value]] = {
    ops.divide: exact_quotient,
    ops.mean: _mean,
    ops.power: exact_power,
    ops.reciprocal: lambda x: exact_quotient(constant(1, x.dtype), x),
    ops.sqrt: exact_root,
}


def is_rounded(graph: Graph, value: Value, way: int = 0) -> bool:
    for holder, user, _ in graph.uses(value):
        if user.prim in _ROUNDINGS or (user.prim is ops.convert and not is_float(user.dtype)):
            return True
        if user.prim in _THRESHOLDS and way == 0:  # Further on, that is mostly an activation such as LeakyRelu.
            return True
        with_constants = user.prim in _KEEP_TIES and sum(not x.is_constant for x in user.operands) == 1
        if (
            (with_constants or Trait.MOVEMENT in user.prim.traits)
            and way < _LONGEST_WAY
            and is_rounded(holder, user, way + 1)
        ):
            return True
    return False


def keep_quotients_exact(graph: Graph, in_quantize: bool = True) -> Graph:
    """Adds a correction step to each quotient that is rounded. Here the product is computed exactly:

    %0 = divide(%a, %b)    →    %0 = divide(%a, %b)
    %1 = floor(%0)              %1 = floor(%0 + (%a - %0 × %b) / %b)
    """

    def refine(op: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[operand] for operand in op.operands]
        if op.prim is ops.quantize and in_quantize:
            x, scale, zero = operands
            return ops.quantize(_steps(x.astype(F32), scale.astype(F32)), constant(1, F32), zero)
        if op.prim in _EXACT and is_float(op.dtype) and is_rounded(graph, op):
            return ops.in_float32(partial(_EXACT[op.prim], **op.attrs), *operands)
        if op.prim is ops.divide and op.dtype == F16 and operands[1].is_constant:
            return ops.in_float32(ops.divide, *operands)
        return None

    return rewrite_graph(graph, refine)
