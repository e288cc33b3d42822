"""Replaces the element types that a target lacks with ones that it has, mostly narrower, and warns of each."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from converters.diagnostics import Code, Diagnostic, NodeError, warning
from converters.ir import DType, Graph, TensorType, Value, constant, opaque, ops, parameter
from converters.ir.rewrite import rewrite_graph
from converters.ir.types import F16, F32, F64, I32, I64, U32, U64, compact, converted, highest, is_float, lowest
from converters.passes import PassContext
from converters.passes.legalize import blame

TO_32_BITS = {I64: I32, U64: U32, F64: F32}

# These only look at order, so a sentinel such as the largest int64 may become the largest int32.
ORDERING = {ops.maximum, ops.minimum, ops.greater, ops.greater_equal, ops.equal}


def narrow_types(
    graph: Graph,
    context: PassContext,
    narrower: Mapping[DType, DType],
    target: str,
    stays_wide: Callable[[Value], bool] = lambda _: False,
) -> Graph:
    """Maps element types through `narrower`. With int64 → int32:

    %1: i64[4] = add(%in0, 7)    →    %1: i32[4] = add(%in0, 7)

    A constant that doesn't fit refuses the nodes that read it. An op that `stays_wide` keeps its constants too.
    """
    values = [*graph.inputs.values(), *(op for op in graph.all_ops if not op.is_constant or graph.is_output(op))]
    values = [x for x in values if not stays_wide(x)]
    if not any(x.dtype in narrower for x in (*values, *graph.all_ops)):
        return graph
    for wide in sorted({value.dtype for value in values} & narrower.keys(), key=str):
        context.diagnostics.append(_notice(graph, wide, narrower[wide], target))
    return _narrowed(graph, context.diagnostics, narrower, target, stays_wide)


def without_half_rounding(graph: Graph) -> Graph:
    """Drops the ops that only round to float16 or to bfloat16."""

    def drop(op: Value, new: Mapping[Value, Value]) -> Value | None:
        return new[op.operands[0]] if op.prim in (ops.round_to_float16, ops.round_to_bfloat16) else None

    return rewrite_graph(graph, drop)


def _notice(graph: Graph, wide: DType, narrow: DType, target: str) -> Diagnostic:
    names = dict.fromkeys(f'"{name}"' for name, x in (*graph.inputs.items(), *graph.outputs.items()) if x.dtype == wide)
    where = f"{', '.join(names)} and all other {wide} tensors" if names else f"{wide} tensors inside the model"
    if narrow.itemsize > wide.itemsize:
        hint = "That costs memory, not precision."
    else:
        hint = (
            "Expect less precision."
            if is_float(wide)
            else f"Inputs must fit {narrow}. If a result does not, the outputs show it."
        )
    return warning(Code.NARROWED_TYPE, f"{target} has no {wide}: {where} are {narrow}.", hint)


def _narrowed(
    graph: Graph,
    found: list[Diagnostic],
    narrower: Mapping[DType, DType],
    target: str,
    stays_wide: Callable[[Value], bool],
) -> Graph:
    def narrowed(type: TensorType) -> TensorType:
        return TensorType(narrower.get(type.dtype, type.dtype), type.shape)

    def refuse(op: Value, dtype: DType, users: list[Value]) -> Value:
        reason = f"it uses {op.dtype} constants that do not fit {dtype}, and {target} has no {op.dtype}"
        for user in users:
            blame(
                user,
                NodeError(reason, "Use smaller constants, or the stablehlo target.", Code.UNSUPPORTED_TYPE),
                found,
            )
        return opaque(narrowed(op.type))

    def narrow(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if op.prim is ops.bitcast and (op.dtype in narrower or op.operands[0].dtype in narrower):
            wide = op.dtype if op.dtype in narrower else op.operands[0].dtype
            if is_float(wide) or is_float(op.operands[0].dtype):
                reason = f"it works on the bits of {wide}, and {target} has no {wide}"
                blame(op, NodeError(reason, "Use another type, or the stablehlo target.", Code.UNSUPPORTED_TYPE), found)
                return opaque(narrowed(op.type), new[op.operands[0]])
        if op.dtype not in narrower:
            return None
        dtype, operands = narrower[op.dtype], [new[operand] for operand in op.operands]
        if stays_wide(op):
            return op.with_operands(*(x if x.is_constant else new[x] for x in op.operands))
        if op.prim.name == "opaque":
            return opaque(narrowed(op.type), *operands)
        if op.is_constant:
            data = converted(compact(op.array), dtype)
            if data is None:
                exact_users = [user for user in graph.users[op] if not (user.prim in ORDERING or stays_wide(user))]
                if exact_users or graph.is_output(op):
                    return refuse(op, dtype, exact_users or [op])
                data = _saturated(compact(op.array), dtype)
            return constant(np.broadcast_to(data, op.static_shape))
        if op.prim is ops.convert and op.dtype == F16:  # It is held in more bits, but must lose the same ones.
            return ops.round_to_float16(operands[0].astype(dtype))
        if op.prim is ops.clamp:
            return ops.clip(operands[0], *(_saturated(op.attrs[end], dtype).item() for end in ("low", "high")))
        if op.prim is ops.pad and converted(np.asarray(op.attrs["value"]), dtype) is None:
            return refuse(op, dtype, [op])
        return op.with_operands(*operands, dtype=dtype) if "dtype" in op.attrs else None

    inputs = {name: parameter(narrowed(value.type)) for name, value in graph.inputs.items()}
    return rewrite_graph(
        graph, narrow, inputs, regions=lambda region: _narrowed(region, found, narrower, target, stays_wide)
    )


def _saturated(data: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return np.asarray(np.clip(data, lowest(dtype), highest(dtype))).astype(dtype)
