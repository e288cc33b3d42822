"""Lowers and checks a quantized model for PRO-INT, TOSA's integer-only profile."""

from converters.diagnostics import Code, NodeError
from converters.ir import Graph, Value
from converters.ir.types import is_float
from converters.passes import PassContext
from converters.passes.legalize import blame
from converters.passes.quantized_lowering.integer_forms import INTEGER_FORMS
from converters.passes.quantized_lowering.products import has_wide_operands, matmul_as_conv

_HINT = "Quantize it statically (the option quantize does), or use profile=auto."
_HINT_IF_QUANTIZED = "Cut the model before this with the option cut_outputs, or use profile=auto."


def integer_form(op: Value) -> Value:
    """Lowers a quantized op. A dense layer becomes a convolution, since NPUs compress only convolution weights."""
    is_dense = op.attrs["kind"] == "matmul" and op.operands[1].is_constant and op.operands[1].rank == 2
    if is_dense and not has_wide_operands(op):
        return matmul_as_conv(op)
    return INTEGER_FORMS[op.attrs["kind"]](op)


def refuse_floats(graph: Graph, context: PassContext) -> Graph:
    reasons = {entry.node: entry.reason for entry in context.manifest.quantized_ops if entry.reason}
    hint = _HINT_IF_QUANTIZED if context.manifest.options.get("quantize") else _HINT
    at_fault = [
        op
        for op in graph.all_ops
        if op.operands and not op.regions and any(is_float(x.dtype) for x in (op, *op.operands))
    ]
    # A quantize or a dequantize is only there because of the float op beside it.
    causes = [op for op in at_fault if op.prim.name not in ("quantize", "dequantize")]
    for op in causes or at_fault:
        reason = next((f", because {reasons[origin.node]}" for origin in op.origins if origin.node in reasons), "")
        blame(
            op,
            NodeError(f"it needs float{reason}, which profile=int rules out", hint, Code.NEEDS_FLOAT),
            context.diagnostics,
        )
    for role, side in (("Input", graph.inputs), ("Output", graph.outputs)):
        for name, value in side.items():
            if is_float(value.dtype) and not at_fault:
                context.diagnostics.append(NodeError(f"it is {value.dtype}", hint, Code.NEEDS_FLOAT).at(name, role))
    return graph
