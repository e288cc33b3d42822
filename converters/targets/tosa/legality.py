"""Decides which ops TOSA 1.0 takes, at which types and attributes, at level 8K.

Unsigned tensors keep their bits in the signed type of the same width, so they may be moved but not computed on.
"""

from collections.abc import Callable

from converters.diagnostics import Code, NodeError, first_few, warning
from converters.ir import AnyPrimitive, DType, Graph, Value, ops
from converters.ir.types import BOOL, F16, F32, I8, I16, I32, I64, U8, U16, U32, is_float, is_integer
from converters.passes import PassContext
from converters.passes.legalize import Legality, blame, illegal
from converters.targets.tosa import native

MAX_RANK = 6
MAX_KERNEL = 8192  # Also the largest stride and pad.
MAX_OPERANDS = 64  # Per tensor list.
MAX_NESTING = 5  # Depth of loops and conditionals. Level 8K says 6, and the validator counts the function as one.
MAX_TENSOR_BYTES = 2**31 - 1

_FLOAT = {F16, F32}
_SIGNED = {I8, I16, I32}
_INTEGER = _SIGNED | {U8, U16, U32}
_ANY = {BOOL} | _INTEGER | _FLOAT

_TYPES: list[tuple[set[DType], list[AnyPrimitive]]] = [
    (_FLOAT, [ops.floor, ops.ceil, ops.exp, ops.log, ops.rsqrt, ops.reciprocal, ops.sin, ops.cos, ops.tanh]),
    (_FLOAT, [ops.erf, ops.sigmoid, native.tosa_pow, ops.average_pool]),
    (_FLOAT | {I32}, [ops.abs_, ops.negate, ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum]),
    (_FLOAT | {I32}, [ops.equal, ops.greater, ops.greater_equal]),
    (_FLOAT | {I8}, [ops.clamp, native.tosa_argmax, ops.pool, ops.matmul]),
    (_FLOAT | {I8, I16}, [ops.conv, ops.conv_transpose, native.tosa_depthwise]),
    ({I16}, [native.tosa_wide_matmul, ops.interpolated_table]),
    (_FLOAT | _INTEGER, [native.tosa_gather]),
    ({I32}, [ops.divide, ops.multiply_shift, ops.rounding_shift, ops.count_leading_zeros]),
    (_FLOAT | {I8, U8, I16}, [native.tosa_resize]),
    ({I8, U8}, [ops.flip_sign]),
    ({I8}, [ops.table, ops.integer_average_pool]),
    (_SIGNED | {I64}, [ops.rescale]),
    ({I32, U32}, [ops.shift_left, ops.shift_right]),
    (_INTEGER, [ops.bitcast]),
    (_INTEGER | {BOOL}, [ops.not_, ops.and_, ops.or_, ops.xor]),
    (_ANY - {I16, U16}, [ops.concat]),
    (_ANY, [ops.select, ops.convert, ops.reduce, ops.reshape, ops.transpose, ops.broadcast]),
    (_ANY, [ops.slice_, ops.reverse, ops.pad, ops.stored_constant, ops.while_, ops.if_]),
]
OPERAND_TYPES = {prim: types for types, prims in _TYPES for prim in prims}
_REDUCED_TYPES = {
    "sum": _FLOAT | {I32},
    "product": _FLOAT,
    "max": _ANY - {U8, U16, U32},
    "min": _ANY - {U8, U16, U32},
}


def operand_type(op: Value) -> DType:
    return op.dtype if op.prim is ops.select else op.operands[0].dtype


def _can_cast(op: Value) -> bool:
    pair = source, result = op.operands[0].dtype, op.dtype
    if any(dtype.kind == "u" for dtype in pair):
        return False
    if BOOL in pair:
        return not _FLOAT.intersection(pair)
    return bool(op.attrs["nearest"]) == (is_float(source) and is_integer(result))


def within_level(window: ops.Window) -> bool:
    reach = [size * dilation for size, dilation in zip(window.sizes, window.dilations, strict=True)]
    return max(*reach, *window.strides, *map(max, window.pads)) <= MAX_KERNEL


def leftover(op: Value) -> list[int]:
    """Returns the padded input that lies past the last window, per spatial axis. TOSA allows none."""
    window = op.attrs["window"]
    axes = zip(op.operands[0].shape[1:-1], window.pads, window.extents, window.strides, strict=True)
    return [(size + sum(pads) - extent) % stride for size, pads, extent, stride in axes]


def _can_slide(op: Value) -> bool:
    return within_level(op.attrs["window"]) and not any(leftover(op))


def _can_pool(op: Value) -> bool:
    window = op.attrs["window"]
    is_native = op.attrs.get("kind", "max") == "max" and window.dilations == (1, 1)
    return is_native and window.pads_below_kernel and _can_slide(op)


def _can_conv_transpose(op: Value) -> bool:
    window = op.attrs["window"]
    is_native = op.attrs["groups"] == 1 and window.dilations == (1, 1) and _are_factors(op)
    return is_native and window.pads_below_kernel and within_level(window)


def has_zero_point_too_wide(op: Value) -> bool:
    return any(
        zero and dtype != I8 for zero, dtype in zip(op.attrs["zeros"], (operand_type(op), op.dtype), strict=True)
    )


def _can_rescale(op: Value) -> bool:
    by_last_axis = all(x.is_constant and (x.size == 1 or x.size == x.shape[-1]) for x in op.operands[1:])
    if operand_type(op) == I64 and op.operands[1].dtype != I16:
        return False
    return by_last_axis and not has_zero_point_too_wide(op)


def _are_factors(op: Value) -> bool:
    return native.has_wide_sums(op) or op.operands[0].dtype == op.operands[1].dtype != I16


_FORMS: dict[AnyPrimitive, Callable[[Value], bool]] = {
    ops.average_pool: _can_pool,
    ops.bitcast: lambda op: is_integer(op.dtype),
    ops.concat: lambda op: len(op.operands) <= MAX_OPERANDS,
    ops.conv: lambda op: op.rank in (4, 5) and op.attrs["groups"] == 1 and _are_factors(op) and _can_slide(op),
    ops.conv_transpose: _can_conv_transpose,
    ops.convert: _can_cast,
    ops.if_: lambda op: max(len(op.operands) - 1, len(op.regions[0].outputs)) <= MAX_OPERANDS,
    ops.while_: lambda op: len(op.operands) <= MAX_OPERANDS,
    ops.matmul: lambda op: op.rank == op.operands[1].rank == 3 and _are_factors(op),
    ops.pool: _can_pool,
    ops.reduce: lambda op: len(op.attrs["axes"]) == 1 and op.dtype in _REDUCED_TYPES[op.attrs["kind"]],
    ops.rescale: _can_rescale,
    ops.integer_average_pool: _can_pool,
    ops.table: lambda op: op.dtype == I8,
    ops.reverse: lambda op: len(op.attrs["axes"]) == 1,
    ops.slice_: lambda op: max(op.attrs["strides"]) == 1,
    native.tosa_depthwise: lambda op: _are_factors(op) and _can_slide(op),
}


def needs_int16(op: Value) -> bool:
    """True for the ops of the extension EXT-INT16."""
    is_listed = (
        op.prim in (ops.clamp, ops.pool, ops.integer_average_pool, native.tosa_resize) and operand_type(op) == I16
    )
    return is_listed or native.has_wide_sums(op) or op.prim is ops.interpolated_table


def why_illegal(op: Value, takes_int16: bool = False) -> str | None:
    """With `takes_int16`, an op uses EXT-INT16 even where it could be computed in int32 without the extension."""
    if op.prim not in OPERAND_TYPES:
        return f"{op.prim} does not exist"
    if operand_type(op) not in OPERAND_TYPES[op.prim] and not (takes_int16 and needs_int16(op)):
        return f"{op.prim} of {operand_type(op)} does not exist"
    # High-rank reshapes appear and cancel while their neighbours are rewritten, so check_tensors judges them later.
    if op.prim is not ops.reshape and max(x.rank for x in (op, *op.operands)) > MAX_RANK:
        return f"{op.prim} above rank {MAX_RANK} does not exist"
    if op.prim in _FORMS and not _FORMS[op.prim](op):
        if "window" in op.attrs and not within_level(op.attrs["window"]):
            return f"kernels, strides and pads are limited to {MAX_KERNEL}"
        return f"this form of {op.prim} does not exist"
    return None


LEGALITY = Legality("TOSA", why_illegal)


def _why_illegal_tensor(value: Value) -> str | None:
    if value.rank > MAX_RANK:
        return f"a tensor of rank {value.rank} is above the limit of {MAX_RANK}"
    if value.size == 0:
        return f"an empty tensor ({value.type}) does not exist"
    return f"a tensor of {value.type.nbytes:,} bytes is too large" if value.type.nbytes > MAX_TENSOR_BYTES else None


def check_tensors(graph: Graph, context: PassContext) -> Graph:
    found = context.diagnostics
    refused = any(diagnostic.severity == "error" for diagnostic in found)
    at_fault = set()
    for role, side in (("Input", graph.inputs), ("Output", {} if refused else graph.outputs)):
        for name, value in side.items():
            if reason := _why_illegal_tensor(value):
                hint = "Reshape or remove it in the model, or use the stablehlo target."
                found.append(NodeError(f"{reason} on TOSA", hint, Code.NOT_LEGALIZABLE).at(name, role))
                at_fault.add(value)
    for op in graph.all_ops:
        if op not in at_fault and not refused and (reason := _why_illegal_tensor(op)):
            blame(op, illegal(reason, "TOSA"), found)
    return graph


def list_extensions(graph: Graph, context: PassContext, warns: bool) -> Graph:
    """Records the extensions that the graph needs, and warns of each, since not every consumer has them."""
    needs = {
        "controlflow": [op for op in graph.all_ops if op.regions],
        "doubleround": [op for op in graph.all_ops if op.prim is ops.rescale and op.attrs["twice"]],
        "int16": [op for op in graph.all_ops if needs_int16(op)],
    }
    for name, users in needs.items():
        context.manifest.extensions += [name] if users else []
        if users and warns:
            nodes = list(dict.fromkeys(f'"{origin.node}"' for op in users for origin in op.origins))
            message = f"The artifact needs TOSA's extension EXT-{name.upper()}, for {first_few(nodes)}."
            hint = "Check that what runs it has the extension."
            context.diagnostics.append(warning(Code.NEEDS_EXTENSION, message, hint))
    return graph
