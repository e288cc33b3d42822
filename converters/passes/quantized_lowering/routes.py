"""Sends each quantized op down one of three routes, and records which."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from converters.diagnostics import Code, first_few, warning
from converters.ir import Graph, Role, Value, ops
from converters.ir.graph import in_order
from converters.ir.rewrite import rewrite_graph
from converters.ir.symbols import NeedsStaticShape
from converters.manifest import QuantizedOp
from converters.options import KEPT_FLOAT
from converters.passes import Declined, PassContext
from converters.passes.quantized_lowering.integer_forms import INTEGER_FORMS
from converters.passes.quantized_lowering.sink import keeps_values

Route = Literal["float", "integer", "kernel"]
NO_QUANTIZED_FORM = "it has no quantized form here"


@dataclass(frozen=True)
class Routing:
    """Holds a target's kernels, integer forms and preferences for the choice of route."""

    canonicalize: bool
    # The kernel's name and the op that calls it, or None if the target has none for this op.
    # A kernel that declines the op raises Declined with its reason.
    kernel_for: Callable[[Value], tuple[str, Value] | None] = lambda _: None
    integer_form: Callable[[Value], Value] = lambda op: INTEGER_FORMS[op.attrs["kind"]](op)
    # The route of an op that has no kernel.
    fallback: Literal["float", "integer"] = "float"
    # For a kernel that takes several ops, of which this one is the last: its name, the result, and those ops.
    # It gets an op of the graph, and the lowered value of everything before it.
    kernel_for_chain: Callable[[Value, Graph, Mapping[Value, Value]], tuple[str, Value, Sequence[Value]] | None] = (
        lambda *_: None
    )


def lower_quantized(graph: Graph, context: PassContext, routing: Routing) -> Graph:
    """Lowers each quantized op. A convolution `%1: i8 = quantized(%0)` becomes, on each route:

    kernel:     %1 = call(%0, ...)
    integer:    %1 = rescale(conv(%0, w, b), m, s)
    float:      %1 = quantize(conv(dequantize(%0), dequantize(w), dequantize(b)))
    """

    entries: dict[str, QuantizedOp] = {}
    layers: set[str] = set()  # A conversion that the quantizer inserted has a layer's name, and must not speak for it.
    joined_outputs = _joined_outputs(graph)

    def record(op: Value, route: Route, kernel: str | None = None, reason: str | None = None) -> None:
        computing = [origin for origin in op.origins if origin.role is Role.COMPUTE]
        for node, name, _ in computing or [origin for origin in op.origins if origin.node not in layers]:
            if node not in (layers if computing else entries) or op.prim is ops.quantized or route != "integer":
                entries[node] = QuantizedOp(node=node, op=name, route=route, kernel=kernel, reason=reason)
        layers.update(origin.node for origin in computing)

    def lower(inner: Graph, old: Value, new: Mapping[Value, Value]) -> Value | None:
        if not routing.canonicalize and (chain := routing.kernel_for_chain(old, inner, new)):
            for member in chain[2]:
                record(member, "kernel", chain[0])
            return chain[1]
        route = None if old in joined_outputs else _route_of_plain_op(old)
        if old.prim is not ops.quantized and route is None:
            return None
        op = old.with_operands(*(new[operand] for operand in old.operands))
        declined = None
        try:
            if not routing.canonicalize and (kernel := routing.kernel_for(op)):
                record(old, "kernel", kernel[0])
                return kernel[1]
        except Declined as unfit:
            declined = str(unfit)
        if op.prim is not ops.quantized:
            record(old, route or "integer", reason=NO_QUANTIZED_FORM if route == "float" else declined)
            return op
        reason = declined or "the target has no kernel for it, and canonicalize_qnn is false"
        if routing.canonicalize or routing.fallback == "integer":
            try:
                lowered = routing.integer_form(op)
                record(old, "integer", reason=declined)
                return lowered
            except Declined as impossible:
                reason = str(impossible)
            except NeedsStaticShape:
                reason = 'its integer form needs a dimension that is open. "max_dims" without "dynamic" would pad that'
        record(old, "float", reason=reason)
        assert op.prim.decompose
        return op.prim.decompose(*op.operands, **op.attrs)

    def lower_all(graph: Graph) -> Graph:
        return rewrite_graph(graph, partial(lower, graph), regions=lower_all)

    lowered = lower_all(graph)
    known = context.manifest.quantized_ops  # Those of the other entry points.
    context.manifest.quantized_ops = list(({entry.node: entry for entry in known} | entries).values())
    for entry in (entry for entry in entries.values() if entry.reason == NO_QUANTIZED_FORM):
        entry.reason = context.left_in_float.get(entry.node, entry.reason)
    through_float = [entry for entry in entries.values() if entry.route == "float" and entry.reason != KEPT_FLOAT]
    for reason in dict.fromkeys(entry.reason for entry in through_float):
        nodes = [f'"{entry.node}"' for entry in through_float if entry.reason == reason]
        message = f"{first_few(nodes)}: dequantized and computed in float, because {reason}."
        context.diagnostics.append(
            warning(Code.QUANTIZED_THROUGH_FLOAT, message, "The report's quantized_ops lists each.")
        )
    return lowered


def _joined_outputs(graph: Graph) -> set[Value]:
    """Returns the concats that join dequantized values into an output, so that its parts keep their own scales."""
    last = in_order(graph.outputs.values(), stop=lambda op: not keeps_values(op))
    return {op for op in last if op.prim is ops.concat}


def only_converts(op: Value) -> bool:
    """True if the op is part of quantizing or dequantizing a tensor, such as finding its range, and not of a layer."""
    return op.prim in (ops.quantize, ops.dequantize) or all(origin.role is not Role.COMPUTE for origin in op.origins)


def _route_of_plain_op(op: Value) -> Route | None:
    if op.prim is ops.quantized or op.regions or not op.operands or only_converts(op):
        return None
    if any(x.prim is ops.dequantize for x in op.operands):
        return "float"
    is_choice = keeps_values(op) or op.prim in (ops.maximum, ops.minimum, ops.clamp)
    is_narrow = op.dtype.kind == "i" and op.dtype.itemsize <= 2
    return "integer" if ops.is_integer_product(op) or (is_choice and is_narrow) else None
