"""Warns about the work that does not run on the vector unit, or leaves most of it idle."""

from collections import Counter
from collections.abc import Iterator, Mapping

from converters.diagnostics import Code, Diagnostic, NodeError, warning
from converters.ir import Graph, Origin, ops
from converters.ir.types import is_float
from converters.loops.fusion import work_of
from converters.loops.program import GENERIC, Step
from converters.loops.routines import call
from converters.passes import PassContext
from converters.passes.quantized_lowering.routes import only_converts
from converters.targets.cost import credited_node

SCALAR_KERNELS = (GENERIC, "float_matmul")
_LEAST_SHARE = 0.001  # A language model computes its rotary angles with a tiny float matmul.
_MOST_SCALAR = 0.1  # The share of all packets that may be scalar without a warning.
_FEWEST_PACKETS = 5000  # Fewer take some microseconds, which is less than a call to the DSP.
_MULTIPLY_ADDS_A_PACKET, _ELEMENTS_A_PACKET = 256, 32  # The vector unit's rates: on bytes, and on words.
_SLOW_RATE = _NOTABLE_SHARE = 0.1
_MOST_NAMED, _LEAST_NAMED = 5, 0.01
_ON_INTEGERS = "HVX has no int64 and no fast gather from scattered addresses. Avoid those, or use backend=qnn."


def has_vector_floats(graph: Graph) -> bool:
    """True if HVX kernels run the graph's float matmuls. The float ops between them are then worth vectorizing."""
    meanings = (op.attrs["routine"].meaning if op.prim is call else op for op in graph.all_ops)
    return any(op.prim is ops.cached_attention or ops.is_packed_product(op) for op in meanings)


def warn_about_float_work(graph: Graph, context: PassContext) -> Graph:
    """Warns about scalar float work. In a quantized model, that is only its float convolutions and matmuls."""
    if any(found.code == Code.SCALAR_FLOAT for found in context.diagnostics):  # Another entry point has warned already.
        return graph
    scalar = [op for op in graph.all_ops if op.prim is not call and not only_converts(op)]
    if context.manifest.quantized_ops or has_vector_floats(graph):
        scalar = [op for op in scalar if ops.multiply_adds(op) is not None and op.attrs.get("bits") is None]
    in_float = sum(work_of(op) for op in scalar if any(is_float(x.dtype) for x in op.operands))
    if in_float and (share := in_float / sum(map(work_of, graph.all_ops))) > (
        _LEAST_SHARE if context.manifest.language else 0
    ):
        message = f"{share:.1%} of the work is in float, which runs as scalar loops and not on HVX."
        hint = "For speed, use quantize=int8 with calibration samples, or backend=qnn."
        if context.manifest.quantized_ops or context.manifest.options.get("quantize"):
            hint = "The report's `kernels` lists those steps as `loops`. backend=qnn may run them faster."
        elif context.manifest.language:
            hint = "For speed, use quantize=w4."
        context.diagnostics.append(warning(Code.SCALAR_FLOAT, message, hint))
    return graph


def scalar_nodes(packets: Mapping[Step, int]) -> Iterator[Diagnostic]:
    """Yields a warning for each of the costliest scalar nodes, if too much of a run is scalar."""
    by_node: Counter[Origin] = Counter()
    in_float = set()
    for step, taken in packets.items():
        if step.kernel in SCALAR_KERNELS:
            node = credited_node(step.credited) or Origin(step.name, "Copy")
            by_node[node] += taken
            if any(is_float(buffer.type.dtype) for buffer in step.buffers):
                in_float.add(node)
    total, scalar = sum(packets.values()), by_node.total()
    if scalar <= max(_MOST_SCALAR * total, _FEWEST_PACKETS):
        return
    for number, (node, taken) in enumerate(by_node.most_common(_MOST_NAMED)):
        if number == 0 or taken >= _LEAST_NAMED * total:
            reason = (
                f"it takes {taken / total:.0%} of the packets, on the scalar unit. "
                f"In all, {scalar / total:.0%} of the packets are scalar"
            )
            hint = "Quantize it, or use backend=qnn." if node in in_float else _ON_INTEGERS
            yield node.blame(NodeError(reason, hint, Code.SCALAR_NODE)).model_copy(update={"severity": "warning"})


def slow_nodes(packets: Mapping[Step, int], runs: Mapping[Step, float]) -> Iterator[Diagnostic]:
    """Yields a warning for each node that takes much of a run at a low rate. `runs` says how often each step ran."""
    steps: dict[Origin, list[Step]] = {}
    for step, taken in packets.items():
        if taken and (node := credited_node(step.credited)):
            steps.setdefault(node, []).append(step)
    total = sum(packets.values())
    for node, own in steps.items():
        taken = sum(packets[step] for step in own)
        if taken <= max(_NOTABLE_SHARE * total, _FEWEST_PACKETS):
            continue
        if work := sum(step.multiply_adds * runs[step] for step in own):
            unit, limit = "multiply-adds", _MULTIPLY_ADDS_A_PACKET
        else:
            work, unit, limit = max(_elements(step) * runs[step] for step in own), "elements", _ELEMENTS_A_PACKET
        if work / taken < _SLOW_RATE * limit:
            reason = (
                f"it takes {taken / total:.0%} of the packets, with {work / taken:.2g} {unit} in each, "
                f"where the vector unit can do {limit}"
            )
            hint = "The report's `kernels` lists its steps. backend=qnn may run it faster."
            if any(step.kernel in SCALAR_KERNELS and is_float(step.result.type.dtype) for step in own):
                hint = "Quantize it, or use backend=qnn."
            yield node.blame(NodeError(reason, hint, Code.SLOW_NODE)).model_copy(update={"severity": "warning"})


def _elements(step: Step) -> int:
    """Returns the size of the largest activation that a step reads or writes."""
    return max(x.type.static_size for x in (step.result, *step.buffers) if x.space not in ("weights", "scratch"))
