"""Asks Vela what a module, or one node of it, costs, and which nodes it can't place."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from converters.diagnostics import Code, Diagnostic, NodeError
from converters.engines import vela
from converters.engines.isolation import EngineError
from converters.formats.artifacts import TOSA_FLATBUFFER
from converters.ir import Graph, Origin, Value, parameter
from converters.ir.builder import building
from converters.ir.rewrite import substituted
from converters.passes.legalize import blame
from converters.report import Cost
from converters.targets.cost import Work, cost_by_node
from converters.targets.tosa.emitter import build_module
from converters.targets.tosa.flatbuffer import write_flatbuffer


def cost_of(estimate: vela.Estimate, origins: Sequence[Sequence[Origin]]) -> Cost:
    """`origins` has the source nodes of each operator in the file that Vela read."""
    pieces = (
        Work(origins[one.operator] if one.operator >= 0 else (), one.cycles, one.sram_bytes, one.weight_bytes)
        for one in estimate.commands
    )
    totals = {name: getattr(estimate, name) for name in ("sram_bytes", "dram_bytes", "flash_bytes")}
    return cost_by_node("cycles", estimate.source, pieces).model_copy(update={"value": estimate.cycles, **totals})


def cycles_of(graph: Graph, accelerator: str) -> int:
    """Compiles a legal graph. Raises EngineError."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, TOSA_FLATBUFFER)).open("wb") as file:
            write_flatbuffer(build_module(graph), file)
        return vela.compile_for(accelerator, path).cycles


def _nodes_of(graph: Graph) -> Iterator[tuple[Value, Graph]]:
    """Yields the last op of each source node, and the node's ops as a graph of their own."""
    groups: dict[Sequence[Origin], list[Value]] = {}
    for op in graph.ops:
        if op.operands and op.origins:
            groups.setdefault(op.origins[:1], []).append(op)
    for members in map(dict.fromkeys, groups.values()):
        inputs = {x: parameter(x.type) for op in members for x in op.operands if x not in members and not x.is_constant}
        results = [op for op in members if graph.is_output(op) or any(user not in members for user in graph.users[op])]
        with building():
            outputs = substituted(results, inputs)
        named = (
            {f"{side}{n}": x for n, x in enumerate(values)} for side, values in (("x", inputs.values()), ("y", outputs))
        )
        yield results[-1], Graph(*named)


def unplaced_nodes(graph: Graph, accelerator: str, failure: EngineError) -> list[Diagnostic]:
    """Vela stops at its first trouble and names no node, so each node is compiled on its own."""
    hint = "Change the node, cut the model before it with the option cut_outputs, or name another accelerator."

    def refusal(failure: EngineError) -> NodeError:
        said = str(failure).partition("Warning:")[0].strip().rstrip(".")
        return NodeError(f'Vela can\'t place it on an {accelerator}: "{said}"', hint, Code.NOT_LEGALIZABLE)

    found: list[Diagnostic] = []
    for op, part in () if graph.has_regions else _nodes_of(graph):
        try:
            cycles_of(part, accelerator)
        except EngineError as own:
            blame(op, refusal(own), found)
    return found or [refusal(failure).at("main", "Graph")]
