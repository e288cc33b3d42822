"""Compiles ONNX files into a context binary and its wrappers, and writes the guide that goes with them."""

import bisect
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

import onnx
from onnx import helper, numpy_helper

from converters.diagnostics import Code, ConversionError, NodeError, error
from converters.engines.hexagon.qnn import compile_context, compile_graphs
from converters.engines.hexagon.qnn_schedule import ScheduledOp
from converters.engines.isolation import EngineError, EngineTimeout
from converters.formats.artifacts import QNN_CONTEXT_MODEL
from converters.ir import Graph, Origin, Value
from converters.manifest import QnnBinary, QnnGraph, QnnNeeds
from converters.targets.hexagon.chips import Chip
from converters.targets.onnx.writer import write_native

_REJECTED = NodeError(
    "Qualcomm's HTP backend does not take it", "Change the node, or use backend=c.", Code.NOT_LEGALIZABLE
)
_OLDEST_OPSET = 7  # ONNX Runtime supports none before it.
_OLDEST_IR_VERSION = 4  # Earlier ones allow no initializer that is not an input.


def origins_in(graph: Graph) -> dict[str, Origin]:
    return {origin.node: origin for op in graph.ops for origin in op.origins}


def origin_of(name: str, origins: Mapping[str, Origin]) -> Origin | None:
    """Finds the source node whose name starts a node's. We add suffixes after a slash, and ONNX Runtime after a _."""
    while name and name not in origins:
        name = name[: max(name.rfind("/"), name.rfind("_"), 0)]
    return origins.get(name)


def _first_failing_op(native: Graph, chip: Chip) -> Value | None:
    """Bisects the graph, because the compiler names no node when it fails."""
    steps = [op for op in native.ops if op.operands and op.origins]

    def fails(last: int) -> bool:
        read = {x for op in steps[: last + 1] for x in op.operands}
        outputs = {f"lowerdeck/{number}": op for number, op in enumerate(steps[: last + 1]) if op not in read}
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(write_native(Graph(native.inputs, outputs)), path := Path(folder, "start.onnx"))
            try:
                compile_context(path, Path(folder, QNN_CONTEXT_MODEL), chip.arch, chip.number, chip.vtcm_mb, {})
            except EngineError:
                return True
        return False

    return steps[bisect.bisect_left(range(len(steps) - 1), True, key=fails)] if steps else None


def _failure(failure: EngineError, chip: Chip, native: Graph | None) -> ConversionError:
    """Explains a failure of the compiler. Its own message is about its C++ source, so that only goes into the hint."""
    ways = "backend=c" if chip.has_float16 else "quantize, a chip with float16, or backend=c"
    hint = f"Try {ways}. The compiler's message: {str(failure)[:400]}"
    if native is None or isinstance(failure, EngineTimeout) or (op := _first_failing_op(native, chip)) is None:
        return ConversionError(error(Code.NOT_LEGALIZABLE, f"Qualcomm's compiler fails for {chip.name}.", hint))
    reason = f"Qualcomm's compiler fails on it for {chip.name}"
    return ConversionError(op.origins[0].blame(NodeError(reason, hint, Code.NOT_LEGALIZABLE)))


def _portable_wrapper(compiled: onnx.ModelProto, origins: Mapping[str, Origin]) -> onnx.ModelProto:
    """Builds a wrapper that old releases of ONNX Runtime load, with no node but the contexts.

    A constant output becomes an initializer. Raises ConversionError for any other node that QNN left to the CPU.
    """
    graph, stored = compiled.graph, {tensor.name: tensor for tensor in compiled.graph.initializer}
    contexts, constants, rejected = [], [], []
    for node in graph.node:
        if node.op_type == "EPContext":
            contexts.append(node)
        elif node.op_type == "Identity" and node.input[0] in stored:
            constants.append(numpy_helper.from_array(numpy_helper.to_array(stored[node.input[0]]), node.output[0]))
        else:
            rejected.append(origin_of(node.name, origins) or Origin(node.name, node.op_type))
    if rejected:
        raise ConversionError(*(origin.blame(_REJECTED) for origin in dict.fromkeys(rejected)))
    initializers = [*graph.initializer, *constants]
    return onnx.ModelProto(
        graph=helper.make_graph(contexts, graph.name, graph.input, graph.output, initializers, None, graph.value_info),
        ir_version=_OLDEST_IR_VERSION,
        opset_import=[helper.make_opsetid("", _OLDEST_OPSET), helper.make_opsetid("com.microsoft", 1)],
        producer_name=compiled.producer_name,
        producer_version=compiled.producer_version,
        metadata_props=compiled.metadata_props,
    )


def build_context(
    folder: Path,
    graphs: Sequence[QnnGraph],
    chip: Chip,
    natives: Sequence[Graph] = (),
    dims: Mapping[str, int] | None = None,
) -> list[list[ScheduledOp]]:
    """Compiles the graphs in `folder` into one binary there, and returns their schedules. Raises ConversionError.

    `natives` are what the first ones were written from, and name the nodes at fault. `dims` binds open dimensions.
    """
    origins = {name: origin for native in natives for name, origin in origins_in(native).items()}
    files = [(folder / graph.model, folder / graph.wrapper) for graph in graphs]
    try:
        schedules = compile_graphs(files, chip.arch, chip.number, chip.vtcm_mb, dims or {})
    except EngineError as failure:
        raise _failure(failure, chip, natives[0] if natives else None) from None
    for model, wrapper in files:
        compiled = onnx.load(wrapper if wrapper.exists() else model)  # If QNN takes no node, it writes no wrapper.
        onnx.save(_portable_wrapper(compiled, origins), wrapper)
    return schedules


def usage_note(needs: QnnNeeds) -> str:
    def row(binary: QnnBinary, graph: QnnGraph) -> str:
        chip = f"{binary.soc} ({binary.arch}, `soc_model` {binary.soc_model})"
        sizes = ", ".join(f"`{json.dumps(name)[1:-1]}` ≤ {most}" for name, most in graph.capacities.items())
        return f"| `{graph.wrapper}` | `{binary.context}` | {chip} | {', '.join(binary.chips)} | {sizes or 'All'} |"

    rows = "\n".join(row(binary, graph) for binary in needs.binaries for graph in binary.graphs)
    fields = needs.model_dump() | {"rows": rows, "htp_arch": needs.arch.removeprefix("v")}
    names = ["QNN.md.in", *["QNN_TIERS.md.in"] * (len(needs.graphs) > 1)]
    return Template("\n".join(Path(__file__).with_name(name).read_text() for name in names)).substitute(fields)
