"""Adds up what an artifact costs, by source node."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from converters.ir import Graph, Module, Origin, Role, ops
from converters.ir.symbols import example_of
from converters.loops.program import Block, Branch, Program, Step
from converters.report import Cost, NodeCost, costed

_CONTROL_FLOW = ", with each loop's body once and the dearer side of each branch"


class Work(NamedTuple):
    """One piece of an artifact's cost, such as a kernel or an NPU operation."""

    origins: Sequence[Origin]
    value: int
    sram_bytes: int | None = None  # In use while it runs.
    flash_bytes: int | None = None


def credited_node(origins: Sequence[Origin]) -> Origin | None:
    """Picks the node that shared work is credited to: the first that does more than quantize or dequantize."""
    return min(origins, key=lambda origin: origin.role is not Role.COMPUTE, default=None)


def cost_by_node(unit: str, source: str, pieces: Iterable[Work]) -> Cost:
    """Credits each piece to its first computing node. A piece without a node counts toward the total only."""
    total, nodes = 0, dict[str, NodeCost]()
    for piece in pieces:
        total += piece.value
        if origin := credited_node(piece.origins):
            node = nodes.setdefault(origin.node, NodeCost(node=origin.node, op=origin.op, value=0))
            node.value += piece.value
            if piece.sram_bytes is not None:
                node.sram_bytes = max(node.sram_bytes or 0, piece.sram_bytes)
            if piece.flash_bytes is not None:
                node.flash_bytes = (node.flash_bytes or 0) + piece.flash_bytes
    ranked = sorted((node for node in nodes.values() if node.value or node.flash_bytes), key=lambda node: -node.value)
    return Cost(value=total, unit=unit, source=source, nodes=ranked)


def _total(pieces: Iterable[Work]) -> int:
    return sum(piece.value for piece in pieces)


def _products_in(graph: Graph) -> Iterator[Work]:
    for op in graph.ops:
        inner = [list(_products_in(region)) for region in op.regions]
        yield from max(inner, key=_total) if op.prim is ops.if_ else chain(*inner)
        if (count := ops.multiply_adds(op)) is not None:
            yield Work(op.origins, example_of(count))


def counted_multiply_adds(module: Module) -> Cost:
    """Counts the work of the convolutions and matrix products, which stands in where no tool gives a figure."""
    entries, which = costed([name for name in module.entries if name not in module.tiers])
    graphs = [graph for name, graph in module.entries.items() if name in entries]
    source = "Lowerdeck's own count of the convolutions and matrix products"
    source += which + ", at the example sizes" * module.is_open + _CONTROL_FLOW * any(x.has_regions for x in graphs)
    return cost_by_node("multiply-adds", source, chain(*map(_products_in, graphs)))


def _launches_in(block: Block, entries: Container[str | None]) -> Iterator[Work]:
    for node in block:
        if not isinstance(node, Step):
            inner = [list(_launches_in(one, entries)) for one in node.blocks]
            yield from max(inner, key=_total) if isinstance(node, Branch) and node.equals is None else chain(*inner)
        elif node.entry in entries:
            yield Work(node.credited, 1)


def counted_launches(program: Program) -> Cost:
    entries, which = costed(program.entries)
    has_control_flow = not program.entries and not all(isinstance(node, Step) for node in program.body)
    source = "Lowerdeck's count of the generated kernels" + which + _CONTROL_FLOW * has_control_flow
    return cost_by_node("launches", source, _launches_in(program.body, entries))
