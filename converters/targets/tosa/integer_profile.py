"""Lowers and checks a quantized model for PRO-INT, TOSA's integer-only profile."""

from collections.abc import Sequence

from converters.diagnostics import Code, NodeError
from converters.ir import Graph, Origin, Role, Value, ops
from converters.ir.types import is_float
from converters.passes import PassContext
from converters.passes.quantized_lowering.integer_forms import INTEGER_FORMS
from converters.passes.quantized_lowering.products import has_wide_operands, matmul_as_conv
from converters.passes.quantized_lowering.routes import NO_QUANTIZED_FORM
from converters.passes.quantized_lowering.sink import is_float_cast, keeps_values

_HINT = "Quantize it statically (the option quantize does), or use profile=auto."
_HINT_IF_QUANTIZED = "Cut the model before this with the option cut_outputs, or use profile=auto."


def integer_form(op: Value) -> Value:
    """Lowers a quantized op. A dense layer becomes a convolution, since NPUs compress only convolution weights."""
    is_dense = op.attrs["kind"] == "matmul" and op.operands[1].is_constant and op.operands[1].rank == 2
    if is_dense and not has_wide_operands(op):
        return matmul_as_conv(op)
    return INTEGER_FORMS[op.attrs["kind"]](op)


def _nodes_of(some_ops: Sequence[Value]) -> list[Origin]:
    """Returns the ops' computing nodes. A node that quantizes or dequantizes is listed only if there is no other."""
    origins = list(dict.fromkeys(origin for op in some_ops for origin in op.origins))
    return [origin for origin in origins if origin.role is Role.COMPUTE] or origins


def refuse_floats(graph: Graph, context: PassContext) -> Graph:
    """Gives one error for each source node that computes in float. Those that only pass its floats on get none."""
    reasons = {entry.node: entry.reason for entry in context.manifest.quantized_ops if entry.reason}
    reasons |= context.left_in_float
    is_quantized_here = bool(context.manifest.options.get("quantize"))
    hint = _HINT_IF_QUANTIZED if is_quantized_here else _HINT
    at_fault = [
        op
        for op in graph.all_ops
        if op.operands and not op.regions and any(is_float(x.dtype) for x in (op, *op.operands))
    ]
    moving = [op for op in at_fault if op.prim not in (ops.quantize, ops.dequantize)]
    computing = [op for op in moving if not (keeps_values(op) or is_float_cast(op) or op.prim is ops.get_result)]
    # The quantizer gives every other layer integers, so where it has reasons, they are all the causes.
    explained = {node for node, reason in reasons.items() if is_quantized_here and reason != NO_QUANTIZED_FORM}
    causes = [x for x in _nodes_of(moving) if x.node in explained] or _nodes_of(computing or moving or at_fault)
    if causes:  # No artifact will compute them in float.
        context.diagnostics[:] = [x for x in context.diagnostics if x.code != Code.QUANTIZED_THROUGH_FLOAT]
    for origin in causes:
        if all(found.node != origin.node for found in context.errors):
            reason = f", because {reasons[origin.node]}" if origin.node in reasons else ""
            refusal = NodeError(f"it needs float{reason}, which profile=int rules out", hint, Code.NEEDS_FLOAT)
            context.diagnostics.append(origin.blame(refusal))
    for role, side in (("Input", graph.inputs), ("Output", graph.outputs)):
        for name, value in side.items():
            if is_float(value.dtype) and not causes:
                context.diagnostics.append(NodeError(f"it is {value.dtype}", hint, Code.NEEDS_FLOAT).at(name, role))
    return graph
