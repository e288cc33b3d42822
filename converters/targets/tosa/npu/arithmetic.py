"""Writes casts and rescales so that an NPU folds them into the operation beside them.

An elementwise operation rescales its operands as it reads them, if both are int8 or both int16, and its result as it
writes it. A cast never folds, and a rescale on its own takes about four times as long as a multiplication.
"""

from collections.abc import Mapping

from converters.ir import Graph, Value, ops
from converters.ir.builder import uniform_value
from converters.ir.rewrite import absorb, rewrite_graph
from converters.ir.types import I8, I16, I32, converted, highest, lowest
from converters.passes.quantized_lowering.fixed_point import saturated, shifted_right
from converters.passes.value_ranges import Range, value_ranges
from converters.targets.tosa.native import widens

New = Mapping[Value, Value]
_NARROW = (I8, I16)
_READ_RESCALED = (ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum, ops.abs_, ops.negate, ops.reduce)
_PRODUCTS = (ops.multiply, ops.multiply_shift)  # In int32, these can only shift their result.
_SHIFTS = (ops.rounding_shift, ops.shift_left, ops.shift_right)


def narrow_source(x: Value) -> tuple[Value, int] | None:
    """Returns the narrow tensor and the zero point, if `x` is the one minus the other in int32."""
    if not widens(x) or (x.prim is ops.rescale and not ops.is_plain_shift(x.operands[1], x.operands[2], 0)):
        return None
    return x.operands[0], x.attrs["zeros"][0] if x.prim is ops.rescale else 0


def _unit_rescale(x: Value) -> Value:
    return shifted_right(x, 0, I32)


def _narrowed(x: Value, op: Value, bounds: Range) -> Value:
    """Turns a cast of a value within `bounds` into a rescale, which also takes over its clamp and its zero point."""
    limits = {ops.maximum: int(lowest(op.dtype)), ops.minimum: int(highest(op.dtype))}
    while x.prim in limits and (limit := uniform_value(x.operands[1])) is not None and x.operands[0].shape == x.shape:
        if limit not in (limits[x.prim], bounds.low if x.prim is ops.maximum else bounds.high):
            break
        limits[x.prim], x = int(limit), x.operands[0]
    zero = (
        uniform_value(x.operands[1]) if x.prim is ops.add and op.dtype == I8 and x.operands[0].shape == x.shape else 0
    )
    x, zero = (x.operands[0], int(zero)) if zero and -128 <= zero <= 127 else (x, 0)
    if x.prim is ops.rescale:
        absorb(x)
        result = x.with_operands(*x.operands, dtype=op.dtype, zeros=(x.attrs["zeros"][0], zero))
    else:
        result = saturated(x, op.dtype, zero)
    return ops.clip(result, *limits.values())


def _casts_as_rescales(graph: Graph) -> Graph:
    ranges = value_ranges(graph)

    def rewrite(op: Value, new: New) -> Value | None:
        if op.prim is ops.rescale and op.attrs["nearly"]:  # The check has no use for that mark any more.
            return op.with_operands(*(new[x] for x in op.operands), nearly=False)
        if op.prim is ops.convert and op.operands[0].dtype == I32 and op.dtype in _NARROW:
            bounds = ranges[op.operands[0]]
            return _narrowed(new[op.operands[0]], op, bounds) if bounds.is_within(Range.of_type(op.dtype)) else None
        operands = [new[x] for x in op.operands]
        if op.prim in (ops.maximum, ops.minimum) and op.operands[0].shape == op.shape:
            own, limit = (ranges[x] for x in op.operands)
            if own.low >= limit.high if op.prim is ops.maximum else own.high <= limit.low:
                return operands[0]
        if op.prim is ops.reshape and widens(wide := operands[0]) and all(x.size == 1 for x in wide.operands[1:]):
            return wide.with_operands(op.with_operands(wide.operands[0]), *(x.reshape(()) for x in wide.operands[1:]))
        if op.prim not in _READ_RESCALED or op.attrs.get("kind", "sum") != "sum" or not any(map(widens, operands)):
            return None
        (dtype, *others) = {x.operands[0].dtype for x in operands if widens(x)}
        if others or not all(widens(x) or (x.is_constant and converted(x.array, dtype) is not None) for x in operands):
            return None
        narrow = (ops.stored_constant(x.astype(dtype)) if x.is_constant else x.operands[0] for x in operands)
        pairs = zip(operands, narrow, strict=True)
        return op.with_operands(*(x if x.prim is ops.rescale else _unit_rescale(own) for x, own in pairs))

    return rewrite_graph(graph, rewrite)


def _reads_rescaled(op: Value) -> bool:
    is_narrow = all(x.prim is ops.rescale and widens(x) for x in op.operands)
    if op.prim not in _READ_RESCALED or not is_narrow or len({x.operands[0].dtype for x in op.operands}) > 1:
        return False
    return op.prim in (ops.add, ops.subtract) or all(map(narrow_source, op.operands))


def _as_product(rescale: Value) -> Value:
    """Returns the same result from a cast and a multiplication, which a U85 chains. A double rounding has none."""
    (x, *factors), (before, after) = rescale.operands, rescale.attrs["zeros"]
    if any(factor.size > 1 for factor in factors):
        return rescale
    multiplier, shift = (int(factor.array.item()) for factor in factors)
    if rescale.attrs["twice"] and shift > 31:
        return rescale
    x = x.astype(I32) - before
    product = (
        x * (multiplier >> shift) if multiplier % 2**shift == 0 else ops.multiply_shift(x, multiplier, shift=shift)
    )
    return saturated(product, rescale.dtype, after)


def _folds_into_writer(rescale: Value, graph: Graph) -> bool:
    source, multiplier, _ = rescale.operands
    writer = source.operands[0] if source.prim is ops.reshape else source
    if not (writer.operands and graph.has_one_use(source) and graph.has_one_use(writer)):
        return False
    is_shift = int(uniform_value(multiplier) or 0).bit_count() == 1 and writer.prim in _PRODUCTS
    return writer.prim not in (*_PRODUCTS, *_SHIFTS) or is_shift or _reads_rescaled(writer)


def _lone_rescales_as_products(graph: Graph) -> Graph:
    def rewrite(op: Value, new: New) -> Value | None:
        operands = [new[x] for x in op.operands]
        rescales_int32 = op.prim is ops.rescale and op.operands[0].dtype == op.operands[1].dtype == I32
        if rescales_int32 and not _folds_into_writer(op, graph):
            return _as_product(op.with_operands(*operands))
        if op.prim is ops.rescale and op.operands[0].dtype == op.dtype == I16 and op.operands[1].size == 1:
            # Two rescales of one tensor need an operation each to fold into, so the second does not share the first's.
            is_first = op is next(
                user for user in graph.users[op.operands[0]] if user.prim is ops.rescale and user.dtype == I16
            )
            identity = ops.stored_constant(ops.full((1,) * op.rank, int(is_first), I16))
            same = (ops.multiply if is_first else ops.add)(_unit_rescale(operands[0]), _unit_rescale(identity))
            return op.with_operands(same, *operands[1:])
        if any(x.prim is ops.rescale and widens(x) for x in operands) and not _reads_rescaled(op):
            return op.with_operands(*(_as_product(x) if x.prim is ops.rescale and widens(x) else x for x in operands))
        return None

    return rewrite_graph(graph, rewrite)


def fold_rescales(graph: Graph) -> Graph:
    """Before and after:

    %2: i32 = maximum(convert(%0), convert(%1))    →    %2: i32 = maximum(rescale(%0), rescale(%1))
    %3: i8 = convert(%2)                                %3: i8 = rescale(%2)
    """
    return _lone_rescales_as_products(_casts_as_rescales(graph))
