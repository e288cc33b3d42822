"""Adds up what an artifact costs, by source node."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from converters.ir import Module, Origin, Role
from converters.report import Cost, NodeCost


class Work(NamedTuple):
    """One piece of an artifact's cost, such as a kernel or an NPU operation."""

    origins: Sequence[Origin]
    value: int
    sram_bytes: int | None = None  # In use while it runs.
    flash_bytes: int | None = None


def origins_by_name(module: Module) -> dict[str, Origin]:
    """Maps each source node's name to the node, for a tool that knows only names."""
    origins = (origin for graph in module.entries.values() for op in graph.all_ops for origin in op.origins)
    return {origin.node: origin for origin in sorted(origins, key=lambda origin: origin.role is Role.COMPUTE)}


def cost_by_node(unit: str, source: str, pieces: Iterable[Work]) -> Cost:
    """Credits each piece to its first computing node. A piece without a node counts toward the total only."""
    total, nodes = 0, dict[str, NodeCost]()
    for piece in pieces:
        total += piece.value
        if piece.origins:
            origin = next((origin for origin in piece.origins if origin.role is Role.COMPUTE), piece.origins[0])
            node = nodes.setdefault(origin.node, NodeCost(node=origin.node, op=origin.op, value=0))
            node.value += piece.value
            if piece.sram_bytes is not None:
                node.sram_bytes = max(node.sram_bytes or 0, piece.sram_bytes)
            if piece.flash_bytes is not None:
                node.flash_bytes = (node.flash_bytes or 0) + piece.flash_bytes
    ranked = sorted((node for node in nodes.values() if node.value or node.flash_bytes), key=lambda node: -node.value)
    return Cost(value=total, unit=unit, source=source, nodes=ranked)
